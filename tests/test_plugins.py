"The study with imported datasets and plugin methods."

import io
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import wvit
from wvit.cli import main
from wvit.data.sources import load_images
from wvit.errors import WvitError
from wvit.methods.method import Baseline
from wvit.report.experiment import Experiment
from wvit.report.reproduce import select_completed_seeds
from wvit.study.evaluators.classification import ClassificationEvaluator
from wvit.study.planning import plan_finetuning
from wvit.study.plans import plan_experiment
from wvit.study.records import read_record
from wvit.study.store import RunStore

SHORT_SETTINGS = {"seeds": 1, "pretrain.epochs": 0, "finetune.epochs": 1}
PLUGIN_SOURCE = """
from wvit.methods.method import Method
from wvit.train.finetune import Head

class ScaledHead(Head):
    def loss(self, outputs, targets, progress):
        from lab.constants import SCALE
        return super().loss(SCALE * outputs, targets, progress)

class Scaled(Method):
    name = "scaled"
    floor: float | None = None
    def head(self):
        return ScaledHead()

class PostHoc(Method):
    name = "post_hoc"
"""


@pytest.fixture(autouse=True)
def isolate_imports(monkeypatch):
    "Unload each test's plugin modules and imported datasets afterwards."
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("WVIT_IMPORTED", "[]")
    yield
    for name in ("plugin", "plugin_copy", "lab", "lab.constants"):
        sys.modules.pop(name, None)


@pytest.fixture
def image_directory():
    return load_images("digits_7to9", "test").write_folder(Path("photos"))


@pytest.fixture
def plugin_path():
    Path("lab").mkdir()
    Path("lab/constants.py").write_text("SCALE = 2")
    Path("plugin.py").write_text(PLUGIN_SOURCE)
    return Path("plugin.py")


def plan_evaluation(preset_name="demo", **settings):
    preset = Experiment("table1", preset_name, SHORT_SETTINGS | settings).preset
    return plan_finetuning(
        preset, preset.methods[0], preset.datasets[0], ClassificationEvaluator()
    ).evaluations[0]


def compute_digests(**settings):
    evaluation = plan_evaluation(**settings)
    return evaluation.target.runs[0].digest, evaluation.digest


def make_noise_image(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (12, 12, 3), np.uint8))


def test_digests_follow_image_content_and_labels_but_not_file_names(image_directory, capsys):
    original_digests = compute_digests(datasets="photos/")
    assert (
        compute_digests(datasets="./photos")
        == compute_digests(datasets=[image_directory])
        == original_digests
    )
    image_path = next(image_directory.glob("7/*.png"))
    image_path = image_path.rename(image_path.with_name("renamed.png"))
    assert compute_digests(datasets="photos") == original_digests
    capsys.readouterr()
    assert compute_digests(datasets="photos") == original_digests
    assert capsys.readouterr().out == ""  # the import was cached

    stat = image_path.stat()
    make_noise_image(0).save(image_path)
    os.utime(image_path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    edited_digests = compute_digests(datasets="photos")
    image_path.rename(image_directory / "8" / image_path.name)
    assert len({*original_digests, *edited_digests, *compute_digests(datasets="photos")}) == 6


def test_parquet_import_keeps_groups_and_duplicates_in_one_split():
    def encode_image(seed):
        make_noise_image(seed).save(buffer := io.BytesIO(), "png")
        return {"bytes": buffer.getvalue(), "path": None}

    seeds = [*range(120), 0, 1, 2]
    rows = [{"image": encode_image(seed), "label": "ab"[seed % 2], "ward": f"w{seed // 6}"} for seed in seeds]
    pd.DataFrame(rows).to_parquet("scans.parquet")
    data = plan_evaluation(datasets="scans.parquet", **{"data.group": "ward"}).target.data
    group_by_pixels = {np.asarray(make_noise_image(seed)).tobytes(): seed // 6 for seed in seeds}

    def get_groups(split):
        images = data.load(split).get_raw_pixels(slice(None)).permute(0, 2, 3, 1)
        return [group_by_pixels[image.numpy().tobytes()] for image in images]

    train, validation, test = map(get_groups, ("train", "validation", "test"))
    assert len(train + validation + test) == 120 and train and validation and test
    assert len(set(train)) + len(set(validation)) + len(set(test)) == 20
    assert (data.training_size, data.validation_count) == (len(train), len(validation))


def test_import_keeps_the_test_split_and_removes_its_duplicates_from_training():
    for split, seeds in {"train": range(60), "test": range(56, 66)}.items():
        for seed in seeds:
            (directory := Path("dataset", split, "ab"[seed % 2])).mkdir(parents=True, exist_ok=True)
            make_noise_image(seed).save(directory / f"{seed}.png")
    data = plan_evaluation(datasets="dataset").target.data
    assert (len(data.load("test")), data.image_count) == (10, 56)
    for split in ("train", "validation"):
        assert not torch.isin(data.load(split).hashes, data.load("test").hashes).any()


def test_import_errors_name_settings_and_preserve_user_text():
    pd.DataFrame({"path": ["a.png"], "label": ["a"]}).to_csv("--label.csv", index=False)
    with pytest.raises(WvitError, match=r"--label\.csv") as error:
        plan_evaluation(datasets="./--label.csv", **{"data.group": "patient"})
    assert "--group" not in str(error.value)


def test_directory_named_cifar10_gets_no_published_values_and_no_verdicts(image_directory, capsys):
    image_directory.rename("cifar10")
    experiment = Experiment(
        "table1", "laptop", SHORT_SETTINGS | {"datasets": "cifar10/", "methods": "baseline"}
    )
    rows = experiment.fetch_records(plan_experiment("table1", experiment.preset))
    page = experiment.write_table("Table 1", rows, ["accuracy", "nll"]).data
    assert "imported dataset: 3 classes at 32 pixels" in page
    assert "published" not in page.lower() and str(Path.cwd()) not in page
    assert plan_evaluation("laptop", datasets="cifar10").target.data.name == "cifar10"
    for name in ("verdicts", "variance"):
        assert main(["reproduce", name, "--set", "datasets=cifar10/"]) == 1
        assert "not imported ones" in capsys.readouterr().err


def test_default_experiments_are_those_that_train_on_the_imported_dataset(image_directory, capsys):
    assert main(["reproduce", "--dry-run", "--set", "datasets=photos", "unfamiliar=photos/digits_0to6"]) == 0
    stdout = capsys.readouterr().out
    planned_names = set(re.findall(r"^(\w+): \d+ runs", stdout, re.M))
    assert {"table1", "table2", "table3", "controls"} <= planned_names
    assert planned_names.isdisjoint({"verdicts", "variance", "attack", "transfer"})
    assert "digits_0to6" not in stdout


def test_corrupt_imported_split_is_refused(image_directory):
    data = plan_evaluation(datasets="photos").target.data
    with (RunStore().root / "data" / data.name / "test.npy").open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"\xde\xad\xbe\xef")
    with pytest.raises(WvitError, match=r"damaged|corrupt"):
        data.load("test")


def test_digests_follow_plugin_code_but_not_comments(plugin_path):
    baseline, original = compute_digests(methods="baseline"), compute_digests(methods="plugin:Scaled")
    plugin_path.write_text(f"# A comment.\n{PLUGIN_SOURCE}")
    assert compute_digests(methods="plugin.py:Scaled") == original
    Path("lab/constants.py").write_text("SCALE = 30")
    edited = compute_digests(methods="plugin:Scaled")
    shutil.copy(plugin_path, "plugin_copy.py")
    assert len({*baseline, *original, *edited, *compute_digests(methods="plugin_copy:Scaled")}) == 8
    assert compute_digests(methods="plugin:Scaled", **{"method.scaled.floor": 0})[1] != edited[1]

    run_digest, evaluation_digest = compute_digests(methods="plugin:PostHoc")
    assert run_digest == baseline[0] and evaluation_digest != baseline[1]


def test_edited_plugin_is_reloaded_and_invalidates_earlier_plans(plugin_path):
    (old_run,) = plan_evaluation(methods="plugin:Scaled").target.runs
    old_settings = Experiment("table1", "demo", {"methods": "plugin:Scaled"}).settings
    plugin_path.write_text(PLUGIN_SOURCE.replace("SCALE * outputs", "0 * outputs"))
    (new_run,) = plan_evaluation(methods="plugin:Scaled").target.runs
    assert new_run.head.loss(torch.tensor([[1.0, 3.0]]), torch.eye(2)[:1], 0).item() == pytest.approx(
        np.log(2)
    )
    with pytest.raises(WvitError, match="has been edited"):
        Experiment("table1", "demo", old_settings)
    unpickled_run = old_run.model_copy(update={"head": new_run.head})  # as in a worker started after the edit
    with pytest.raises(WvitError, match="edited"):
        RunStore().ensure_trained(unpickled_run)


def test_opening_a_run_or_a_record_does_not_import_the_plugin(plugin_path):
    records, evaluation = Experiment("table1").records, plan_evaluation(methods="plugin:Scaled")
    records.fetch([evaluation])
    (run,), store = evaluation.target.runs, records.store
    del sys.modules["plugin"]
    assert read_record(store.root / "records" / f"{evaluation.digest}.json").spec["target"][
        "code_fingerprint"
    ]
    with pytest.raises(WvitError, match="never import"):
        wvit.open_run(store.get_run_directory(run))
    assert "plugin" not in sys.modules
    model = wvit.open_run(store.get_run_directory(run), head=run.head)
    assert torch.equal(model.head.weight, store.load(run).head.weight)


def test_select_completed_seeds_keeps_the_plugin_reference(plugin_path):
    experiment = Experiment(
        "table1", "demo", SHORT_SETTINGS | {"methods": "ensemble,plugin:Scaled", "seeds": 2}
    )
    experiment.records.fetch([plan_evaluation(methods="plugin:Scaled")])
    settings = select_completed_seeds("table1", "demo", experiment.settings, experiment.records)
    assert settings["seeds"] == 1 and re.fullmatch(r"plugin:Scaled@\w+", settings["methods"])


def test_method_without_a_source_file_is_refused():
    method_class = type("Dynamic", (Baseline,), {"__module__": "missing_module"})
    preset = Experiment("table1").preset.model_copy(update={"method": {"baseline": method_class()}})
    with pytest.raises(WvitError, match="no source file"):
        plan_finetuning(preset, "baseline", "digits", ClassificationEvaluator())


@pytest.mark.parametrize(
    ("settings", "extra_source", "expected_message"),
    [
        ("datasets=fotos/", "", "fotos/ does not exist"),
        ("datasets=fotos", "", "'fotos'. Choose from"),
        ("datasets=photos/7", "", "classes"),
        ("datasets=photos@0123456789ab", "", "not in the store"),
        ("datasets=photos,cifar10", "", "Run them separately, or add --set images.validation="),
        ("datasets=photos images.validation=5000", "", "images.validation=5000"),
        ("methods=missing:Scaled", "", "No module named 'missing'"),
        ("methods=plugin:ScaledHead", "", "no subclass of wvit.methods.method.Method called ScaledHead"),
        ("methods=/abs/plugin.py:Scaled", "", "Write MODULE:CLASS"),
        ("methods=plugin:Same", "class Same(Method): name = 'baseline'", "Same.name is 'baseline'"),
        ("methods=plugin:Scaled,plugin:Child", "class Child(Scaled): pass", "have the same name"),
        ("methods=plugin:Scaled", "1 / 0", "ZeroDivisionError: division by zero (plugin.py, line 18)"),
        ("methods=plugin:Scaled", "def", "SyntaxError"),
        ("methods=plugin:Scaled", "Scaled.predictor = print", "Rename it to create_predictor"),
        ("methods=plugin:Scaled", "ScaledHead.terms = print", "Rename it to compute_loss_terms"),
        ("methods=plugin:Scaled method.scaled.flor=1", "", "Unknown setting 'method.scaled.flor'"),
    ],
)
def test_invalid_dataset_or_plugin_is_reported(
    image_directory, plugin_path, capsys, settings, extra_source, expected_message
):
    plugin_path.write_text(PLUGIN_SOURCE + extra_source)
    assert main(["reproduce", "table1", "--preset=laptop", "--dry-run", "--set", *settings.split()]) == 1
    assert expected_message in capsys.readouterr().err


@pytest.mark.slow
def test_mpi_imports_the_dataset_once_and_matches_a_single_process(image_directory, plugin_path):
    settings = SHORT_SETTINGS | {"datasets": "photos/", "methods": "baseline,plugin:Scaled"}
    command = [Path(sys.executable).with_name("mpiexec"), "-n", "2", sys.executable, "-m", "wvit"]
    command += ["reproduce", "table1", "--set", *(f"{key}={value}" for key, value in settings.items())]
    stdout = subprocess.check_output(command, text=True, env=os.environ | {"UCX_TLS": "self,sm"})
    assert stdout.count("Imported photos@") == 1

    experiment = Experiment("table1", "demo", settings, "serial-output", "serial-store")
    for row in experiment.fetch_records(plan_experiment("table1", experiment.preset)):
        (path,) = Path("figures").glob(f"demo-*/records/{row.evaluations[0].digest}.json")
        assert json.loads(path.read_text())["metrics"] == pytest.approx(row.records[0].metrics, abs=1e-3)
