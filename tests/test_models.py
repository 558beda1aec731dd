"Gaussians, and models of every attention kind."

from typing import get_args

import pytest
import timm
import timm.data
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.testing import assert_close

import wvit
from wvit.nn import Gaussian, create_model, w2_squared, wasserstein_attention
from wvit.nn.vit import AttentionKind

MICRO = "wvit_micro_patch8_32"
SMALL = {"image_size": 16, "width": 16, "depth": 2, "heads": 2, "tokenizer": "linear"}
ATTENTION_KINDS = get_args(AttentionKind)


@given(st.integers(0, 10_000), st.integers(1, 6))
def test_w2_is_a_metric(seed, width):
    a, b, c = (Gaussian.from_raw(*x) for x in torch.randn(3, 2, width, generator=torch.manual_seed(seed)))
    assert w2_squared(a, a) == 0
    assert w2_squared(a, b) == w2_squared(b, a)
    assert w2_squared(a, c).sqrt() <= w2_squared(a, b).sqrt() + w2_squared(b, c).sqrt() + 1e-5


def test_w2_broadcasts():
    a, b = Gaussian(torch.zeros(4, 1, 3), torch.ones(4, 1, 3)), Gaussian(torch.ones(5, 3), torch.ones(5, 3))
    assert torch.equal(wvit.w2_squared(a, b), torch.full((4, 5), 3.0))


def test_zero_variance_has_finite_gradients():
    var = torch.zeros(1, 1, 3, 2, requires_grad=True)
    gaussian = Gaussian(torch.randn(1, 1, 3, 2), var)
    sum(t.sum() for t in wasserstein_attention(gaussian, gaussian, gaussian)).backward()
    assert var.grad.isfinite().all()


def test_gaussian_rejects_mismatched_shapes():
    with pytest.raises(ValueError, match=r"mean has shape \(3,\), but var has shape \(2,\)"):
        Gaussian(torch.zeros(3), torch.ones(2))


def test_attention_accepts_more_keys_than_queries():
    q, kv = Gaussian.from_raw(*torch.randn(2, 1, 2, 3, 4)), Gaussian.from_raw(*torch.randn(2, 1, 2, 7, 4))
    assert wasserstein_attention(q, kv, kv).var.shape == (1, 2, 3, 4)


@pytest.mark.parametrize("attention", ATTENTION_KINDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_models_are_finite_in_mixed_precision(attention, dtype):
    model = create_model(MICRO, 10, attention=attention, **SMALL)
    with torch.autocast("cpu", dtype):
        logits = model(torch.rand(2, 3, 32, 32))
    logits.sum().backward()
    assert logits.dtype == torch.float32
    assert all(p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize("attention", ATTENTION_KINDS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"relative_bias": True, "class_token": True, "read_class_token": True, "query_gain": 2},
        {"tokenizer": "deep", "dropout": 0.1, "drop_path": 0.1, "layer_scale": 0.1, "mlp_ratio": 1},
    ],
    ids=["default", "class_token", "regularised"],
)
def test_timm_and_wvit_create_same_trainable_model(attention, options):
    images, outputs = torch.rand(4, 3, 16, 16), []
    for create in (create_model, timm.create_model):
        torch.manual_seed(0)
        model = create(MICRO, num_classes=3, attention=attention, **SMALL | options)
        outputs.append(model(images))
    assert outputs[0].shape == (4, 3) and torch.equal(*outputs)
    outputs[1].square().sum().backward()
    assert [name for name, p in model.named_parameters() if p.grad is None] == []
    assert_close(model.eval()(images), model.forward_head(model.forward_features(images)))


@pytest.mark.parametrize("attention", ATTENTION_KINDS)
def test_model_compiles_without_graph_break(attention):
    torch.compiler.reset()
    model = create_model(MICRO, 3, attention=attention, relative_bias=True, **SMALL | {"depth": 1})
    images = torch.rand(2, 3, 16, 16)
    assert_close(torch.compile(model, fullgraph=True, backend="eager")(images), model(images))


@pytest.mark.parametrize(("attention", "reference"), [("l2", "dot"), ("kl", "wasserstein")])
def test_score_variant_has_same_parameters_as_reference_but_other_logits(attention, reference):
    torch.manual_seed(0)
    model, other = (create_model(MICRO, 3, attention=kind, **SMALL) for kind in (attention, reference))
    for parameter in other.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    model.load_state_dict(other.state_dict())
    images = torch.rand(2, 3, 16, 16)
    assert not torch.allclose(model(images), other(images), atol=1e-3)


@pytest.mark.parametrize("attention", ["wasserstein", "dot"])
def test_vit_b_has_gradient_for_every_parameter_on_meta_device(attention):
    with torch.device("meta"):
        model = create_model("wvit_base_patch16_224", 100, attention=attention)
        model(torch.rand(1, 3, 224, 224)).sum().backward()
    assert [name for name, p in model.named_parameters() if p.grad is None] == []


@pytest.mark.parametrize(
    ("images", "message"),
    [(torch.zeros(1, 3, 32, 32, dtype=torch.uint8), "uint8"), (torch.zeros(1, 32, 32, 3), "shape")],
)
def test_uint8_and_channels_last_inputs_are_rejected(images, message):
    with pytest.raises(ValueError, match=message):
        create_model(MICRO)(images)


def test_other_image_sizes_are_resized():
    model = create_model(MICRO, 4).eval()
    assert_close(model(torch.full((1, 3, 50, 21), 0.3)), model(torch.full((1, 3, 32, 32), 0.3)))


def test_unknown_name_error_lists_valid_names():
    with pytest.raises(ValueError, match="wvit_base_patch16_224"):
        create_model("vit")
    with pytest.raises(ValueError, match="sinkhorn"):
        create_model(MICRO, attention="cosine")
    with pytest.raises(ValueError, match="no pretrained"):
        timm.create_model(MICRO, pretrained=True)


@pytest.mark.parametrize("build", [timm.create_model, create_model])
def test_timm_transform_does_not_normalise(build):
    pixels = torch.randint(256, (32, 32, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(build(MICRO)))
    assert_close(transform(Image.fromarray(pixels.numpy())), pixels.permute(2, 0, 1) / 255)


def test_pretrained_cfg_is_registered_and_tracks_image_size():
    registered = timm.models.get_pretrained_cfg(MICRO)
    assert (registered.input_size, registered.mean, registered.std) == ((3, 32, 32), (0, 0, 0), (1, 1, 1))
    assert not registered.has_weights
    assert timm.create_model(MICRO, img_size=64).pretrained_cfg["input_size"] == (3, 64, 64)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_w2_squared_is_exact_for_half_precision_inputs(dtype):
    ones = torch.ones(64, dtype=dtype)
    assert w2_squared(Gaussian(32 * ones, ones), Gaussian(0 * ones, ones)).item() == 65_536
    high_variance = Gaussian.from_std(0 * ones[:1], 258 * ones[:1])  # a single square overflows float16
    assert w2_squared(high_variance, Gaussian(0 * ones[:1], ones[:1])).item() == 257**2
