"""Saving and loading in timm's Hub format."""

import json
from typing import get_args

import pytest
import timm
import torch
from timm.models._hub import save_for_hf

import wvit
from wvit.methods.hub import load_predictor, save_timm_model
from wvit.methods.registry import METHODS
from wvit.nn import Architecture, ViT
from wvit.nn.cnn import CNNConfig
from wvit.nn.network import PreprocessingConfig
from wvit.nn.pretrained import TimmBackboneConfig
from wvit.nn.vit import AttentionKind

NAME = "wvit_micro_patch4_32"
SMALL = {"width": 8, "depth": 2, "heads": 2}
CLASSES = ["cat", "dog", "émeu"]
ALL_OPTIONS = {
    "img_size": (8, 16),
    "in_chans": 2,
    "global_pool": "token",
    "patch_size": 2,
    "mlp_ratio": 1.5,
    "tokenizer": "deep",
    "class_token": True,
    "relative_bias": False,
    "drop_rate": 0.1,
    "drop_path_rate": 0.2,
    "layer_scale": 0.1,
    "query_gain": 2,
    "preprocessing": PreprocessingConfig((0.1, 0.2), (0.3, 0.4), 0.8, "bicubic", True),
}


def randomise_parameters(model):
    torch.manual_seed(0)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return model.eval()


def load_model(directory, **options):
    return timm.create_model(f"local-dir:{directory}", pretrained=True, **options).eval()


def assert_same_outputs(actual, expected):
    images = torch.rand(2, expected.input_transform.channels, 20, 24)
    assert torch.equal(actual(images), expected(images))


@pytest.mark.parametrize("attention", get_args(AttentionKind))
@pytest.mark.parametrize("options", [{}, ALL_OPTIONS], ids=["default", "all_options"])
@pytest.mark.parametrize("create", [wvit.create_model, timm.create_model], ids=["wvit", "timm"])
def test_save_for_hf_round_trip_preserves_architecture_and_logits(tmp_path, create, options, attention):
    model = randomise_parameters(create(NAME, num_classes=3, attention=attention, **SMALL | options))
    save_for_hf(model, tmp_path, safe_serialization=True)
    loaded = load_model(tmp_path)
    assert loaded.architecture == model.architecture
    assert_same_outputs(loaded, model)


@pytest.mark.parametrize("num_classes", [0, 4])
def test_converted_vit_round_trips_twice_after_reset_classifier(tmp_path, num_classes):
    original = timm.create_model("vit_tiny_patch16_224", img_size=32, depth=1)
    model = loaded = wvit.from_timm(original).eval()
    model.reset_classifier(num_classes, "max")
    for directory in (tmp_path / "first", tmp_path / "second"):
        save_for_hf(loaded, directory)  # timm's default is pytorch_model.bin
        loaded = load_model(directory)
    assert_same_outputs(loaded, model)


def test_other_num_classes_keeps_encoder_and_drops_labels(tmp_path):
    model = wvit.create_model(NAME, pretrained=True, drop_rate=0.1).eval()
    save_for_hf(model, tmp_path, safe_serialization=True)
    assert load_model(tmp_path).pretrained_cfg["label_names"] == model.pretrained_cfg["label_names"]
    adapted, images = load_model(tmp_path, num_classes=5, drop_rate=0.3), torch.rand(2, 3, 32, 32)
    assert adapted(images).shape == (2, 5) and torch.equal(adapted.embed(images), model.embed(images))
    assert adapted.architecture.dropout == 0.3 and "label_names" not in adapted.pretrained_cfg
    assert [m.shape[1] for m in load_model(tmp_path, features_only=True)(images)] == [128] * 3


def test_option_that_changes_parameters_is_rejected(tmp_path):
    save_for_hf(wvit.create_model(NAME, 3, **SMALL), tmp_path, safe_serialization=True)
    with pytest.raises(RuntimeError, match="Missing key"):
        load_model(tmp_path, depth=3)


def test_weights_file_overlay_loads_head(tmp_path):
    model = randomise_parameters(wvit.create_model(NAME, 3, **SMALL))
    save_for_hf(model, tmp_path, safe_serialization=True)
    overlay = {"file": str(tmp_path / "model.safetensors")}
    loaded = timm.create_model(NAME, True, pretrained_cfg_overlay=overlay, num_classes=3, **SMALL)
    assert_same_outputs(loaded.eval(), model)


VIT = Architecture(16, 4, **SMALL)
HEAD_METHODS = ["baseline", "mc_dropout", "sngp", "evidential", "binary_evidential", "distilled"]


@pytest.mark.parametrize(
    ("backbone", "method_name"),
    [(VIT, name) for name in (*HEAD_METHODS, "wasserstein", "wasserstein_plus")]
    + [(CNNConfig(8, 2), name) for name in ("mc_dropout", "sngp")]
    + [
        (TimmBackboneConfig("test_vit.r160_in1k", 32, centre_crop=True), name)
        for name in ("sngp", "evidential")
    ],
    ids=str,
)
def test_method_round_trip_preserves_outputs_and_prediction(tmp_path, backbone, method_name):
    method = METHODS[method_name]
    tuned = {"sngp": {"mean_field_factor": 3.0}, "wasserstein_plus": {"temperature": 2.0}}.get(
        method_name, {}
    )
    network = method.adapt_architecture(backbone).build(0)
    method.head().attach(network, len(CLASSES))
    save_timm_model(randomise_parameters(network), tmp_path, CLASSES, method, tuned)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "model.safetensors"]
    is_plain = isinstance(network, ViT) and method_name in (
        "baseline",
        "mc_dropout",
        "evidential",
        "wasserstein",
    )
    assert (json.loads((tmp_path / "config.json").read_text())["architecture"] == "wvit_custom") == is_plain

    save_for_hf(load_model(tmp_path), tmp_path / "copy", safe_serialization=True)
    loaded = load_model(tmp_path / "copy")
    assert loaded.pretrained_cfg["label_names"] == CLASSES
    assert_same_outputs(loaded, network)
    assert load_model(tmp_path, num_classes=5).num_classes == 5

    images, probs = torch.rand(2, 3, 16, 16), []
    for predictor in (method.create_predictor([network], **tuned).eval(), load_predictor(tmp_path)):
        torch.manual_seed(0)
        probs.append(predictor(images).probs)
    assert torch.equal(*probs)


def test_load_predictor_rejects_directory_without_method(tmp_path):
    save_for_hf(wvit.create_model(NAME, 3, **SMALL), tmp_path, safe_serialization=True)
    with pytest.raises(ValueError, match="no method"):
        load_predictor(tmp_path)
