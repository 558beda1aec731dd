"`wvit fit` with fine-tuning, the model directory, and `wvit predict`."

import csv
import ctypes
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pillow_heif
import pytest
import tifffile
import timm
import torch
from classifier_inputs import get_labels, register_backbone, write_digits
from filelock import FileLock
from PIL import Image
from skimage.data import astronaut

import wvit
from wvit.cli import main
from wvit.errors import WvitError
from wvit.eval.cam import grad_cams
from wvit.eval.prediction import Softmax
from wvit.methods.registry import METHODS
from wvit.nn.network import NoFeatureMapError
from wvit.nn.pretrained import TimmBackboneConfig
from wvit.train import loop
from wvit.train.finetune import Finetune

OPTIONS = {"backbone": "none", "epochs": 4, "flip": False}
UNTRAINED = OPTIONS | {"epochs": 0.1, "size": 8}
FLAGS = ["--backbone", "none", "--epochs", "4", "--no-flip", "--no-colour"]
CLASSES = ["=SUM(1,2)", "<img src=x onerror=alert(1)>", "数字 2"]
MODEL_FILES = ["images.csv", "model.json", "report.html", "weights.safetensors"]


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    directory = write_digits(tmp_path_factory.mktemp("data") / "images", count=200)
    for digit, name in enumerate(CLASSES):
        (directory / str(digit)).rename(directory / name)
    return directory


@pytest.fixture(scope="module")
def model(images, tmp_path_factory):
    directory = tmp_path_factory.mktemp("models") / "model"
    assert main(["fit", str(images), "--out", str(directory), *FLAGS]) == 0
    return directory


@pytest.fixture
def enforced_permissions():
    "On Linux, root drops the capabilities that bypass file modes, for one test."
    if os.geteuid():
        yield
        return
    libc, header = ctypes.CDLL(None), (ctypes.c_uint32 * 2)(0x20080522, 0)
    libc.capget(header, original := (ctypes.c_uint32 * 6)())
    reduced = (ctypes.c_uint32 * 6)(original[0] & ~0b110, *original[1:])  # DAC_OVERRIDE, DAC_READ_SEARCH
    assert libc.capset(header, reduced) == 0
    yield
    assert libc.capset(header, original) == 0


def compute_accuracy(table):
    return (table["label"] == get_labels(table)).mean()


def write_mislabelled_test_split(directory, digits):
    "Write two classes, and a test split of the other `digits` under their labels."
    write_digits(f"{directory}/train", digits=(0, 1), count=30)
    for label, digit in enumerate(digits):
        (write_digits(f"{directory}/test", digits=[digit], count=30) / str(digit)).rename(
            f"{directory}/test/{label}"
        )
    return directory


# fit


def test_model_directory_has_four_files_and_no_absolute_path(model, images):
    assert sorted(path.name for path in model.parent.rglob("*")) == sorted(["model", *MODEL_FILES])
    report = (model / "report.html").read_text(encoding="utf-8")
    assert CLASSES[1] not in report
    assert "&lt;img src=x" in report
    assert str(images) not in report + (model / "model.json").read_text()
    table = pd.read_csv(model / "images.csv")
    assert set(table["part"]) == {"training", "tuning", "conformal", "test"}
    assert table["prediction"].isna().equals(table["part"] == "training")
    assert not table["path"].str.startswith(("=", "/")).any()


def test_finetuned_model_evaluates_on_its_test_split_and_recalibrates(model, images):
    classifier = wvit.load(model)
    reported = classifier.metadata.provenance["test"]["accuracy"]
    expected = [reported["success_count"] / reported["n"], reported["n"]]
    assert classifier.evaluate(images).iloc[0][["value", "n"]].tolist() == expected
    assert classifier.calibrate().predict(images).equals(classifier.predict(images))
    assert classifier.calibrate(coverage=0.99).predict(images)["refer"].all()
    assert classifier.explain(sorted(images.glob("*/*"))[:4])["heat_map"].count() > 0


def test_commands_do_not_overwrite_existing_output(model, images, capsys):
    before = {path: path.read_bytes() for path in model.iterdir()}
    image = str(next(images.glob("*/*")))
    Path("labels.csv").write_text("path,label\n")
    assert main(["fit", str(images), "--out", str(model), *FLAGS]) == 1
    assert main(["fit", str(images), "--out", "labels.csv", *FLAGS]) == 1
    assert main(["predict", str(model), image, "--out", "labels.csv"]) == 1
    assert main(["predict", str(model), image, "--out", str(model / "model.json")]) == 1
    assert capsys.readouterr().err.count("Choose another name") == 4
    assert {path: path.read_bytes() for path in model.iterdir()} == before
    assert Path("labels.csv").read_text() == "path,label\n"
    assert [main(["predict", str(model), image, "--out", "repeated.csv"]) for _ in range(2)] == [0, 0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--method bayes", "Choose from: baseline"),
        ("--backbone vit_smal", "no pretrained model 'vit_smal'"),
        ("--backbone local-dir:missing", "missing is not a directory"),
        ("--backbone none --size 30", "multiple of 8"),
        ("--backbone vit_tiny_patch16_224 --size 100", "multiple of"),
        ("--backbone resnet18 --method wasserstein", "resnet18"),
        ("--backbone vit_tiny_patch16_224 --size 16", "--backbone none trains from scratch"),
        ("--backbone convnext_atto --size 16", "Cannot use convnext_atto at 16 pixels"),
        ("--epochs 0", "epochs=0"),
        ("--coverage 90", "coverage=90"),
        ("--pretrain-epochs 1", "needs --unlabelled"),
        ("--backbone none --group patient", "column"),
        ("--backbone none --unlabelled missing", "missing is not a directory"),
    ],
)
def test_invalid_options_print_a_message_and_write_nothing(arguments, message, capsys):
    assert main(["fit", str(write_digits("images", count=6)), "--out", "model", *arguments.split()]) == 1
    assert message in capsys.readouterr().err
    assert [path.name for path in Path().iterdir() if "model" in path.name] == []


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_every_method_learns_and_reloads_with_identical_predictions(images, method):
    table = wvit.fit(images, "model", method=method, **OPTIONS).predict(images)
    assert compute_accuracy(table) > 0.9
    pd.testing.assert_frame_equal(
        wvit.load(Path("model").rename("moved")).predict(images), table, check_exact=True
    )


@pytest.mark.slow
def test_interrupted_fit_resumes_to_the_same_model(images, monkeypatch):
    monkeypatch.setitem(loop.train.__kwdefaults__, "checkpoint_seconds", 0)
    options, step_totals = OPTIONS | {"epochs": 2, "unlabelled": images, "pretrain_epochs": 1}, []

    def interrupt_fifth_step(task, total):
        step_totals.append(total)
        if len(step_totals) == 5:
            raise KeyboardInterrupt

    monkeypatch.setattr(Finetune, "on_optimizer_step", interrupt_fifth_step)
    with pytest.raises(KeyboardInterrupt):
        wvit.fit(images, "model", **options)
    assert not Path("model").exists()
    with FileLock(".model.wvit-work/lock"), pytest.raises(WvitError, match="Another wvit fit"):
        wvit.fit(images, "model", **options)
    resumed = wvit.fit(images, "model", **options)
    assert len(step_totals) == step_totals[0] + 1
    assert not Path(".model.wvit-work").exists()
    assert resumed.predict(images).equals(wvit.fit(images, **options).predict(images))


def test_test_split_does_not_affect_the_model():
    first = wvit.fit(write_mislabelled_test_split("first", (2, 3)), **UNTRAINED)
    second = wvit.fit(write_mislabelled_test_split("second", (4,)), **UNTRAINED)
    assert first.policy.thresholds == second.policy.thresholds
    assert torch.equal(first.predictor_tensors["features"], second.predictor_tensors["features"])
    assert first.report.count('class="error"') == 12


@pytest.mark.slow
@pytest.mark.parametrize("method", ["baseline", "wasserstein"])
def test_finetuned_timm_model_reloads_without_its_pretrained_weights(images, tmp_path, method):
    weights_path = register_backbone("wvit_test_vit", tmp_path)
    options = {"backbone": "wvit_test_vit", "method": method, "lr": 1e-2, "size": 8, "epochs": 8}
    table = wvit.fit(images, "model", **OPTIONS | options).predict(images)
    weights_path.unlink()
    assert compute_accuracy(table) > 0.9
    assert wvit.load("model").predict(images).equals(table)


@pytest.mark.parametrize("mode", [0o000, 0o444])
def test_unreadable_directory_is_skipped_and_named(model, enforced_permissions, mode, capsys):
    write_digits("images", count=10)
    for directory in (Path("images/private"), Path("images/2/private")):
        directory.mkdir()
        (directory / "a.png").touch()
        directory.chmod(mode)
    wvit.fit("images", **UNTRAINED)
    assert capsys.readouterr().out.count("no permission") == 2
    table = wvit.load(model).predict("images")
    assert table["error"].str.contains("no permission").sum() == 2
    assert table["label"].count() == 30


def test_empty_output_directory_is_filled_in_place(enforced_permissions):
    "It may be a mount point, which cannot be replaced, or the only writable location."
    (out := Path("shared/model")).mkdir(parents=True)
    (out / "lost+found").mkdir()
    out.parent.chmod(0o555)
    inode = out.stat().st_ino
    classifier = wvit.fit(write_digits("images", count=10), out, **UNTRAINED)
    assert out.stat().st_ino == inode
    assert sorted(path.name for path in out.iterdir()) == sorted(["lost+found", *MODEL_FILES])
    assert wvit.load(out).metadata == classifier.metadata


@pytest.mark.slow
def test_model_stores_the_range_of_12_bit_images(images, capsys):
    for path in images.glob("*/*.png"):
        (scan := Path("scans", path.parent.name, path.name)).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.array(Image.open(path).convert("L"), np.uint16) * 16).save(scan)
    wvit.fit("scans", "model", **OPTIONS)
    assert "4095" in capsys.readouterr().out
    classifier = wvit.load("model")
    table = classifier.predict("scans")
    assert compute_accuracy(table) > 0.9
    assert np.allclose(table["confidence"], classifier.predict(images)["confidence"], atol=0.1)
    tifffile.imwrite("full.tif", np.full((8, 8), 60_000, np.uint16))
    assert "4095" in classifier.predict("full.tif")["error"][0]


@pytest.mark.slow
def test_backbone_with_shared_layers_trains_and_reloads(monkeypatch):
    create_model = timm.create_model
    monkeypatch.setattr(
        timm, "create_model", lambda name, _pretrained, **options: create_model(name, **options)
    )
    images = write_digits("images", digits=(0, 1), count=10)
    table = wvit.fit(images, "model", backbone="coat_lite_tiny", size=32, epochs=1).predict(images)
    assert wvit.load("model").predict(images).equals(table)


def test_timm_backbone_upsamples_like_pillow():
    pixels, name = astronaut()[::16, ::16], "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
    expected = torch.tensor(np.array(Image.fromarray(pixels).resize((224, 224), Image.BICUBIC)))
    for network in (wvit.from_timm(timm.create_model(name)), TimmBackboneConfig(name).build(0)):
        transform = network.input_transform
        normalized = transform(torch.tensor(pixels).permute(2, 0, 1)[None] / 255)[0]
        actual = 255 * (normalized * transform.std + transform.mean)
        assert (actual.permute(1, 2, 0) - expected).abs().max() < 1.2


# load


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 4', '"format_version": 5', "Upgrade wvit"),
        ('"classes"', "classes", "is damaged .* Restore it from a copy"),
        ('"classes": [', '"classes": ["extra", ', "does not describe the weights"),
        ('"neighbour_rank"', '"neighbours"', "does not describe a model"),
        ('"thresholds"', '"limits"', "does not describe a model"),
        ('"weights_sha256": "', '"weights_sha256": "0', "missing or damaged"),
        ('"width": 96', '"width": 48', "does not describe"),
        ('"kind": "baseline"', '"kind": "os.system"', "does not describe"),
    ],
)
def test_load_refuses_a_modified_model(model, old, new, message):
    path = Path(shutil.copytree(model, "copy")) / "model.json"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(WvitError, match=message) as error:
        wvit.load("copy")
    assert "delete" not in str(error.value).lower()
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_report_in_another_encoding_is_preserved(model, encoding):
    report = Path(shutil.copytree(model, "copy")) / "report.html"
    report.write_text(report.read_text(encoding="utf-8"), encoding=encoding, errors="replace")
    wvit.load("copy").save("resaved")
    assert Path("resaved/report.html").read_bytes() == report.read_bytes()


# predict


def test_csv_escapes_formulas_and_lists_unreadable_files(model, images):
    shutil.copy(min((images / CLASSES[0]).iterdir()), "=cmd.png")
    Path("broken.jpg").write_text("not an image")
    Image.new("1", (10_000, 9_000)).save("huge.png")
    assert main(["predict", str(model), "broken.jpg", "missing.png", ".", str(images), "--out", "p.csv"]) == 0
    with Path("p.csv").open(encoding="utf-8", newline="") as file:
        rows = {row["path"]: row for row in csv.DictReader(file)}
    assert not any(cell.startswith(("=", "+", "-", "@")) for row in rows.values() for cell in row.values())
    assert rows["./=cmd.png"]["label"] == "'" + CLASSES[0]
    assert json.loads(rows["./=cmd.png"]["prediction_set"])[0] == CLASSES[0]
    for name, reason in {
        "broken.jpg": "not a JPEG",
        "missing.png": "No such file",
        "huge.png": "80,000,000",
    }.items():
        assert reason in rows[name]["error"]
        assert (rows[name]["refer"], rows[name]["label"]) == ("True", "")
    table = pd.read_csv("p.csv").dropna(subset="label")
    for name in CLASSES:
        assert table[get_labels(table) == name][f"p_{name}"].mean() > 0.9
    assert np.allclose(table.filter(regex="^p_").max(axis=1), table["confidence"])


def test_latin_1_file_names_are_escaped_in_every_table(model, images):
    Path("new").mkdir()
    shutil.copy(min((images / CLASSES[0]).iterdir()), os.fsdecode(b"new/caf\xe9.png"))
    Path(os.fsdecode(b"new/d\xe9faut.png")).touch()
    classifier, expected = wvit.load(model), ["new/caf\\udce9.png", "new/d\\udce9faut.png"]
    assert main(["predict", str(model), "new", "--out", "p.csv"]) == 0
    tables = [classifier.predict("new"), classifier.explain("new"), classifier.explain("new", "maps")]
    for table in [*tables, pd.read_csv("p.csv"), pd.read_csv("maps/explanations.csv")]:
        assert table["path"].tolist() == expected
        assert table["label"].notna().tolist() == [True, False]


def test_home_directory_is_expanded(model, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copy(min(write_digits("new", count=1).glob("*/*")), "~draft.png")
    classifier = wvit.load(model)
    assert classifier.predict("~/new").equals(classifier.predict(tmp_path / "new"))
    assert classifier.explain(["~/new", "~draft.png"])["label"].count() == 4
    assert main(["predict", str(model), "~/new", "--out", "~/p.csv"]) == 0
    assert pd.read_csv("p.csv")["label"].count() == 3


def test_noise_and_blank_images_are_flagged_as_ood(model, images):
    for seed in range(20):
        pixels = np.random.default_rng(seed).integers(256, size=(8, 8, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(f"{seed}.png")
    Image.new("L", (8, 8)).save("blank.png")
    classifier = wvit.load(model)
    assert classifier.predict(".")["reason"].str.contains("unfamiliar").all()
    assert classifier.predict(images)["refer"].mean() < 0.25


def test_rows_reads_files_lazily(model, images):
    paths = iter([next(images.glob("*/*.png"))] * 1000)
    next(wvit.load(model).rows(paths))
    assert len(list(paths)) > 900


def test_edited_predictions_are_replaced_only_with_overwrite(model, capsys):
    command = ["predict", str(model), str(write_digits("new", count=2)), "--out", "p.csv"]
    assert main(command) == 0
    original = Path("p.csv").read_bytes()
    for edited in (b"cat".join(original.rsplit(CLASSES[2].encode(), 1)), original + b"extra.png,cat\r\n"):
        Path("p.csv").write_bytes(edited)
        assert main(command) == 1
        assert "add --overwrite" in capsys.readouterr().err
        assert Path("p.csv").read_bytes() == edited
    Path("p.csv").chmod(0o600)
    assert main([*command, "--overwrite"]) == 0
    assert Path("p.csv").read_bytes() == original
    assert Path("p.csv").stat().st_mode & 0o777 == 0o600


def test_predict_fails_if_no_input_is_readable(model, capsys):
    Path("broken.jpg").write_text("not an image")
    assert main(["predict", str(model), "broken.jpg", "--out", "p.csv"]) == 1
    assert "p.csv" in capsys.readouterr().err
    assert pd.read_csv("p.csv")["reason"].tolist() == ["unreadable"]


@pytest.mark.parametrize("command", ["predict", "explain", "evaluate", "calibrate"])
def test_failed_write_names_the_output_path(model, enforced_permissions, command, capsys):
    Path("read-only").mkdir(0o555)
    images = write_digits("new", "test", count=4)
    for digit, name in enumerate(CLASSES):
        (images / str(digit)).rename(images / name)
    assert main([command, str(model), "new", "--out", "read-only/result"]) == 1
    assert "read-only/result: Permission denied" in capsys.readouterr().err.splitlines()[-1]


def test_every_file_in_a_directory_gets_a_row_or_is_counted(model, capsys):
    Path("new").mkdir()
    formats = {
        "a.mpo": "JPEG",
        "b.tga": "TGA",
        "c.jpg_large": "JPEG",
        "d": "JPEG",
        "e.gif": "GIF",
        "f.avif": "AVIF",
    }
    for name, image_format in formats.items():
        Image.new("RGB", (16, 16)).save(f"new/{name}", image_format)
    pillow_heif.from_pillow(Image.new("RGB", (16, 16))).save("new/g.HIF")
    Path("new/notes.txt").write_text("seven images")
    os.mkfifo("new/pipe")
    assert main(["predict", str(model), "new", "--out", "p.csv"]) == 0
    assert "0 unreadable, 2 skipped" in capsys.readouterr().out
    assert [Path(path).name for path in pd.read_csv("p.csv")["path"]] == [*formats, "g.HIF"]


def test_predict_reports_running_out_of_memory(model, images, monkeypatch, capsys):
    monkeypatch.setattr("wvit.classifier.model.predict", lambda *_: torch.empty(2**58))
    assert main(["predict", str(model), str(next(images.glob("*/*"))), "--out", "p.csv"]) == 1
    assert capsys.readouterr().err.splitlines()[-1].startswith("wvit: out of memory")


# heat maps


@pytest.mark.parametrize("name", ["xcit_nano_12_p16_224", "cait_xxs24_224", "convit_tiny", "pit_ti_224"])
def test_class_token_architectures_have_a_grad_cam(name):
    torch.manual_seed(0)
    predictor, image = Softmax(TimmBackboneConfig(name, 64).build(2)), torch.rand(1, 3, 64, 64)
    maps = grad_cams(predictor, image.expand(2, -1, -1, -1), torch.tensor([0, 1]))
    assert maps.amax(1).std() > 0.05  # with two classes, each region supports one of them


def test_report_marks_errors_without_a_heat_map(monkeypatch):
    with pytest.raises(NoFeatureMapError):
        TimmBackboneConfig("xcit_nano_12_p16_224", 16).build(2).get_spatial_layer()  # one patch
    monkeypatch.setattr(
        "wvit.classifier.explain.grad_cams", lambda _, image, __: torch.zeros(1, 1, *image.shape[2:])
    )
    report = wvit.fit(write_mislabelled_test_split("images", (2, 3)), **UNTRAINED).report
    assert report.count("gives no heat map") == 12
    assert "Its heat map" not in report
