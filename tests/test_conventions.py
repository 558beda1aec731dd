"Compatibility of the models with timm's and fastai's interfaces."

from typing import get_args

import pytest
import timm
import torch
from fastai.vision.data import ImageDataLoaders
from fastai.vision.learner import vision_learner
from timm.models.vision_transformer import VisionTransformer
from torch.testing import assert_close

from wvit.data.sources import load_images
from wvit.eval.cam import grad_cams
from wvit.eval.prediction import Softmax
from wvit.nn import Architecture, create_model
from wvit.nn.layers import RelativeBias
from wvit.nn.vit import AttentionKind
from wvit.train.data2vec import Data2Vec, PretrainingConfig

MICRO = "wvit_micro_patch4_32"
SMALL = {"width": 16, "depth": 3, "heads": 2, "patch_size": 8}


def create_model_pair(**options):
    "Return our plain ViT, timm's with the same weights, and images. Ours normalises to `4 * x - 2`."
    options = {"img_size": (16, 32), "in_chans": 2, "num_classes": 5, "global_pool": "avg"} | options
    model = timm.create_model("wvit_tiny_patch4_32", attention="dot", **SMALL, **options).eval()
    reference = VisionTransformer(patch_size=8, embed_dim=16, depth=3, num_heads=2, mlp_ratio=2, **options)
    timm_names = {"pos_embed.positions": "pos_embed", "pos_embed.cls_token": "cls_token"}
    if options["global_pool"] in ("token", ""):
        timm_names |= {"fc_norm.weight": "norm.weight", "fc_norm.bias": "norm.bias"}
    reference.load_state_dict({timm_names.get(name, name): t for name, t in model.state_dict().items()})
    return model, reference.eval(), torch.rand(3, 2, 16, 32)


@pytest.mark.parametrize("global_pool", ["avg", "token", "max", "avgmax", ""])
def test_logits_match_timm_for_rectangular_two_channel_input(global_pool):
    model, reference, images = create_model_pair(global_pool=global_pool)
    assert_close(model(images), reference(4 * images - 2))


@pytest.mark.parametrize("global_pool", ["avg", "token", "max", "avgmax", ""])
def test_pooled_features_equal_encoded_mean(global_pool):
    model, images = create_model(MICRO, 5, class_token=True, **SMALL), torch.rand(2, 3, 32, 32)
    model.reset_classifier(0, global_pool)
    assert model(images).shape == ((2, 16) if global_pool else (2, 17, 16))
    assert_close(model(images), model.encode(images).mean)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"indices": 2, "output_fmt": "NLC"},
        {"indices": [0, -2], "stop_early": True},
        {"return_prefix_tokens": True, "intermediates_only": True},
    ],
    ids=str,
)
def test_intermediates_match_timm(options):
    model, reference, images = create_model_pair()
    expected = reference.forward_intermediates(4 * images - 2, **options)
    assert_close(model.forward_intermediates(images, **options), expected)


def test_normalised_intermediates_match_timm():
    model, reference, images = create_model_pair(global_pool="token")
    options = {"norm": True, "intermediates_only": True}
    expected = reference.forward_intermediates(4 * images - 2, **options)
    assert_close(model.forward_intermediates(images, **options), expected)


def test_intermediates_omit_variance_stream_by_default():
    model, images = create_model(MICRO, img_size=(16, 32), **SMALL), torch.rand(2, 3, 16, 32)
    tokens, maps = model.forward_intermediates(images)
    (two_stream_map,) = model.forward_intermediates(images, 1, intermediates_only=True, both_streams=True)
    assert torch.equal(tokens, model.forward_features(images))
    assert [m.shape for m in maps] == [(2, 16, 2, 4)] * 3
    assert torch.equal(two_stream_map[:, :16], maps[-1])
    assert torch.equal(two_stream_map[:, 16:, 1, 2], tokens[:, 1 * 4 + 2, 1])


@pytest.mark.parametrize(("out_indices", "blocks"), [(None, [1, 2, 3]), ((0, 2), [0, 2]), ([-1], [3])])
def test_features_only_prunes_unused_layers(out_indices, blocks):
    torch.manual_seed(0)
    full_model, images = timm.create_model(MICRO, width=16), torch.rand(2, 3, 32, 32)
    torch.manual_seed(0)
    features = timm.create_model(MICRO, width=16, features_only=True, out_indices=out_indices)
    maps = features(images)
    assert_close(maps, full_model.forward_intermediates(images, blocks, intermediates_only=True))
    assert features.feature_info.channels() == [16] * len(blocks)
    assert features.feature_info.reduction() == [4] * len(blocks)
    sum(m.sum() for m in maps).backward()
    assert [name for name, p in features.named_parameters() if p.grad is None] == []


@pytest.mark.parametrize("attention", get_args(AttentionKind))
@pytest.mark.parametrize(("tokenizer", "in_chans"), [("linear", 1), ("conv", 5), ("deep", 1)])
def test_position_bias_supports_any_in_chans_and_rectangular_input(attention, tokenizer, in_chans):
    options = {"attention": attention, "tokenizer": tokenizer, "class_token": True, **SMALL}
    model = timm.create_model(MICRO, num_classes=4, in_chans=in_chans, img_size=(16, 40), **options)
    assert model.pretrained_cfg["input_size"] == (in_chans, 16, 40)
    assert (
        model(torch.rand(2, in_chans, 16, 40)).shape == model(torch.rand(2, in_chans, 30, 9)).shape == (2, 4)
    )
    with pytest.raises(ValueError, match=rf"\(batch, {in_chans}, height, width\)"):
        model(torch.rand(2, 3, 16, 40))


def test_initial_position_bias_is_proportional_to_distance():
    positions = torch.cartesian_prod(torch.arange(2.0), torch.arange(5.0))
    assert_close(RelativeBias((2, 5), heads=4).get_bias()[0, 0], -1.5 * torch.cdist(positions, positions))


def test_grad_cams_support_rectangular_input():
    model = create_model(MICRO, 4, img_size=(16, 40), **SMALL)
    assert grad_cams(Softmax(model), torch.rand(2, 3, 20, 50)).shape == (1, 2, 20, 50)


def test_data2vec_masks_blocks_of_rectangular_grid():
    torch.manual_seed(0)
    model = create_model(MICRO, 0, in_chans=1, img_size=(16, 80), **SMALL)
    task = Data2Vec(model, PretrainingConfig(epochs=1, batch_size=50, lr=1e-3, mask_ratio=0.5, lambda0=1))
    images, mask = task.prepare_batch(torch.rand(50, 1, 16, 80), None)
    assert mask.shape == (50, 2 * 10) and (mask.sum(1) == 10).all()
    grid = mask.view(50, 2, 10)
    assert (grid[..., 1:] == grid[..., :-1]).float().mean() > 0.6  # 0.47 for independently masked patches
    assert all(term > 0 for term in task(images, mask).values())


def test_square_image_size_is_normalised_to_int():
    assert Architecture([32, 32], 8, 16, 1, 2) == Architecture(32, 8, 16, 1, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"img_size": (32, 30)}, "not divisible by patch_size=4"),
        ({"img_size": (3, 32, 32)}, "one or two positive integers"),
        ({"in_chans": 0}, "in_chans must be at least 1"),
        ({"global_pool": "map"}, "unknown global_pool 'map'"),
        ({"global_pool": "token"}, "class_token=True"),
        ({"features_only": True, "out_indices": [4]}, "4 blocks"),
    ],
)
def test_invalid_option_is_named_in_error(options, message):
    with pytest.raises(ValueError, match=message):
        timm.create_model(MICRO, **options)


def test_vision_learner_trains_body_and_predicts(tmp_path):
    torch.manual_seed(0)
    directory = load_images("digits", "train").select(slice(80)).write_folder(tmp_path / "digits")
    loaders = ImageDataLoaders.from_folder(
        directory, valid_pct=0.2, seed=0, bs=32, num_workers=0, device="cpu"
    )
    learner = vision_learner(loaders, MICRO, pretrained=False, img_size=8, width=16, depth=2)
    layer = learner.model[0].model.blocks[0].attn
    initial_weights = {name: p.clone() for name, p in layer.named_parameters()}
    learner.fit(1, wd=0)
    label, _, probs = learner.predict(next(directory.glob("3/*.png")))
    assert [name for name, p in layer.named_parameters() if torch.equal(p, initial_weights[name])] == []
    assert label in loaders.vocab and probs.sum().item() == pytest.approx(1)
