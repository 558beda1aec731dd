"`wvit train` and `wvit.train_model`."

import json
import time
from pathlib import Path

import pandas as pd
import pytest
import timm
from safetensors.torch import load_file
from torch.testing import assert_close

import wvit
from wvit.cli import main
from wvit.data.sources import load_images
from wvit.eval.metrics import nll
from wvit.eval.prediction import predict
from wvit.methods.hub import load_predictor
from wvit.progress import DeadlineExceededError, enforce_deadline
from wvit.study.evaluators.classification import ClassificationEvaluator
from wvit.study.planning import plan_finetuning
from wvit.study.presets import get_preset
from wvit.study.store import RunStore

SETTINGS = {"pretrain.epochs": 1, "finetune.epochs": 2, "images.train": 128}
OUTPUT_NAMES = ["config.json", "curves.png", "history.csv", "model.safetensors", "training.json"]


def train_digits(output_directory, method="wasserstein", seed=0):
    return wvit.train_model("digits_0to6", output_directory, method, "demo", SETTINGS, seed)


def test_model_matches_study_run_of_same_seed(capsys):
    directory = train_digits("model", seed=1)
    stdout = capsys.readouterr().out
    assert sorted(path.name for path in directory.iterdir()) == OUTPUT_NAMES
    assert not RunStore().root.exists()

    history = pd.read_csv(directory / "history.csv")
    assert history[["phase", "epoch"]].values.tolist() == [["pretrain", 1], ["finetune", 1], ["finetune", 2]]
    assert f"valid_loss {history['valid_loss'].iloc[-1]:.4f}  accuracy" in stdout and str(directory) in stdout

    row = plan_finetuning(
        get_preset("demo", SETTINGS), "wasserstein", "digits_0to6", ClassificationEvaluator()
    )
    expected = RunStore().load(row.evaluations[1].target.runs[0])
    model = timm.create_model(f"local-dir:{directory}", pretrained=True)
    assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    [
        "baseline",
        "sinkformer",
        "mc_dropout",
        "sngp",
        "wasserstein_plus",
        "evidential",
        "binary_evidential",
        "distilled",
    ],
)
def test_saved_method_reproduces_recorded_test_metrics(method):
    directory, images = train_digits("model", method), load_images("digits_0to6", "test")
    expected = json.loads((directory / "training.json").read_text())["evaluation"]["nll"]
    actual = nll(predict(load_predictor(directory), images.batches()).probs, images.labels)
    assert actual == pytest.approx(expected, abs=0.02 if method == "mc_dropout" else 1e-5)
    assert pd.read_csv(directory / "history.csv")["valid_loss"].notna().all()


def test_resumed_command_matches_uninterrupted_command(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(
            "wvit.study.store.is_deadline_exceeded", lambda: False
        )  # so that each call runs one step
        for _ in range(4):  # stops in each phase, mid-epoch and between epochs
            with enforce_deadline(time.time()), pytest.raises(DeadlineExceededError):
                train_digits("resumed")
    resumed, expected = train_digits("resumed"), train_digits("uninterrupted")
    assert_close(*(load_file(path / "model.safetensors") for path in (resumed, expected)), rtol=0, atol=0)
    assert (resumed / "history.csv").read_text() == (expected / "history.csv").read_text()


@pytest.mark.parametrize("path", ["model/history.csv", "model"])
def test_train_does_not_overwrite_existing_output(path, capsys):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("original")
    assert main(["train", "digits", "--out", "model"]) == 1
    assert "already exists" in capsys.readouterr().err
    assert Path(path).read_text() == "original"


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("digits --method ensemble", "several networks"),
        ("digits --method searched_ensemble", "several networks"),
        ("digits --method binary_networks", "several networks"),
        ("digits --method basline", "Unknown method 'basline'"),
        ("digits --set seeds=3", "Use --seed"),
        ("digits --seed -1", "seed must be at least 0"),
        ("digits --set finetune.epochs=0", "epochs=0"),
        ("missing/", "missing/ does not exist"),
    ],
)
def test_train_reports_invalid_arguments_before_writing(arguments, expected_message, capsys):
    assert main(["train", *arguments.split(), "--out", "model", "--preset", "demo"]) == 1
    assert expected_message in capsys.readouterr().err
    assert not Path("model").exists()
