import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from wvit.eval.metrics import (
    accuracy,
    aurc,
    auroc,
    brier,
    ece,
    error_auroc,
    flip_probability,
    fpr95,
    nll,
    selective_risk,
    top5_distance,
)
from wvit.eval.prediction import Prediction
from wvit.eval.scores import uncertainty_scores

SCORE_LISTS = st.lists(st.integers(-5, 5), min_size=1, max_size=30)


@given(SCORE_LISTS, SCORE_LISTS)
def test_auroc_matches_scikit_learn_with_ties(scores_in, scores_out):
    is_ood = [0] * len(scores_in) + [1] * len(scores_out)
    assert auroc(scores_in, scores_out) == pytest.approx(roc_auc_score(is_ood, scores_in + scores_out))


@given(SCORE_LISTS, SCORE_LISTS)
def test_fpr95_uses_highest_threshold_with_95_percent_recall(scores_in, scores_out):
    threshold = max(t for t in scores_out if np.mean(np.array(scores_out) >= t) >= 0.95)
    assert fpr95(scores_in, scores_out) == np.mean(np.array(scores_in) >= threshold)


@given(st.integers(0, 10_000), st.integers(2, 12))
def test_top5_distance_matches_definition(seed, num_classes):
    first, second = np.random.default_rng(seed).dirichlet(np.ones(num_classes), 2)
    ranks = (-second).argsort().argsort() + 1
    expected = sum(abs(i - min(ranks[c], 6)) for i, c in enumerate((-first).argsort()[:5], 1))
    assert top5_distance([[first, second]]) == expected


@pytest.mark.parametrize("metric", [accuracy, nll, brier, ece])
@pytest.mark.parametrize(
    ("probs", "labels", "message"),
    [
        ([[2.0, -1.0]], [0], "logits"),
        ([[0.2, 0.3]], [0], "logits"),
        ([[np.nan, 1.0]], [0], "NaN"),
        ([[0.5, 0.5]], [2], "from 0 to 1"),
        ([[0.5, 0.5]], [-1], "from 0 to 1"),
        ([[0.5, 0.5]], [0, 1], "Expected 1 labels"),
        (np.zeros((0, 2)), [], "non-empty"),
    ],
)
def test_invalid_input_raises(metric, probs, labels, message):
    with pytest.raises(ValueError, match=message):
        metric(probs, labels)


def test_metrics_accept_bfloat16_tensors_with_gradients():
    probs = torch.tensor([[0.75, 0.25]] * 5, dtype=torch.bfloat16, requires_grad=True)
    assert accuracy(probs, torch.tensor([1, 0, 0, 0, 0])) == 0.8


def test_flip_probability_requires_two_frames():
    with pytest.raises(ValueError, match="two frames"):
        flip_probability([[[1.0, 0.0]]])


@given(st.lists(st.tuples(st.integers(-3, 3), st.booleans()), min_size=1, max_size=30))
def test_aurc_matches_definition_for_arrays_and_tensors(samples):
    uncertainty, correct = map(np.array, zip(*samples, strict=True))
    expected = np.mean([1 - correct[uncertainty <= threshold].mean() for threshold in uncertainty])
    assert aurc(uncertainty=uncertainty, correct=correct) == pytest.approx(expected)
    assert aurc(uncertainty=torch.tensor(uncertainty), correct=torch.tensor(correct)) == pytest.approx(
        expected
    )


@pytest.mark.parametrize(("metric", "expected"), [(aurc, 1 / 16), (selective_risk, 1 / 4), (error_auroc, 1)])
def test_selective_metrics_take_uncertainty_by_keyword_only(metric, expected):
    prediction = Prediction.from_logits([[4.0, 0], [3, 0], [2, 0], [1, 0]])
    uncertainty, correct = uncertainty_scores(prediction)["max_probability"], [True, True, True, False]
    assert metric(uncertainty=uncertainty, correct=correct) == pytest.approx(expected)
    with pytest.raises(TypeError, match="positional"):
        metric(uncertainty, correct)


@pytest.mark.parametrize("correct", [[1, 0], [0, 1, 2]])
def test_aurc_refuses_invalid_correctness(correct):
    with pytest.raises(ValueError, match="3 booleans"):
        aurc(uncertainty=[0.1, 0.2, 0.3], correct=correct)
