"Classifiers and ViTs, exported to ONNX and run with onnxruntime."

import json
import shutil
from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np
import onnxruntime
import pytest
import torch
from classifier_inputs import load_digits, register_backbone, write_digits
from hypothesis import given
from hypothesis import strategies as st

import wvit
from wvit.classifier import onnx_export
from wvit.classifier.inputs import iter_image_inputs
from wvit.classifier.onnx_export import DecisionGraph, ExportError, search_sorted
from wvit.cli import main
from wvit.errors import WvitError
from wvit.methods.dropout import MCDropout
from wvit.nn.vit import AttentionKind

FORMATS = Path(__file__).parent / "formats"


@pytest.fixture(autouse=True)
def float32_backbones(tmp_path, monkeypatch):
    monkeypatch.setattr("wvit.classifier.frozen.supports_bfloat16", lambda device: False)
    for name in ("wvit_test_narrow_vit", "wvit_test_eva"):
        register_backbone(name, tmp_path)


@pytest.fixture
def classifier():
    return wvit.load(FORMATS / "classifier-3-frozen")


def assert_graph_reproduces_predict(classifier, path):
    "Compare each output on new images of all ten digits. Returns the table of `predict`."
    # The first test images calibrated a fixture, and rounding decides a tie with a calibration score.
    images = load_digits("test").select(slice(-100, None)).write_folder(Path("test_images"))
    expected = classifier.predict(images)
    session = onnxruntime.InferenceSession(path)
    metadata = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    classes = np.array(metadata["classes"])
    pixels = torch.stack([image.read(metadata["image_size"], {}) for image in iter_image_inputs(images)])
    names = [output.name for output in session.get_outputs()]
    outputs = dict(zip(names, session.run(None, {"images": pixels.numpy()}), strict=True))

    np.testing.assert_allclose(outputs["probabilities"], expected[[f"p_{c}" for c in classes]], atol=1e-4)
    np.testing.assert_allclose(outputs["unfamiliarity"], expected["unfamiliarity"], rtol=1e-3)
    assert classes[outputs["label"]].tolist() == expected["label"].tolist()
    assert [set(classes[row]) for row in outputs["prediction_set"]] == [*map(set, expected["prediction_set"])]
    assert outputs["refer"].tolist() == expected["refer"].tolist()
    assert outputs["unsure"].tolist() == expected["reason"].str.contains("unsure").tolist()
    assert ("decision" in outputs) == ("decision" in expected)
    if "decision" in outputs:
        assert [metadata["decisions"][index] for index in outputs["decision"]] == [*expected["decision"]]
    (single,) = session.run(["probabilities"], {"images": pixels[:1].numpy()})
    np.testing.assert_allclose(single, outputs["probabilities"][:1], atol=1e-4)
    return expected


@given(st.lists(st.integers(0, 9), max_size=20), st.booleans())
def test_search_sorted_matches_torch(keys, right):
    keys, values = torch.tensor(sorted(keys)).double(), torch.arange(-1, 11).double().view(3, 4)
    assert torch.equal(search_sorted(keys, values, right), torch.searchsorted(keys, values, right=right))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["1", "3-frozen", "3-eva", "3-distilled"])
def test_export_of_released_format_reproduces_predict(name):
    classifier = wvit.load(FORMATS / f"classifier-{name}")
    classifier.export_onnx("model.onnx")
    assert set(assert_graph_reproduces_predict(classifier, "model.onnx")["refer"]) == {True, False}
    assert b"onnx_export.py" not in Path("model.onnx").read_bytes()  # no stack traces with local paths


@pytest.mark.slow
def test_command_exports_decision_for_normal_class(capsys):
    wvit.fit(write_digits("images"), "model", backbone="wvit_test_narrow_vit", size=8, normal_class="1")
    assert main(["export-onnx", "model", "--out", "exported/model.onnx"]) == 0
    assert "exported/model.onnx" in capsys.readouterr().out
    assert list(Path("exported").iterdir()) == [Path("exported/model.onnx")]
    table = assert_graph_reproduces_predict(wvit.load("model"), "exported/model.onnx")
    assert set(table["decision"]) == {"pass", "fail", "refer"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "method", ["wasserstein_plus", "sngp", "evidential", "binary_evidential", "ensemble"]
)
def test_export_of_finetuned_method_reproduces_predict(method):
    options = {"backbone": "wvit_test_narrow_vit", "size": 8, "epochs": 1, "method": method}
    classifier = wvit.fit(write_digits("images"), "model", **options)
    classifier.export_onnx("model.onnx")
    assert_graph_reproduces_predict(classifier, "model.onnx")


@pytest.mark.slow
@pytest.mark.parametrize("attention", get_args(AttentionKind))
def test_torch_onnx_export_of_vit_preserves_logits(attention):
    torch.manual_seed(0)
    model = wvit.create_model(
        "wvit_micro_patch4_32", 3, attention=attention, width=8, depth=2, heads=2
    ).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    images = torch.rand(3, 3, 32, 32)
    torch.onnx.export(model, (images[:2],), "vit.onnx", dynamic_shapes=[{0: "batch"}], verbose=False)
    (logits,) = onnxruntime.InferenceSession("vit.onnx").run(None, {"images": images.numpy()})
    np.testing.assert_allclose(logits, model(images).detach(), atol=1e-4)


def test_bfloat16_classifier_is_exported_in_float32_and_not_modified(classifier, monkeypatch):
    monkeypatch.setattr("wvit.classifier.frozen.supports_bfloat16", lambda device: True)
    reduced, images = wvit.load(FORMATS / "classifier-3-frozen"), torch.rand(2, 3, 8, 8)
    table = reduced.predict(images)
    torch.testing.assert_close(DecisionGraph(reduced)(images), DecisionGraph(classifier)(images))
    assert reduced.predict(images).equals(table)


def test_existing_file_is_not_overwritten(classifier, monkeypatch):
    Path("existing.onnx").write_text("original")
    with pytest.raises(WvitError, match="already exists"):
        classifier.export_onnx("existing.onnx")
    monkeypatch.setattr(onnx_export, "_write_graph", lambda *_: shutil.copy("existing.onnx", "new.onnx"))
    with pytest.raises(WvitError, match="already exists"):  # it is created during the export
        classifier.export_onnx("new.onnx")
    assert Path("existing.onnx").read_text() == Path("new.onnx").read_text() == "original"


def test_mc_dropout_is_rejected(classifier):
    metadata = classifier.metadata.model_copy(update={"method": MCDropout()})
    with pytest.raises(ExportError, match="'mc_dropout' cannot be exported"):
        replace(classifier, metadata=metadata).export_onnx("model.onnx")
    assert not Path("model.onnx").exists()


def test_missing_extra_is_named(classifier, monkeypatch):
    monkeypatch.setattr(onnx_export, "find_spec", lambda name: None)
    with pytest.raises(ExportError, match=r"\[onnx\] extra"):
        classifier.export_onnx("model.onnx")


@pytest.mark.slow
def test_mistranslated_graph_is_not_written(classifier):
    def scale_only_in_graph(module, inputs, output):
        return 2 * output if torch.compiler.is_exporting() else output

    classifier.predictor.encoder.register_forward_hook(scale_only_in_graph)
    with pytest.raises(ExportError, match="not close"):
        classifier.export_onnx("exported/model.onnx")
    assert list(Path("exported").iterdir()) == []
