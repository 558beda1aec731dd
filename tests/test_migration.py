"""Files that released versions wrote still open, with no retraining.

formats/store-1 has a store and a hashed output directory in format version 1, created with `OVERRIDES`.
"""

import errno
import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from threading import Barrier

import pytest
import torch
from torch.testing import assert_close

import wvit
from wvit.cli import main
from wvit.data.sources import load_images
from wvit.errors import WvitError
from wvit.migration.study import migrate_directory, upgrade_config
from wvit.serialization import read_versioned_json
from wvit.study.evaluators.classification import ClassificationEvaluator
from wvit.study.planning import plan_finetuning
from wvit.study.presets import get_preset
from wvit.study.records import RecordStore, read_record
from wvit.study.run_config import parse_run
from wvit.study.store import RunStore, read_manifest
from wvit.train.finetune import Finetune

FORMATS = Path(__file__).parent / "formats"
OVERRIDES = {
    "seeds": 1,
    "model.image_size": 8,
    "model.width": 8,
    "model.depth": 1,
    "model.tokenizer": "linear",
    "images.train": 128,
    "images.test": 20,
    "pretrain.epochs": 1,
    "finetune.epochs": 3,
    "method.searched_ensemble.search.trials": 3,
    "method.searched_ensemble.search.members": 2,
}
OLD_RECORDS = Path("figures/demo-04409a46-6f19/records")
OLD_CHECKPOINT = Path("store/work/3b0ad50cd828a6f0/checkpoint.safetensors")  # the baseline, after step 4 of 6
OLD_SEARCH = Path("store/work/a22999d978f6cf78")  # after trial 0
OLD_ERASING_RUN = Path("store/runs/1f194a8c2fe423f4")  # run version 1, with random erasing


@pytest.fixture(autouse=True)
def old_files(tmp_path, monkeypatch):
    "Copy formats/store-1 to the working directory, and make its user module importable."
    shutil.copytree(FORMATS / "store-1", tmp_path, dirs_exist_ok=True)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.delitem(sys.modules, "my_module", raising=False)
    yield
    sys.modules.pop("my_module", None)


def plan_evaluation(method, **overrides):
    preset = get_preset("demo", OVERRIDES | overrides)
    preset = preset.model_copy(
        update={"method": preset.method | {"scaled": import_module("my_module").Scaled()}}
    )
    return plan_finetuning(preset, method, "digits_0to6", ClassificationEvaluator()).evaluations[0]


def plan_run(method, **overrides):
    return plan_evaluation(method, **overrides).target.runs[0]


@pytest.fixture
def evaluations(old_files):
    "The evaluations of OLD_RECORDS: without random transforms, with mixup, and with a user-defined method."
    mixup = {"finetune.mixup": 0.5}
    return [plan_evaluation("wasserstein"), plan_evaluation("evidential", **mixup), plan_evaluation("scaled")]


@pytest.fixture
def forbid_training(monkeypatch):
    monkeypatch.setattr(RunStore, "_train_run", lambda self, run, _: pytest.fail(f"trained: {run}"))
    monkeypatch.setattr(ClassificationEvaluator, "__call__", lambda *_: pytest.fail("evaluated"))


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def check_results_are_available(evaluations):
    "Check that each evaluation has its record, and that the record's runs load with the recorded weights."
    store = RunStore()
    records = RecordStore(OLD_RECORDS, store).fetch(evaluations)
    for evaluation, record in zip(evaluations, records, strict=True):
        assert record.spec == evaluation.to_dict()
        for run, summary in zip(evaluation.target.required_runs, record.runs, strict=True):
            store.load(run)
            manifest = read_manifest(store.get_run_directory(run))
            assert manifest["spec"] == run.to_dict()
            assert (summary["digest"], summary["weights_sha256"]) == (run.digest, manifest["weights_sha256"])


def test_runs_and_records_are_migrated_on_first_use(evaluations, forbid_training):
    old_metrics = [json.loads(path.read_text())["metrics"] for path in OLD_RECORDS.iterdir()]
    check_results_are_available(evaluations)
    assert {path.stem for path in OLD_RECORDS.iterdir()} == {evaluation.digest for evaluation in evaluations}
    for evaluation in evaluations:
        record = json.loads((OLD_RECORDS / f"{evaluation.digest}.json").read_text())
        manifest = json.loads(Path("store/runs", evaluation.target.runs[0].digest, "run.json").read_text())
        assert record["format_version"] == manifest["format_version"] == 2
        assert record["metrics"] in old_metrics


def test_dry_run_finds_records_in_old_hashed_directory_and_writes_nothing(capsys):
    shutil.rmtree("store")
    files = read_files()
    settings = [f"{name}={value}" for name, value in OVERRIDES.items()]
    command = ["reproduce", "table1", "--dry-run", "--set", "methods=wasserstein,my_module:Scaled", *settings]
    assert main(command) == 0
    assert "To do: 0 of 4 runs, and 0 of 2 evaluations." in capsys.readouterr().out
    assert read_files() == files


def test_user_defined_fields_keep_their_names():
    run = plan_run("scaled")
    directory = RunStore().get_run_directory(run)
    expected = {"kind": "evidential", "penalty": 2, "kl_weight": 0.5, "labels": 0}
    assert read_manifest(directory)["spec"]["head"] == expected
    assert wvit.open_run(directory, head=run.head).num_classes == 7


def test_edited_user_method_does_not_match_old_run():
    Path("my_module.py").write_text(Path("my_module.py").read_text().replace(".mean()", ".sum()"))
    assert not RunStore().contains(plan_run("scaled"))


def test_version_1_run_with_random_transform_opens_but_is_not_current():
    run = plan_run("baseline", **{"finetune.augment.erase_probability": 0.5})
    old_run = run.with_overrides({"version": 1})
    assert parse_run(read_manifest(OLD_ERASING_RUN)["spec"]) == old_run
    assert not RunStore().contains(run)
    migrate_directory(".")
    assert not RunStore().contains(run)
    assert wvit.open_run(Path("store/runs", old_run.digest)).num_classes == 7


def test_checkpoint_resumes_to_the_uninterrupted_weights(monkeypatch):
    run, batch_sizes, forward = plan_run("baseline"), [], Finetune.forward
    with monkeypatch.context() as patch:
        patch.setattr(Finetune, "forward", lambda *args: batch_sizes.append(len(args[1])) or forward(*args))
        resumed = RunStore().load(run)
    assert batch_sizes == [64, 64]
    assert not OLD_CHECKPOINT.parent.exists()
    # The first four steps ran on another CPU, so the rounding may differ.
    images = run.data.load("test").images()
    assert_close(resumed(images), RunStore("uninterrupted").load(run)(images), rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"finetune.lr": 0.1}, "other settings"), ({"model.heads": 4}, "another model")],
)
def test_checkpoint_of_another_run_is_rejected(overrides, message):
    run = plan_run("baseline", **overrides)
    (work_directory := Path("store/work", run.digest)).mkdir()
    shutil.copy(OLD_CHECKPOINT, work_directory)
    with pytest.raises(WvitError, match=message):
        RunStore().load(run)


def test_search_reuses_completed_trial():
    old_trial = json.loads((OLD_SEARCH / "0.json").read_text())
    run = plan_run("searched_ensemble")
    RunStore().ensure_trial(run, 0)
    assert json.loads(Path("store/work", run.digest, "0.json").read_text()) == old_trial
    first_trial = read_manifest(RunStore().ensure_trained(run))["training"]["trials"][0]
    assert first_trial["nll"] == [nll for _, nll in old_trial["reports"]]


def test_read_only_files_open_in_place(evaluations, forbid_training, monkeypatch):
    def raise_read_only(*args, **kwargs):
        raise OSError(errno.EROFS, "Read-only file system")

    files = read_files()
    for function in ("rename", "replace", "mkdir"):  # permission bits do not restrict root
        monkeypatch.setattr(Path, function, raise_read_only)
    check_results_are_available(evaluations)
    assert read_files() == files


@pytest.mark.parametrize("interrupted_function", ["rename", "replace"])
def test_interrupted_migration_loses_nothing(evaluations, forbid_training, monkeypatch, interrupted_function):
    def raise_interrupt(*args):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Path, interrupted_function, raise_interrupt)
        for evaluation in evaluations:
            with pytest.raises(KeyboardInterrupt):
                RecordStore(OLD_RECORDS, RunStore()).fetch([evaluation])
            with pytest.raises(KeyboardInterrupt):
                RunStore().load(evaluation.target.runs[0])
    check_results_are_available(evaluations)


def test_concurrent_workers_migrate_each_file_once(evaluations, forbid_training, monkeypatch):
    (evaluation, *_), barrier, rename = evaluations, Barrier(4, timeout=60), Path.rename
    store, run = RunStore(), evaluation.target.runs[0]

    def rename_simultaneously(path, target):  # every worker has found the old name before one renames it
        barrier.wait()
        return rename(path, target)

    def run_worker(_):
        return RecordStore(OLD_RECORDS, store).fetch([evaluation]), store.ensure_trained(run)

    with monkeypatch.context() as patch, ThreadPoolExecutor(4) as pool:
        patch.setattr(Path, "rename", rename_simultaneously)
        results = list(pool.map(run_worker, range(4)))
    assert results == 4 * results[:1]
    assert results[0][1].name == run.digest
    assert (len(list(OLD_RECORDS.iterdir())), len(list(Path("store/runs").iterdir()))) == (3, 6)
    check_results_are_available(evaluations)


def test_migrate_directory_is_complete_and_idempotent(evaluations, forbid_training):
    migrate_directory(".")
    files = read_files()
    check_results_are_available(evaluations)
    migrate_directory(".")
    assert read_files() == files


def test_shared_gpu_suffix_becomes_a_field():
    path = next(OLD_RECORDS.iterdir())
    assert "training_minutes" in read_record(path).all_metrics
    content = json.loads(path.read_text())
    content["runs"][0]["hardware"] = "NVIDIA H200 (shared)"
    path.write_text(json.dumps(content))
    record = read_record(path)
    assert [run["gpu_shared"] for run in record.runs] == [True, False]
    assert record.runs[0]["hardware"] == "NVIDIA H200"
    assert "training_minutes" not in record.all_metrics


def test_omitted_settings_keep_their_old_behaviour():
    spec = json.loads((FORMATS / "run-1/run.json").read_text())["spec"]
    assert parse_run(upgrade_config(spec, "run")).recipe.head_rate == 1
    spec["recipe"]["head_rate"] = 0.0
    spec["architecture"] = {"name": "vit_tiny_patch16_224.augreg_in21k_ft_in1k"}
    run = parse_run(upgrade_config(spec, "run"))
    assert (run.recipe.head_rate, run.architecture.antialias) == (1, False)


def test_damaged_old_record_is_reported():
    path = next(OLD_RECORDS.iterdir())
    path.write_text(path.read_text().replace('"subject"', '"subjekt"'))
    with pytest.raises(WvitError, match=f"{path.name} is damaged"):
        read_record(path)


def test_first_release_run_reproduces_its_record():
    network, record = wvit.open_run(FORMATS / "run-1"), read_record(FORMATS / "record-1.json")
    test_set = load_images("digits", "test")
    nll = torch.nn.functional.cross_entropy(network(test_set.images()), test_set.labels)
    assert nll.item() == pytest.approx(record.metrics["nll"], abs=1e-4)


@pytest.mark.slow
def test_exported_graph_keeps_format_version_1():
    assert main(["export", "--method", "wasserstein", "--out", "graph"]) == 0
    old, new = (
        read_versioned_json(path, "wvit-graph", 1)
        for path in (FORMATS / "graph-1.json", Path("graph/wasserstein.json"))
    )
    assert (new.keys(), new["inputs"]) == (old.keys(), old["inputs"])
