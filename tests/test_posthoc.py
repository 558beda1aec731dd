"Marginal prediction sets against MAPIE, feature-based scores against pytorch-ood, and interval coverage."

import numpy as np
import pytest
import torch
from mapie.classification import SplitConformalClassifier
from pytorch_ood import detector
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.testing import assert_close

from wvit.eval import estimates
from wvit.eval.features import FeatureScorer, LayerFeaturePredictor
from wvit.eval.posthoc import PostHocCalibrator, compute_aps_scores, estimate_temperature
from wvit.eval.prediction import Prediction, Softmax, predict

X, Y = make_classification(6000, n_informative=6, n_classes=6, class_sep=0.7, random_state=0)
CALIBRATION, TEST = slice(1000, 3000), slice(3000, None)


@pytest.fixture(scope="module")
def model():
    return LogisticRegression().fit(X[:1000], Y[:1000])


def predict_sets(model, coverage):
    calibration, test = (
        Prediction.from_logits(model.decision_function(X[rows])) for rows in (CALIBRATION, TEST)
    )
    return PostHocCalibrator(calibration, torch.tensor(Y[CALIBRATION]), coverage).predict_sets(test.probs)


@pytest.mark.parametrize("coverage", [0.8, 0.9, 0.95])
def test_lac_sets_match_mapie(model, coverage):
    mapie = SplitConformalClassifier(model, coverage, "lac").conformalize(X[CALIBRATION], Y[CALIBRATION])
    assert predict_sets(model, coverage)["lac"].tolist() == mapie.predict_set(X[TEST])[1][..., 0].tolist()


def test_aps_scores_and_set_sizes_match_mapie(model):
    mapie = SplitConformalClassifier(model, 0.9, "aps", random_state=0).conformalize(
        X[CALIBRATION], Y[CALIBRATION]
    )
    uniform = 1 - np.random.RandomState(0).uniform(size=2000)  # MAPIE's draws
    scores = compute_aps_scores(torch.tensor(model.predict_proba(X[CALIBRATION])), torch.tensor(uniform))
    assert scores[range(2000), Y[CALIBRATION]].numpy() == pytest.approx(mapie.conformity_scores.ravel())
    expected = mapie.predict_set(X[TEST], {"include_last_label": "randomized"})[1]
    assert predict_sets(model, 0.9)["aps"].sum() == pytest.approx(expected.sum(), rel=0.03)


def test_too_few_calibration_images_give_full_sets():
    prediction = Prediction.from_logits(torch.eye(3))
    sets = PostHocCalibrator(prediction, torch.arange(3)).predict_sets(prediction.probs)
    assert all(method_sets.all() for method_sets in sets.values())


@torch.no_grad()
def test_feature_scores_match_pytorch_ood():
    torch.manual_seed(0)
    head, labels = nn.Linear(16, 5), torch.arange(500) % 5
    features, test_features = torch.randn(500, 16) + 2 * torch.randn(5, 16)[labels], 2 * torch.randn(99, 16)
    predictor = LayerFeaturePredictor(Softmax(head), head)
    scores = FeatureScorer(predictor, predict(predictor, [features]), labels)(
        predict(predictor, [test_features])
    )
    scores["mahalanobis"] = scores["mahalanobis"].square() * 0.5 / 500  # pytorch-ood's scale
    for name, expected in {
        "neighbour_distance": detector.KNN(None, k=10),
        "mahalanobis": detector.Mahalanobis(None),
        "vim": detector.ViM(None, 8, head.weight, head.bias),
    }.items():
        expected_scores = expected.fit_features(features, labels).predict_features(test_features)
        assert_close(scores[name], expected_scores.double(), rtol=1e-3, atol=1e-3)


def test_temperature_interval_covers_true_temperature():
    torch.manual_seed(0)
    covered = []
    for logits in 2 * torch.randn(200, 300, 5):
        labels = torch.distributions.Categorical(logits=logits).sample()
        estimate = estimate_temperature(Prediction.from_logits(2 * logits), labels)
        covered.append(estimate.lower <= 2 <= estimate.upper)
    assert 0.91 <= np.mean(covered) <= 0.99


RANKING_ESTIMATORS = {
    "error_auroc": estimates.estimate_error_auroc,
    "aurc": estimates.estimate_aurc,
    "selective_risk": lambda **ranking: estimates.estimate_selective_risk(**ranking, coverage=0.8),
    "auroc": lambda uncertainty, correct: estimates.estimate_auroc(uncertainty[::2], uncertainty[1::2] + 0.3),
    "fpr95": lambda uncertainty, correct: estimates.estimate_fpr95(uncertainty[::2], uncertainty[1::2] + 0.3),
    "ece": lambda uncertainty, correct: estimates.estimate_ece(1 - uncertainty / 2, correct),
}


@pytest.mark.parametrize("metric", RANKING_ESTIMATORS)
def test_intervals_and_paired_intervals_cover_true_values(metric):
    rng, estimator = np.random.default_rng(0), RANKING_ESTIMATORS[metric]

    def simulate_estimates(n):
        uncertainty = rng.random(n)
        correct, noisy = rng.random(n) > uncertainty, 0.8 * uncertainty + 0.2 * rng.random(n)
        first, second = (estimator(uncertainty=values, correct=correct) for values in (uncertainty, noisy))
        return first, second.subtract(first)

    true_values = [estimate.value for estimate in simulate_estimates(300_000)]
    covered = [
        [
            estimate.lower <= value <= estimate.upper
            for estimate, value in zip(simulate_estimates(1000), true_values, strict=True)
        ]
        for _ in range(500)
    ]
    coverage, paired_coverage = np.mean(covered, 0)
    assert min(coverage, paired_coverage) >= 0.925 and (coverage <= 0.975 or metric == "ece")


@pytest.mark.parametrize(
    ("estimator", "distribution", "parameters", "true_value"),
    [
        (estimates.estimate_proportion, "binomial", (1, 0.9), 0.9),
        (estimates.estimate_proportion, "beta", (0.3, 0.7), 0.3),
        (estimates.estimate_mean, "geometric", (0.2,), 5),
        (estimates.estimate_mean, "gamma", (0.4, 2), 0.8),
    ],
    ids=["accuracy and coverage", "mce", "set_size", "nll and brier"],
)
def test_interval_of_mean_covers_true_value(estimator, distribution, parameters, true_value):
    trials = map(estimator, getattr(np.random.default_rng(0), distribution)(*parameters, size=(1000, 500)))
    assert 0.93 <= np.mean([trial.lower <= true_value <= trial.upper for trial in trials]) <= 0.97


def test_ece_interval_of_calibrated_model_contains_zero():
    rng = np.random.default_rng(0)
    trials = [estimates.estimate_ece(p, rng.random(1000) < p) for p in rng.beta(4, 1, (300, 1000))]
    assert np.mean([trial.value for trial in trials]) > 0.02
    assert np.mean([trial.lower == 0 for trial in trials]) >= 0.95


def test_interval_has_width_at_boundary_values():
    scores, correct = np.arange(20.0), np.ones(20, bool)
    assert estimates.estimate_proportion(correct).lower == pytest.approx(0.839, abs=1e-3)
    assert estimates.estimate_auroc(scores, scores + 20).lower < 0.9
    assert estimates.estimate_aurc(uncertainty=scores, correct=correct).upper > 0.1
    assert estimates.estimate_proportion(correct).subtract(estimates.estimate_proportion(correct)).upper > 0
