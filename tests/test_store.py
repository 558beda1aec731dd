"The run store and records."

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import wvit
from wvit.data.sources import load_images
from wvit.errors import WvitError
from wvit.eval.prediction import predict
from wvit.methods.sngp import MeanFieldPredictor
from wvit.study.evaluators.classification import ClassificationEvaluator
from wvit.study.planning import plan_finetuning
from wvit.study.presets import get_preset
from wvit.study.records import RecordStore
from wvit.study.store import RunStore, read_manifest

FORMATS = Path(__file__).parent / "formats"
SHORT_SCHEDULE = {"pretrain.epochs": 1, "finetune.epochs": 1, "images.train": 128}
# Trains the run given as JSON, with a checkpoint after every step.
WORKER_SCRIPT = """
import sys
from wvit.study.run_config import FinetuneRun
from wvit.study.store import RunStore
from wvit.train.loop import train
train.__kwdefaults__["checkpoint_seconds"] = 0
RunStore().ensure_trained(FinetuneRun.model_validate_json(sys.argv[1]))
"""


def plan_evaluation(method="wasserstein", **overrides):
    preset = get_preset("demo", overrides)
    return plan_finetuning(preset, method, "digits", ClassificationEvaluator()).evaluations[0]


def start_worker(run):
    command = [sys.executable, "-c", WORKER_SCRIPT, json.dumps(run.to_dict())]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


@pytest.mark.slow
def test_two_processes_train_a_run_once():
    (run,) = plan_evaluation().target.runs
    workers = [start_worker(run), start_worker(run)]
    output = "".join(worker.communicate()[1] for worker in workers)
    assert [worker.returncode for worker in workers] == [0, 0]
    assert output.count(f"{run}: 100%") == output.count(f"{run.parent}: 100%") == 1
    assert RunStore().contains(run)
    assert RunStore().load(run).num_classes == 10


@pytest.mark.slow
def test_killed_process_resumes_to_identical_weights(tmp_path):
    (run,), store = plan_evaluation().target.runs, RunStore()
    worker, checkpoint = start_worker(run), store.root / "work" / run.digest / "checkpoint.safetensors"
    while worker.poll() is None and not checkpoint.exists():
        time.sleep(0.005)
    worker.kill()
    worker.communicate()
    assert checkpoint.exists()
    assert not store.contains(run)
    resumed, uninterrupted = store.load(run), RunStore(tmp_path / "other").load(run)
    assert_close(resumed.state_dict(), uninterrupted.state_dict(), rtol=0, atol=0)
    assert list((store.root / "work").iterdir()) == []


def test_record_contains_provenance_and_no_path(tmp_path):
    evaluation, store = plan_evaluation(**SHORT_SCHEDULE), RunStore()
    (record,) = RecordStore(tmp_path / "records", store).fetch([evaluation])
    pretrain, finetune = record.runs
    manifest = read_manifest(store.get_run_directory(evaluation.target.runs[0]))
    assert record.n == 599
    assert record.spec == evaluation.to_dict()
    assert finetune["weights_sha256"] == manifest["weights_sha256"]
    assert list(pretrain["loss_shares"]) == ["regression", "alignment"]
    assert list(finetune["loss_shares"]) == ["classification", "ranking", "margin"]
    assert pretrain["collapsed"] is finetune["gpu_shared"] is False
    assert str(tmp_path) not in (tmp_path / "records" / f"{evaluation.digest}.json").read_text()


def test_fallback_record_is_copied_unless_retrain_is_set():
    evaluation = plan_evaluation("baseline", **SHORT_SCHEDULE)
    expected = RecordStore(Path("fallback"), RunStore("other")).fetch([evaluation])
    store, fallback_directories = RunStore(), [Path("empty"), Path("fallback")]
    assert RecordStore(Path("records"), store, False, fallback_directories).fetch([evaluation]) == expected
    assert RecordStore(Path("records"), store).contains(evaluation)
    assert not RecordStore(Path("records"), store, True, fallback_directories).contains(evaluation)
    assert not store.contains(evaluation.target.runs[0])


def test_setting_changes_only_the_hashes_of_affected_runs():
    def list_digests(method, **overrides):
        return [run.digest for run in plan_evaluation(method, **overrides).target.required_runs]

    overrides = {"finetune.lambda1": 0.5}
    assert list_digests("baseline", **overrides) == list_digests("baseline")
    assert list_digests("wasserstein", **overrides)[0] == list_digests("wasserstein")[0]
    assert list_digests("wasserstein", **overrides)[1] != list_digests("wasserstein")[1]
    assert list_digests("mc_dropout", **{"method.mc_dropout.pass_count": 3}) == list_digests("mc_dropout")


def test_sngp_keeps_spectral_bound_and_posterior_after_loading():
    (run,) = plan_evaluation("sngp", **{"method.sngp.gaussian_process.spectral_bound": 0.3}).target.runs
    network, test_set = RunStore().load(run), load_images("digits", "test")
    layers = [module for module in network.blocks.modules() if isinstance(module, torch.nn.Linear)]
    assert max(torch.linalg.matrix_norm(layer.weight, 2) for layer in layers) < 0.33
    variance = predict(MeanFieldPredictor(network, 1), test_set.batches()).scores["gp_variance"]
    run.head.on_train_end(network, run.data.load("train"))
    assert_close(predict(MeanFieldPredictor(network, 1), test_set.batches()).scores["gp_variance"], variance)
    assert variance.mean() < 0.5  # the prior variance is 1


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 1', '"format_version": 99', "format version 99"),
        ('"wvit-run"', '"other"', "not a wvit-run file"),
        ('"softmax"', '"os.system"', "does not support"),
        ('"spec": {', '"spec": ', "damaged"),
    ],
)
def test_open_run_rejects_invalid_manifest(tmp_path, old, new, message):
    manifest_path = shutil.copytree(FORMATS / "run-1", tmp_path / "run") / "run.json"
    manifest_path.write_text(manifest_path.read_text().replace(old, new))
    with pytest.raises(WvitError, match=message):
        wvit.open_run(manifest_path.parent)
