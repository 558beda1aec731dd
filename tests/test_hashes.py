"Stored results keep their hashes."

import json
from pathlib import Path

import pytest

from wvit.methods.registry import METHODS
from wvit.migration.study import compute_old_digest, upgrade_config
from wvit.study.evaluation import Evaluation, EvaluationTarget
from wvit.study.evaluators import adversarial, classification, cost, epistemic, pretraining, scaling, variance
from wvit.study.planning import plan_finetuning
from wvit.study.plans import audit
from wvit.study.presets import get_preset
from wvit.study.run_config import parse_run
from wvit.study.store import read_manifest

ROOT = Path(__file__).parent.parent
EVALUATOR_CLASSES = {
    value.stable_kind: value
    for module in (adversarial, audit, classification, cost, epistemic, pretraining, scaling, variance)
    for value in vars(module).values()
    if isinstance(value, type) and "stable_kind" in vars(value)
}


def remove_kind(spec):
    return {name: value for name, value in spec.items() if name != "kind"}


def parse_evaluation(spec):
    target, evaluator = spec["target"], remove_kind(spec["evaluator"])
    if "ood_evaluators" in evaluator:
        evaluator["ood_evaluators"] = list(map(remove_kind, evaluator["ood_evaluators"]))
    method = type(METHODS[target["method"]["kind"]])(**remove_kind(target["method"]))
    return Evaluation(
        target=EvaluationTarget(**target | {"method": method}),
        evaluator=EVALUATOR_CLASSES[spec["evaluator"]["kind"]](**evaluator),
    )


def test_committed_records_are_named_by_their_hash():
    paths = sorted(ROOT.glob("figures/*/records/*.json"))
    assert len(paths) > 800
    for path in paths:
        record = json.loads(path.read_text())
        evaluation = parse_evaluation(record["spec"])
        assert evaluation.digest == path.stem
        assert [run.digest for run in evaluation.target.required_runs] == [
            r["digest"] for r in record["runs"]
        ]


def test_committed_runs_are_named_by_their_hash():
    directories = list(ROOT.glob("figures/*/runs/*"))
    assert directories
    for directory in directories:
        assert parse_run(read_manifest(directory)["spec"]).digest == directory.name


def test_version_1_hash_is_recovered_for_every_kind():
    specs = json.loads((ROOT / "tests/formats/evaluations-1.json").read_text())
    assert len(specs) > 20
    for old_digest, old_spec in specs.items():
        evaluation = parse_evaluation(upgrade_config(old_spec, "evaluation"))
        assert compute_old_digest(evaluation.to_dict(), "evaluation") == old_digest


@pytest.mark.parametrize(
    ("name", "expected_old_digests"),
    [
        ("demo", ["4ca0cd3376892055", "126703ddeff5c2b8"]),
        ("laptop", ["61eb9c591f96a9f8", "f26cdad9da5b0b6b"]),
        ("gpu", ["b9616c1c06815a19", "a8c405964d33b31f"]),
        ("paper", ["726be999143f2272", "f997a01269549107"]),
    ],
)
def test_presets_plan_the_same_runs_as_in_version_1(name, expected_old_digests):
    preset, evaluator = get_preset(name), classification.ClassificationEvaluator()
    rows = [plan_finetuning(preset, m, preset.datasets[0], evaluator) for m in ("baseline", "wasserstein")]
    runs = [row.evaluations[0].target.runs[0] for row in rows]
    assert [compute_old_digest(run.to_dict(), "run") for run in runs] == expected_old_digests


def test_evaluator_cannot_inherit_stable_kind():
    class DerivedEvaluator(classification.ClassificationEvaluator):
        pass

    with pytest.raises(TypeError, match="DerivedEvaluator must define"):
        DerivedEvaluator()


def test_default_experiments_is_not_a_setting():
    demo = get_preset("demo")
    preset = demo.model_copy(update={"default_experiments": ("table1",)})
    assert preset.digest == demo.digest
    assert "default_experiments" not in preset.to_flat_dict()
    assert preset.with_overrides({"seeds": 1}).default_experiments == ("table1",)
