"Temperature scaling."

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from wvit.eval.calibration import apply_temperature, fit_temperature
from wvit.eval.metrics import nll
from wvit.eval.prediction import Prediction


def sample_calibrated_logits(sample_count, num_classes, logit_std, seed=0):
    rng = np.random.default_rng(seed)
    logits = logit_std * rng.normal(size=(sample_count, num_classes))
    return logits, rng.multinomial(1, softmax(logits, 1)).argmax(1)


def compute_scaled_nll(logits, labels, temperature):
    return nll(apply_temperature(Prediction.from_logits(logits), temperature).probs, labels)


@pytest.mark.parametrize("mask_value", [-np.inf, np.finfo(np.float32).min, -1e9, -1e4, -100])
@pytest.mark.parametrize("true_temperature", [0.5, 2])
def test_masked_classes_do_not_change_temperature(mask_value, true_temperature):
    logits, labels = sample_calibrated_logits(1_500, 6, logit_std=1.5)
    logits *= true_temperature
    masked = np.pad(logits, [(0, 0), (0, 4)], constant_values=mask_value).astype(np.float32)
    temperature = fit_temperature(Prediction.from_logits(masked), torch.tensor(labels))
    assert temperature == pytest.approx(true_temperature, rel=0.08)
    assert temperature == pytest.approx(fit_temperature(logits, labels), rel=1e-3)
    assert compute_scaled_nll(masked, labels, temperature) < compute_scaled_nll(masked, labels, 1)


@pytest.mark.parametrize("mask_value", [-np.inf, -1e9, -1e4])
def test_sample_with_masked_label_is_ignored(mask_value):
    logits, labels = sample_calibrated_logits(300, 5, logit_std=2)
    expected = fit_temperature(2 * logits[1:], labels[1:])
    logits[0, labels[0]] = mask_value
    assert fit_temperature(2 * logits, labels) == pytest.approx(expected)


@given(st.integers(1, 200), st.integers(2, 30), st.floats(0.1, 50), st.floats(0.02, 50), st.integers(0, 99))
def test_validation_nll_never_rises(sample_count, num_classes, logit_std, scale, seed):
    logits, labels = sample_calibrated_logits(sample_count, num_classes, logit_std, seed)
    logits *= scale
    temperature = fit_temperature(logits, labels)
    assert 1 / 20 <= temperature <= 20
    assert compute_scaled_nll(logits, labels, temperature) <= compute_scaled_nll(logits, labels, 1) + 1e-12


def test_confident_calibrated_model_keeps_its_test_nll():
    logits, labels = sample_calibrated_logits(21_000, 10, logit_std=30)
    temperature = fit_temperature(logits[:1_000], labels[:1_000])
    before, after = (compute_scaled_nll(logits[1_000:], labels[1_000:], t) for t in (1, temperature))
    assert after < before + 0.001


@pytest.mark.parametrize(("margin", "expected_confidence"), [(2, 19 / 20), (10, 1 / (1 + np.exp(-10)))])
def test_sharpening_is_bounded_without_validation_errors(margin, expected_confidence):
    logits, labels = np.tile([margin, 0.0], (20, 1)), np.zeros(20, int)
    confidence = softmax(logits[0] / fit_temperature(logits, labels))[0]
    assert confidence == pytest.approx(expected_confidence, abs=1e-4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("label_dtype", [np.uint8, np.int32, np.float64])
def test_numpy_arrays_match_tensors(label_dtype):
    logits, labels = sample_calibrated_logits(100, 4, logit_std=2)
    expected = fit_temperature(Prediction.from_logits(torch.tensor(logits)), torch.tensor(labels))
    logits.flags.writeable = False  # as when memory-mapped
    logits, labels = logits[::-1], labels[::-1].astype(label_dtype)
    assert fit_temperature(logits, labels) == pytest.approx(expected)
    assert fit_temperature(Prediction.from_logits(logits), labels) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("logits", "labels", "message"),
    [
        ([[0.9, 0.1]], [0], "holds probabilities"),
        ([[np.nan, 0]], [0], "NaN"),
        ([[2.0, 0]], [2], "label 2"),
        ([[2.0, 0]], [0, 1], "Expected 1 labels"),
        ([2.0, 0], [0, 1], "2 axes"),
        ([[-np.inf, 0]], [0], "probability 0 to every label"),
    ],
)
def test_invalid_input_raises(logits, labels, message):
    with pytest.raises(ValueError, match=message):
        fit_temperature(logits, labels)
