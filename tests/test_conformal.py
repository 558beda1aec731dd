"Prediction sets, against MAPIE and against their coverage guarantee."

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mapie.classification import CrossConformalClassifier, SplitConformalClassifier
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit

from wvit.classifier.frozen import cross_validate
from wvit.classifier.rejection import HeldOutOutputs, ModelOutputs, RejectionPolicy, RejectionTargets, is_ood
from wvit.data.samples import CROSS_VALIDATION
from wvit.eval.conformal import (
    ClassConditionalConformal,
    compute_leave_group_out_p_values,
    get_min_group_count,
    is_in_set,
)

X, Y = make_classification(1200, n_informative=4, n_classes=3, weights=[0.7, 0.2], random_state=0)


def fit_ungrouped(probs, labels, folds=None):
    folds = np.zeros(len(labels), int) if folds is None else folds
    return ClassConditionalConformal.fit(*map(torch.tensor, (probs, labels, np.arange(len(labels)), folds)))


def predict_sets(conformal, probs, coverage):
    return is_in_set(conformal.compute_p_values(torch.as_tensor(probs)), coverage)


@pytest.mark.filterwarnings("ignore:.*less labels than")
@pytest.mark.parametrize("coverage", [0.8, 0.9, 0.95])
def test_split_conformal_sets_match_mapie_for_each_class(coverage):
    model = LogisticRegression().fit(X[:300], Y[:300])
    x, y, x_test = X[300:800], Y[300:800], X[800:]
    sets = predict_sets(fit_ungrouped(model.predict_proba(x), y), model.predict_proba(x_test)[None], coverage)
    for k in range(3):
        mapie = SplitConformalClassifier(model, coverage).conformalize(x[y == k], y[y == k])
        assert sets[:, k].tolist() == mapie.predict_set(x_test)[1][:, k, 0].tolist()
        assert 0 < sets[:, k].sum() < len(x_test)


def test_cross_conformal_sets_match_mapie_with_pooled_classes():
    x, y, x_test, folds = X[:200], Y[:200], X[800:], np.arange(200) % 5
    models = [LogisticRegression().fit(x[folds != fold], y[folds != fold]) for fold in range(5)]
    scores = [[models[fold].predict_proba(x[[i]])[0, y[i]]] for i, fold in enumerate(folds)]
    pooled = fit_ungrouped(np.array(scores), np.zeros(200, int), folds)
    probs = np.array([model.predict_proba(x_test) for model in models])
    sets = torch.cat([predict_sets(pooled, probs[..., [k]], 0.9) for k in range(3)], 1)
    mapie = CrossConformalClassifier(LogisticRegression(), 0.9, cv=PredefinedSplit(folds))
    expected = mapie.fit_conformalize(x, y).predict_set(x_test, agg_scores="crossval")[1][..., 0]
    assert sets.tolist() == expected.tolist()


@given(st.lists(st.integers(1, 5), min_size=1, max_size=30))
def test_repeating_images_within_groups_changes_no_p_value(repeat_counts):
    torch.manual_seed(0)
    n = len(repeat_counts)
    columns = torch.rand(n, 2).softmax(1), torch.arange(n) % 2, torch.arange(n), torch.zeros(n).long()
    repeated = [column.repeat_interleave(torch.tensor(repeat_counts), 0) for column in columns]
    probs = torch.rand(1, 20, 2).softmax(2)
    expected, actual = (
        ClassConditionalConformal.fit(*c).compute_p_values(probs) for c in (columns, repeated)
    )
    assert torch.allclose(actual, expected)


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 5)), min_size=1, max_size=30))
def test_leave_group_out_p_values_match_the_definition(labels_and_groups):
    torch.manual_seed(0)
    labels, groups = torch.tensor(labels_and_groups).T
    probs = torch.randint(4, (len(labels), 3)).double().softmax(1).mul(64).round() / 64  # with exact ties
    conformal = ClassConditionalConformal.fit(probs, labels, groups, torch.zeros_like(labels))
    p_values = compute_leave_group_out_p_values(probs, labels, groups, labels >= 0)
    for i, k in np.ndindex(*probs.shape):
        lower = (labels == k) & (groups != groups[i]) & (conformal.scores <= probs[i, k])
        expected = (1 + conformal.weights[lower].sum()) / (1 + conformal.group_counts[k])
        assert p_values[i, k].item() == pytest.approx(expected.item())


@pytest.mark.parametrize("coverage", [0.5, 0.8, 0.9, 0.95, 0.99])
def test_min_group_count_is_the_first_that_can_exclude_a_class(coverage):
    required = get_min_group_count(coverage)
    for count, expected in {required: False, required - 1: True}.items():
        conformal = fit_ungrouped(np.full((count + 1, 2), 0.5), np.array([0] * count + [1]))
        assert predict_sets(conformal, [[[0.0, 1.0]]], coverage)[0, 0] == expected


def test_rare_grouped_class_is_covered_and_seldom_accepted_wrongly():
    "The default policy, on features that overfit: 24 dimensions, and 15 groups of the rare class."

    def sample_groups(count):
        groups = torch.arange(4 * count) // 4
        labels = (groups % 10 == 0).long()
        features = torch.randn(count, 24)[groups] + 0.3 * torch.randn(4 * count, 24) + 0.4 * labels[:, None]
        return features, labels, groups

    torch.manual_seed(0)
    coverages, wrongly_accepted, rare_probabilities = [], [], []
    for _ in range(60):
        features, labels, groups = sample_groups(150)
        folds = groups // 10 % 10
        heads, logits, scores = cross_validate(features, labels, folds, 2, 24, 24, shrinkage=20)
        held_out = HeldOutOutputs(logits[None], scores, torch.zeros(600, 6), labels, groups, folds)
        policy = RejectionPolicy.fit({CROSS_VALIDATION: held_out}, RejectionTargets())
        test_features, test_labels, _ = sample_groups(500)
        decisions = policy(ModelOutputs(*heads(test_features), torch.zeros(2000, 6)))
        accepted = ~decisions.uncertain & ~is_ood(decisions.ood_ratio)
        coverages.append([decisions.sets[test_labels == k, k].double().mean() for k in range(2)])
        wrongly_accepted.append((accepted & (decisions.predictions == 0))[test_labels == 1].double().mean())
        rare_probabilities.append(decisions.probs[:, 1].mean())
    assert (np.mean(coverages, 0) > 0.88).all()
    assert 0.02 < np.mean(wrongly_accepted) < 0.1
    assert np.mean(rare_probabilities) == pytest.approx(0.1, abs=0.015)  # still calibrated
