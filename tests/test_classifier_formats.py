"Classifiers that earlier releases saved. Each `predictions.csv` was written by the released code."

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile
import torch
from classifier_inputs import register_backbone, write_digits
from PIL import Image

import wvit
from wvit.classifier.fit_config import FIT_METHODS
from wvit.classifier.model import ClassifierMetadata
from wvit.errors import WvitError
from wvit.migration.classifier import upgrade_classifier

FORMATS = Path(__file__).parent / "formats"


@pytest.fixture(autouse=True)
def float32_backbones(tmp_path, monkeypatch):
    "The frozen fixtures name these backbones, and their predictions were computed in float32."
    monkeypatch.setattr("wvit.classifier.frozen.supports_bfloat16", lambda device: False)
    for name in ("wvit_test_narrow_vit", "wvit_test_eva"):
        register_backbone(name, tmp_path).unlink()


@pytest.mark.parametrize("name", ["1", "2", "3-frozen", "3-eva", "3-distilled"])
def test_predictions_are_unchanged_after_loading_and_saving(name):
    if name == "2":  # the same weights and predictions as version 1
        shutil.copytree(FORMATS / "classifier-1", "model")
    shutil.copytree(FORMATS / f"classifier-{name}", "model", dirs_exist_ok=True)
    wvit.load("model").save("upgraded")
    assert json.loads(Path("upgraded/model.json").read_text())["format_version"] == 4
    dtypes = {"label": str, "prediction_set": str}
    expected = pd.read_csv("model/predictions.csv", dtype=dtypes, keep_default_na=False)
    images = write_digits("images", "test", range(5), count=6)
    for directory in ("model", "upgraded"):
        table = wvit.load(directory).predict(images).drop(columns="path")
        table["prediction_set"] = table["prediction_set"].map(" ".join)
        pd.testing.assert_frame_equal(table, expected, check_dtype=False, rtol=1e-3)


def test_every_version_3_method_upgrades_to_its_current_config():
    content = json.loads((FORMATS / "classifier-2/model.json").read_text())
    methods = json.loads((FORMATS / "classifier-3-methods.json").read_text())
    assert len(methods) == 13
    for name, method in methods.items():
        upgraded, _ = upgrade_classifier(content | {"method": method}, {})
        fields = {key: value for key, value in upgraded.items() if key in ClassifierMetadata.model_fields}
        assert ClassifierMetadata(**fields).method == FIT_METHODS[name]


def test_version_3_keeps_its_held_out_outputs_and_image_hashes():
    classifier = wvit.load(FORMATS / "classifier-3-frozen")
    refitted = classifier.calibrate().policy.conformal
    torch.testing.assert_close(refitted.scores, classifier.policy.conformal.scores, atol=1e-4, rtol=0)
    with pytest.raises(WvitError, match="fitted or calibrated with this image"):
        classifier.evaluate(write_digits("training", count=30))


def test_version_1_needs_images_to_calibrate_and_then_covers_each_class():
    classifier, images = wvit.load(FORMATS / "classifier-1"), write_digits("images", "test", count=20)
    with pytest.raises(WvitError, match="stores no held-out outputs"):
        classifier.calibrate(risk=0.1)
    metrics = classifier.evaluate(images)
    assert metrics.iloc[0]["value"] > 0.9
    assert "only on average over the classes" in metrics.attrs["report"]
    classifier.calibrate(images, "model")
    assert wvit.load("model").policy.conformal.group_counts.tolist() == [20, 20, 20]
    assert "only on average" not in wvit.load("model").report


def test_version_1_scales_integers_by_65535():
    pixels = np.array(Image.open(next(write_digits("digits", count=1).glob("*/*"))), np.uint16) * 128
    for dtype in ("uint16", "int16", "int32"):
        tifffile.imwrite(f"{dtype}.tif", pixels.astype(dtype), photometric="rgb")
    tifffile.imwrite("float.tif", np.float32(pixels / 65535), photometric="rgb")
    scores = wvit.load(FORMATS / "classifier-1").predict(list(Path().glob("*.tif")))["unfamiliarity"]
    assert scores.tolist() == pytest.approx([scores[0]] * 4, rel=1e-4)


def test_version_1_decodes_large_jpegs_at_full_size():
    Image.open(next(write_digits("digits", count=1).glob("*/*"))).resize((2101, 2101)).save("a.jpg")
    Image.open("a.jpg").save("b.bmp")
    classifier = wvit.load(FORMATS / "classifier-1")
    jpeg, bitmap = (classifier.predict(name).drop(columns="path") for name in ("a.jpg", "b.bmp"))
    assert jpeg.equals(bitmap)


@pytest.mark.parametrize("field", ["referral", "classes", "method"])
def test_old_model_without_a_required_field_is_refused(field):
    path = Path(shutil.copytree(FORMATS / "classifier-1", "model")) / "model.json"
    path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != field}))
    with pytest.raises(WvitError, match="does not describe"):
        wvit.load("model")
