"The poster's methods, on every kind of backbone."

import os
import tracemalloc
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from wvit.data.imagenet import read_imagenet
from wvit.data.sources import DataError, load_images
from wvit.data.splits import split
from wvit.eval.attack import pgd
from wvit.eval.cam import compute_cam_std, grad_cams
from wvit.eval.metrics import accuracy
from wvit.eval.prediction import Softmax, predict
from wvit.methods.ensemble import Pooled
from wvit.methods.evidential import DirichletPredictor
from wvit.methods.registry import METHODS
from wvit.nn import Architecture
from wvit.nn.cnn import CNNConfig
from wvit.nn.pretrained import TimmBackboneConfig
from wvit.seeding import fork_seeded_rng
from wvit.study.plans import plan_experiment
from wvit.study.presets import get_preset
from wvit.train.finetune import Finetune, Finetuning
from wvit.train.loop import train
from wvit.train.search import SearchConfig, run_search

TRAIN_SET, VALIDATION_SET = split(load_images("digits_7to9", "train"), 60)
RECIPE = Finetuning(epochs=5, batch_size=32, lr=5e-3, mixed_precision=False)
BACKBONES = {
    "cnn": CNNConfig(8, 8),
    "vit": Architecture(8, 4, 16, 1, 2, attention="dot"),
    "wasserstein_vit": Architecture(8, 4, 16, 1, 2),
    "timm_vit": TimmBackboneConfig("test_vit.r160_in1k", size=32),  # with random weights
    "timm_cnn": TimmBackboneConfig("test_resnet.r160_in1k", size=48),
}


def train_predictor(method, backbone):
    networks = []
    for member in method.plan_members(seed_count=1, num_classes=3)[0]:
        with fork_seeded_rng("test", member.seed):
            member.head.attach(network := method.adapt_architecture(backbone).build(0), 3)
        train(Finetune(network, RECIPE, member.head), TRAIN_SET, RECIPE, member.seed)
        member.head.on_train_end(network, TRAIN_SET)
        networks.append(network)
    return method.create_predictor(networks, **method.tune_parameters(networks, VALIDATION_SET))


@pytest.mark.parametrize(
    "backbone", [name if name == "cnn" else pytest.param(name, marks=pytest.mark.slow) for name in BACKBONES]
)
@pytest.mark.parametrize(
    "name",
    [
        "ensemble",
        "evidential",
        "binary_evidential",
        "binary_networks",
        "mc_dropout",
        "sngp",
        "wasserstein_plus",
    ],
)
def test_method_supports_training_pgd_and_grad_cam_on_backbone(name, backbone):
    method = METHODS[name].with_overrides(
        {"ensemble": {"size": 2}, "wasserstein_plus": {"keep_backbone_attention": True}}.get(name, {})
    )
    predictor, sample = train_predictor(method, BACKBONES[backbone]), VALIDATION_SET.select(slice(12))
    assert accuracy(predict(predictor, VALIDATION_SET.batches()).probs, VALIDATION_SET.labels) > 0.7

    images = sample.images()
    attacked = pgd(predictor, images, sample.labels, epsilon=0.4, steps=6)
    assert (attacked - images).abs().max() <= 0.4 + 1e-6
    assert 0 <= attacked.min() <= attacked.max() <= 1
    assert accuracy(predict(predictor, [attacked]).probs, sample.labels) < 0.4

    maps = grad_cams(predictor, images)
    assert maps.shape[1:] == (12, 8, 8)
    assert maps.min() >= 0
    assert maps.max() == 1
    assert (compute_cam_std(maps).max() > 0) == (len(maps) > 1)


@pytest.mark.parametrize(
    "create_predictor", [DirichletPredictor, lambda network: Pooled([Softmax(network)] * 2)]
)
def test_pgd_succeeds_on_saturated_outputs(create_predictor):
    network, images = (
        train_predictor(METHODS["evidential"], BACKBONES["cnn"]).network,
        VALIDATION_SET.images(),
    )
    with torch.no_grad():
        network.head.weight *= 10
    predictor = create_predictor(network)
    assert predict(predictor, [images]).probs.amax(1).median() > 0.9999
    attacked = pgd(predictor, images, VALIDATION_SET.labels, epsilon=0.4)
    assert accuracy(predict(predictor, [attacked]).probs, VALIDATION_SET.labels) < 0.1


def test_head_only_training_does_not_update_backbone():
    network, recipe = BACKBONES["timm_cnn"].build(3), RECIPE.with_overrides({"head_only": True, "epochs": 1})
    before = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    train(Finetune(network, recipe), TRAIN_SET, recipe)
    changed_keys = [
        name for name, tensor in network.state_dict().items() if not torch.equal(tensor, before[name])
    ]
    assert changed_keys == ["head.weight", "head.bias"]


@pytest.mark.slow
@pytest.mark.parametrize("interrupt_at", [3, 200, 290])
def test_search_resumes_after_interrupt(tmp_path, interrupt_at):
    def run_test_search(directory, interrupt_at=None):
        calls = []

        def count_call(*_):
            calls.append(1)
            if len(calls) == interrupt_at:
                raise KeyboardInterrupt

        def build_network():
            (network := CNNConfig(8, 4).build(3)).convolutions.register_forward_hook(count_call)
            return network

        members, summary = run_search(
            build_network, TRAIN_SET, VALIDATION_SET, RECIPE, SearchConfig(trials=8, members=2), directory
        )
        return [member.state_dict() for member in members], summary, len(calls)

    weights, summary, call_count = run_test_search(tmp_path / "uninterrupted")
    with pytest.raises(KeyboardInterrupt):
        run_test_search(tmp_path / "interrupted", interrupt_at)
    resumed_weights, resumed_summary, resumed_call_count = run_test_search(tmp_path / "interrupted")
    assert resumed_summary["trials"] == summary["trials"]
    assert_close(resumed_weights, weights, rtol=0, atol=0)
    # At most one trial (45 steps and 9 validations) is repeated, and each completed trial is scored again.
    completed_count = sum(trial["finished"] for trial in summary["trials"])
    assert resumed_call_count <= call_count - interrupt_at + 54 + completed_count


def test_imagenet_images_are_loaded_lazily(tmp_path):
    (directory := tmp_path / "val" / "n15075141").mkdir(parents=True)
    for index in range(100):
        Image.new("CMYK", (260, 250)).save(directory / f"{index}.JPEG")
    read_imagenet(directory.parent)  # loads the class names
    tracemalloc.start()
    images = read_imagenet(directory.parent)
    allocated_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert allocated_bytes < 3 * 248 * 248  # less than one image
    assert set(images.labels.tolist()) == {999}
    assert [len(batch) for batch in images.batches()] == [32, 32, 32, 4]


def test_incomplete_imagenet_is_refused():
    (directory := Path(os.environ["WVIT_DATA"]) / "imagenet/val/n01440764").mkdir(parents=True)
    Image.new("RGB", (8, 8)).save(directory / "a.JPEG")
    with pytest.raises(DataError, match="imagenet/val has 1 images"):
        load_images("imagenet", "test")


def test_paper_preset_trains_evidential_heads_and_extrapolates_one_vs_rest_cost():
    rows = {
        row.method: row
        for row in plan_experiment("evidential", get_preset("paper"))
        if row.dataset == "imagenet"
    }
    (run,) = rows["evidential"].evaluations[0].target.runs
    assert (run.data.image_count, run.data.max_train_images, run.recipe.head_only) == (1_281_167, 0, True)
    assert rows["binary_networks"].columns["cost"] == "projected"
