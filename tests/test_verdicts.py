"Error rates of the hypothesis tests in simulated studies, and the lookup of their samples in records."

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from wvit.eval.jackknife import compute_group_means
from wvit.report.differences import MetricSample, bound_standard_error, estimate_difference
from wvit.report.experiment import Experiment
from wvit.report.result_lookup import ResultLookup
from wvit.report.verdicts import Claim, build_verdict_table, evaluate_claims
from wvit.study.evaluators.classification import (
    ClassificationEvaluator,
    CorruptionEvaluator,
    OODEvaluator,
    PerturbationEvaluator,
)
from wvit.study.planning import plan_finetuning
from wvit.study.plans import controls, mechanism
from wvit.study.presets import get_preset

TRIAL_COUNT = 400
MAX_ERROR_RATE = stats.binom.ppf(0.99, TRIAL_COUNT, 0.05) / TRIAL_COUNT  # 5 %, with sampling error


def simulate_study(rng, true_difference, seed_count=3, image_count=2_000):
    "Return two methods' accuracies, with shared image difficulty and a method-by-image interaction."
    difficulty = rng.uniform(0.3, 0.7, image_count)
    shape, samples = (seed_count, image_count), []
    for offset in (true_difference, 0):
        interaction, seed_noise = (
            rng.choice([-0.25, 0.25], image_count),
            rng.normal(0, 0.002, (seed_count, 1)),
        )
        draws = np.where(rng.random(shape) < 0.8, rng.random(image_count), rng.random(shape))
        correct = 100.0 * (draws < difficulty + interaction + seed_noise + offset / 100)
        sample = MetricSample(
            "",
            "accuracy",
            tuple(correct.mean(1)),
            image_count=image_count,
            group_values=tuple(compute_group_means(np.mean, correct.mean(0))),
            image_error=bound_standard_error(correct.mean(), 100, image_count),
        )
        samples.append(sample)
    return samples


def evaluate_claim(first, second, **options):
    return evaluate_claims([Claim("", first, "above", second, **options)])[0]


def compute_verdict_rate(studies, verdicts, **options):
    return np.mean([evaluate_claim(*study, **options).verdict in verdicts for study in studies])


@pytest.mark.parametrize("seed_count", [2, 3, 5])
def test_type_1_error_rate_is_controlled_with_groups_and_with_bounds(seed_count):
    rng = np.random.default_rng(seed_count)
    studies = [simulate_study(rng, 0, seed_count) for _ in range(TRIAL_COUNT)]

    def compute_error_rate(**overrides):
        modified_studies = [[replace(sample, **overrides) for sample in study] for study in studies]
        return compute_verdict_rate(modified_studies, ["holds", "does not hold"])

    assert compute_error_rate() <= MAX_ERROR_RATE
    assert compute_error_rate(group_values=()) <= MAX_ERROR_RATE
    assert compute_error_rate(group_values=(), image_error=0) > 0.1  # the seed term alone


def test_equivalence_and_non_inferiority_have_nominal_error_rate_and_power():
    rng = np.random.default_rng(0)
    at_margin = [simulate_study(rng, -1.5, image_count=20_000) for _ in range(TRIAL_COUNT)]
    assert np.mean([evaluate_claim(*s).is_significant("equivalence") for s in at_margin]) <= MAX_ERROR_RATE
    assert compute_verdict_rate(at_margin, ["holds"], non_inferiority=True) <= MAX_ERROR_RATE

    null_studies = [simulate_study(rng, 0, image_count=40_000) for _ in range(30)]
    assert compute_verdict_rate(null_studies, ["equivalent"]) > 0.7
    assert compute_verdict_rate(null_studies, ["holds"], non_inferiority=True) > 0.7


@pytest.mark.slow
def test_evaluate_claims_controls_false_discovery_rate():
    rng, adjusted_rates, unadjusted_rates, powers = np.random.default_rng(0), [], [], []
    differences = np.array([0] * 18 + [12] * 2)
    for _ in range(TRIAL_COUNT):
        pairs = [[MetricSample("", "hours", tuple(rng.normal(m, 1, 4))) for m in (d, 0)] for d in differences]
        results = evaluate_claims([Claim("", first, "above", second) for first, second in pairs])
        adjusted = np.array([result.verdict != "within noise" for result in results])
        unadjusted = np.array([result.claim.compute_p_values()["difference"] <= 0.05 for result in results])
        adjusted_rates.append(adjusted[differences == 0].sum() / max(1, adjusted.sum()))
        unadjusted_rates.append(unadjusted[differences == 0].sum() / max(1, unadjusted.sum()))
        powers.append(adjusted[differences > 0].mean())
    assert np.mean(adjusted_rates) < 0.06 < 0.2 < np.mean(unadjusted_rates)
    assert np.mean(powers) > 0.9


def test_p_values_match_scipy_without_image_term():
    first, second = np.array([70.2, 70.9, 70.4]), np.array([70.0, 70.3, 70.5])
    a, b = (MetricSample("", "accuracy", tuple(values)) for values in (first, second))
    p_above = stats.ttest_rel(first + 1.5, second, alternative="greater").pvalue
    p_below = stats.ttest_rel(first - 1.5, second, alternative="less").pvalue
    expected = {"difference": stats.ttest_rel(first, second).pvalue, "equivalence": max(p_above, p_below)}
    assert Claim("", a, "above", b).compute_p_values() == pytest.approx(expected)
    for direction, p in {"above": p_above, "below": p_below}.items():
        claim = Claim("", a, direction, b, non_inferiority=True)
        assert claim.compute_p_values() == pytest.approx({"difference": 2 * p})


def test_two_measurements_of_one_ensemble_are_paired_over_images():
    clean = np.random.default_rng(0).random(50) < 0.8
    attacked = clean & (np.arange(50) % 3 > 0)
    ensemble = MetricSample("ensemble", "accuracy", network_count=3, image_count=50, target_digest="same")
    after, before = (
        replace(ensemble, values=(100 * correct.mean(),), group_values=tuple(100.0 * correct))
        for correct in (attacked, clean)
    )
    (row,) = build_verdict_table({"": evaluate_claims([Claim("", after, "below", before)])}).itertuples()
    assert (row.verdict, row.basis) == ("holds", "fixed model, paired images")
    assert row.p == pytest.approx(stats.ttest_rel(after.group_values, before.group_values).pvalue)

    bounded_samples = (
        replace(sample, group_values=(), image_error=bound_standard_error(*sample.values, 100, 50))
        for sample in (after, before)
    )
    low, high = estimate_difference(*bounded_samples, fixed_model=True).compute_interval()
    assert low < row.low < row.high < high
    single_networks = (replace(sample, network_count=1) for sample in (after, before))
    assert evaluate_claim(*single_networks).verdict == "not tested"


def test_comparison_with_fixed_ensemble_is_labelled_and_has_nominal_error_rate():
    rng = np.random.default_rng(0)

    def simulate_ensemble_study(true_difference):
        ensemble, single = simulate_study(rng, true_difference, image_count=10_000)
        return replace(ensemble, values=(np.mean(ensemble.values),), network_count=5), single

    result = evaluate_claim(*simulate_ensemble_study(3.2))
    assert (result.verdict, result.claim.difference.basis) == (
        "holds",
        "fixed ensemble, seeds, paired images",
    )
    studies = [simulate_ensemble_study(0) for _ in range(TRIAL_COUNT)]
    assert compute_verdict_rate(studies, ["holds", "does not hold"]) <= MAX_ERROR_RATE


@pytest.mark.slow
def test_error_bounds_exceed_standard_errors_of_real_records():
    experiment = Experiment("example", "demo", {"seeds": 1, "pretrain.epochs": 0, "finetune.epochs": 2})
    preset, lookup = experiment.preset, ResultLookup(experiment)
    evaluators = [ClassificationEvaluator(), OODEvaluator.from_preset(preset, "digits_7to9")]
    evaluators += [
        kind.from_preset(preset, "digits_0to6") for kind in (CorruptionEvaluator, PerturbationEvaluator)
    ]
    rows = [plan_finetuning(preset, "baseline", "digits_0to6", evaluator) for evaluator in evaluators]
    lookup.plans["example"] = experiment.fetch_records(rows)
    for metric in ("nll", "ece", "auroc", "mce", "mfp", "top5_distance"):
        sample = lookup("example", metric, "baseline")
        assert 0 < stats.sem(sample.group_values) < sample.image_error
    sample = lookup("example", "accuracy", "baseline")  # for accuracy, the bound is tight
    assert stats.sem(sample.group_values) == pytest.approx(sample.image_error, rel=0.3)


def test_mechanism_arms_differ_only_in_attention_and_position_bias():
    preset = get_preset("workstation")
    runs = {
        (*row.columns.values(),): row.evaluations[0].target.runs[0] for row in mechanism.plan_rows(preset)
    }
    reference = runs["dot", True]
    assert len(runs) == 8 and reference.parent is None
    assert reference.recipe == preset.finetune.with_overrides({"lambda1": 0, "lambda2": 0})
    for (attention, relative_bias), run in runs.items():
        architecture = replace(preset.model, attention=attention, relative_bias=relative_bias)
        assert run == reference.model_copy(update={"architecture": architecture})


def test_uniform_attention_is_not_the_score_control_of_a_model_with_position_bias():
    shutil.copytree(Path(__file__).parents[1] / "figures/workstation/records", "figures/workstation/records")
    lookup = ResultLookup(Experiment("verdicts", "workstation"))
    assert not lookup.get_control("attention", "baseline", controls.UNIFORM_ATTENTION).requirement
    assert lookup.get_score_control().name == "position attention"
    assert lookup.get_score_control().requirement


@pytest.mark.slow
@pytest.mark.parametrize(("control_epochs", "is_sensitive"), [(0.1, True), (5, False)])
def test_sensitivity_follows_control_records(control_epochs, is_sensitive):
    experiment = Experiment("example", "demo", {"seeds": 3, "pretrain.epochs": 0})
    lookup, ablated_preset = (
        ResultLookup(experiment),
        experiment.preset.with_overrides({"finetune.epochs": control_epochs}),
    )
    lookup.plans["controls"] = [
        plan_finetuning(preset, "baseline", "digits_0to6", ClassificationEvaluator(), control=name)
        for name, preset in {
            controls.REFERENCE: experiment.preset,
            controls.UNIFORM_ATTENTION: ablated_preset,
        }.items()
    ]
    assert lookup.get_score_control().requirement  # no records yet
    experiment.fetch_records(lookup.plans["controls"])
    assert bool(lookup.get_score_control().requirement) != is_sensitive
    assert lookup.get_control("pre-training", "wasserstein", controls.NO_PRETRAINING).requirement
