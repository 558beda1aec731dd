"Conversion of timm's ViTs with `from_timm`."

import pytest
import timm
import torch
from timm.models.vision_transformer import VisionTransformer
from torch.testing import assert_close

import wvit
from wvit.eval.cam import grad_cams
from wvit.eval.prediction import Softmax
from wvit.nn.pretrained import TimmBackboneConfig


def create_timm_vit(**options):
    torch.manual_seed(0)
    sizes = {"img_size": 32, "patch_size": 8, "num_classes": 5, "embed_dim": 24, "depth": 2, "num_heads": 2}
    model = VisionTransformer(**sizes | options).eval()
    for parameter in model.parameters():  # so that no bias is 0 and no gain is 1
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"global_pool": "avg"},
        {"global_pool": "avg", "class_token": False},
        {"init_values": 0.5, "no_embed_class": True},  # DeiT III
        {"qkv_bias": False},
        {"num_classes": 0},
        {"mlp_ratio": 2.5},
    ],
    ids=str,
)
def test_conversion_preserves_outputs_and_source_weights(options):
    original, images = create_timm_vit(**options), torch.rand(4, 3, 32, 32)
    original_weights = {name: t.clone() for name, t in original.state_dict().items()}
    converted = wvit.from_timm(original)
    assert_close(converted(images), original(images), atol=1e-3, rtol=0)
    for parameter in converted.parameters():
        parameter.data.zero_()
    assert_close(original.state_dict(), original_weights, atol=0, rtol=0)


@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", "deit_tiny_patch16_224"])
def test_normalisation_and_resampled_positions_match_timm(name):
    original, images = timm.create_model(name, depth=1).eval(), torch.rand(2, 3, 96, 96)
    converted = wvit.from_timm(original, image_size=96)
    original.set_input_size(96)
    mean, std = (torch.tensor(original.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    assert_close(converted(images), original((images - mean) / std), atol=1e-3, rtol=0)
    assert converted(torch.rand(1, 3, 50, 70)).shape == (1, 1000)


@pytest.mark.parametrize(
    "options",
    [
        {"qk_norm": True},
        {"pre_norm": True},
        {"reg_tokens": 2},
        {"act_layer": "quick_gelu"},
        {"act_layer": "gelu_tanh"},
        {"norm_layer": torch.nn.LayerNorm},
        {"norm_layer": "rmsnorm"},
        {"global_pool": "map"},
        {"global_pool": "max"},
        {"global_pool": "avg", "fc_norm": False},
        {"global_pool": "avg", "pool_include_prefix": True},
        {"final_norm": False},
        {"in_chans": 1},
        {"img_size": (32, 48)},
        {"pos_embed": "none"},
        {"block_fn": timm.models.vision_transformer.ResPostBlock},
        {"block_fn": timm.models.vision_transformer.ParallelScalingBlock},
    ],
    ids=lambda options: "-".join(options),
)
def test_unsupported_vit_option_is_rejected(options):
    with pytest.raises(ValueError, match="cannot convert VisionTransformer"):
        wvit.from_timm(create_timm_vit(**options))


def test_rectangular_position_resampling_matches_timm():
    original, images = create_timm_vit(), torch.rand(2, 3, 16, 48)
    converted = wvit.from_timm(original, image_size=(16, 48))
    original.set_input_size((16, 48))
    assert_close(converted(images), original(images), atol=1e-3, rtol=0)


def test_other_architecture_is_rejected_by_name():
    with pytest.raises(ValueError, match="cannot convert resnet18"):
        wvit.from_timm(timm.create_model("resnet18"))


@pytest.mark.parametrize("attention", ["dot", "l2", "kl"])
def test_conversion_to_other_scores_preserves_outputs(attention):
    original, images = create_timm_vit(), torch.rand(4, 3, 32, 32)
    assert_close(wvit.from_timm(original, attention=attention)(images), original(images), atol=1e-3, rtol=0)


@pytest.mark.parametrize("attention", ["position", "uniform"])
def test_attention_without_queries_is_rejected(attention):
    with pytest.raises(ValueError, match=f"attention='{attention}' has no queries or keys"):
        wvit.from_timm(create_timm_vit(), attention=attention)


@pytest.mark.parametrize("attention", ["wasserstein", "kl", "l2"])
def test_converted_backbone_supports_grad_cams(attention):
    config = TimmBackboneConfig("test_vit", 32, attention=attention)
    network = config.build(3)
    assert config.has_variance_stream == network.architecture.has_variance_stream == (attention != "l2")
    assert grad_cams(Softmax(network), torch.rand(4, 3, 32, 32)).amax() == 1
