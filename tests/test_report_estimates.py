"The report's metrics against those on new data, and the warnings' advice against its effect."

import re
from dataclasses import replace

import pandas as pd
import pytest
import torch

from wvit.classifier.assessment import Assessment, apply_policy, validate_policy
from wvit.classifier.diagnostics import iter_warnings
from wvit.classifier.frozen import cross_validate
from wvit.classifier.rejection import HeldOutOutputs, RejectionPolicy, RejectionTargets, is_ood
from wvit.data.samples import CROSS_VALIDATION

CLASSES, WIDTH = ("a", "b", "c", "d"), 16


def sample_features(class_counts, separation, group_size=1):
    labels = torch.arange(len(CLASSES)).repeat_interleave(torch.tensor(class_counts))
    groups = torch.arange(len(labels)).repeat_interleave(group_size)
    features = torch.randn(len(labels), WIDTH) + separation * torch.eye(len(CLASSES), WIDTH)[labels]
    return features[groups] + 0.1 * torch.randn(len(groups), WIDTH), labels[groups], groups


def fit_and_sample(class_counts, separation, group_size=1, new_separation=None):
    "Return a policy fitted to simulated features, and the heads' outputs for 1,000 new images."
    features, labels, groups = sample_features(class_counts, separation, group_size)
    heads, logits, scores = cross_validate(features, labels, groups % 10, len(CLASSES), WIDTH, WIDTH)
    held_out = HeldOutOutputs(logits[None], scores, torch.zeros(len(labels), 6), labels, groups, groups % 10)
    policy = RejectionPolicy.fit({CROSS_VALIDATION: held_out}, RejectionTargets())
    features, labels, groups = sample_features([250] * 4, new_separation or separation)
    return policy, HeldOutOutputs(*heads(features), torch.zeros(1000, 6), labels, groups, 0 * groups)


def assess(policy, outputs=None):
    results = validate_policy(policy, CLASSES) if outputs is None else apply_policy(policy, outputs)
    return Assessment(CLASSES, policy, policy.targets, results)


def apply_advice(policy, warning):
    coverage, risk = re.search(r"calibrate --coverage ([\d.]+) --risk ([\d.]+)", warning).groups()
    return RejectionPolicy.fit(policy.splits, RejectionTargets(coverage=coverage, risk=risk))


@pytest.mark.parametrize(
    ("groups_per_class", "group_size", "trial_count", "tolerance"),
    [(9, 1, 20, 0.08), (9, 4, 12, 0.08), (20, 1, 12, 0.05), (50, 1, 6, 0.04), (200, 1, 3, 0.03)],
)
def test_report_estimates_the_rates_on_new_images(groups_per_class, group_size, trial_count, tolerance):
    torch.manual_seed(0)
    differences = []
    for _ in range(trial_count):
        policy, outputs = fit_and_sample([groups_per_class] * 4, separation=3, group_size=group_size)
        reported, actual = assess(policy).rates, assess(policy, outputs).rates
        assert actual["referred"].value < 0.9
        differences.append({name: reported[name].value - actual[name].value for name in reported})
    bias = pd.DataFrame(differences).mean()[["accuracy", "coverage", "referred"]]
    assert bias.abs().max() < tolerance
    assert max(bias["accuracy"], bias["coverage"], -bias["referred"]) < 0.03  # errors are pessimistic


def test_per_sample_results_reproduce_the_decisions_at_other_targets():
    torch.manual_seed(0)
    policy, outputs = fit_and_sample([100, 60, 30, 20], separation=2.5)
    assessment = assess(policy, outputs)
    for coverage, risk in [(0.9, 0.05), (0.7, 0.2), (0.95, 0.01)]:
        targets = RejectionTargets(coverage=coverage, risk=risk)
        decisions = RejectionPolicy.fit(policy.splits, targets)(outputs)
        derived = replace(assessment, targets=targets)
        assert torch.equal(derived.referred, decisions.uncertain | is_ood(decisions.ood_ratio))
        assert torch.equal(derived.covered, decisions.sets[torch.arange(1000), outputs.labels])


def test_suggested_targets_give_the_stated_referral_rate():
    torch.manual_seed(0)
    policy, outputs = fit_and_sample([100, 100, 100, 5], separation=4)
    (warning,) = iter_warnings(assess(policy))
    assert "'d' has 5" in warning
    adjusted = apply_advice(policy, warning)
    assert f"refers {assess(adjusted).rates['referred'].value:.1%}," in warning
    assert not any("refers" in message for message in iter_warnings(assess(adjusted)))
    assert assess(adjusted, outputs).rates["referred"].value < 0.7


def test_coverage_is_not_suggested_only_because_the_class_counts_allow_it():
    torch.manual_seed(0)
    policy, _ = fit_and_sample([100, 100, 100, 7], separation=0.7)
    *_, warning = iter_warnings(assess(policy))
    assert "wvit calibrate" not in warning
    assert "no --coverage and --risk that was tried" in warning
    lowered = RejectionPolicy.fit(policy.splits, RejectionTargets(coverage=0.87))
    assert assess(lowered).rates["referred"].value > 0.95
    assert any(message.startswith("The model refers") for message in iter_warnings(assess(lowered)))


def test_referring_nearly_everything_warns_with_no_other_cause():
    torch.manual_seed(0)
    policy, _ = fit_and_sample([200] * 4, separation=1.2)
    assert policy.thresholds.confidence_threshold is not None
    assessment = assess(policy)
    (warning,) = (message for message in iter_warnings(assessment) if message.startswith("The model refers"))
    assert assessment.rates["referred"].value > 0.8
    assert f"refers {assessment.rates['referred'].value:.1%} of the images" in warning


def test_advice_for_missed_targets_meets_them_on_the_shifted_images():
    torch.manual_seed(0)
    policy, shifted = fit_and_sample([200] * 4, separation=3, new_separation=2.1)
    coverage_warning, risk_warning = iter_warnings(assess(policy, shifted))
    assert coverage_warning.startswith("Coverage is below the target of 90%")
    rates = assess(apply_advice(policy, coverage_warning), shifted).class_rates
    assert min(rate["coverage"].compute_interval(1)[1] for rate in rates.values()) >= 0.9
    assert risk_warning.startswith("The error rate of accepted predictions exceeds the target of 5%")
    assert assess(apply_advice(policy, risk_warning), shifted).rates["accuracy when accepted"].value >= 0.95
