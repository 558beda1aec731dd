"Training on an NVIDIA GPU. Without one, these are skipped."

import time
import warnings

import pytest
import torch
from torch.testing import assert_close

from wvit.data.augment import RAND_AUGMENT_OPERATIONS, Augmentation, apply_operations
from wvit.data.sources import load_images
from wvit.nn import Architecture
from wvit.progress import DeadlineExceededError, enforce_deadline
from wvit.seeding import fork_seeded_rng
from wvit.train import loop
from wvit.train.data2vec import Data2Vec, PretrainingConfig
from wvit.train.finetune import Finetune, Finetuning

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")

CUDA = torch.device("cuda")
DIGITS = load_images("digits", "train")
ALL_AUGMENTATIONS = Augmentation(
    max_shift=1,
    flip=True,
    min_crop_scale=0.5,
    color_jitter=0.4,
    operation_count=2,
    magnitude=9,
    erase_probability=0.25,
)
RECIPE = {"epochs": 2, "batch_size": 64, "lr": 1e-3, "muon_lr": 0.01, "augment": ALL_AUGMENTATIONS}


def create_task(kind, **overrides):
    with fork_seeded_rng("test"):
        model = Architecture(8, 2, 32, 2, 2, tokenizer="conv", drop_path=0.1, relative_bias=True).build(10)
        if kind == "data2vec":
            return Data2Vec(model, PretrainingConfig(**RECIPE | overrides, lambda0=0.01))
    return Finetune(model, Finetuning(**RECIPE | overrides, mixup=0.8, cutmix=1, lambda1=0.1, lambda2=0.1))


def train_and_get_losses(task, **options):
    state = loop.train(task, DIGITS, task.recipe, device=CUDA, **options)
    return torch.tensor([sum(epoch[term] for term in state.terms) for epoch in state.epochs])


@pytest.fixture
def cuda_graphs(monkeypatch):
    "Enable CUDA graphs but not the compiler, which draws different random numbers from eager mode."
    monkeypatch.setenv("WVIT_COMPILE", "1")
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.mark.parametrize("kind", ["data2vec", "finetune"])
def test_cuda_graph_training_matches_eager(kind, cuda_graphs):
    graph_task, eager = create_task(kind, mixed_precision=False), create_task(kind, mixed_precision=False)
    assert_close(
        train_and_get_losses(graph_task),
        train_and_get_losses(eager, callbacks=[loop.Callback()]),
        rtol=2e-3,
        atol=0,
    )
    counts = [[t for t in task.buffers() if t.dtype == torch.long] for task in (graph_task, eager)]
    assert_close(*counts)  # the warm-up steps did not update the batch norms


@pytest.mark.parametrize("kind", ["data2vec", "finetune"])
def test_validation_does_not_disturb_cuda_graph(kind, cuda_graphs):
    def train_and_get_epochs(**options):
        task = create_task(kind, mixed_precision=False)
        return loop.train(task, DIGITS, task.recipe, device=CUDA, **options).epochs

    for actual, expected in zip(train_and_get_epochs(validation=DIGITS), train_and_get_epochs(), strict=True):
        assert {name: actual[name] for name in expected} == pytest.approx(expected, rel=2e-2, abs=1e-4)


def test_cuda_graph_training_resumes_from_checkpoint(cuda_graphs, tmp_path):
    with enforce_deadline(time.time()), pytest.raises(DeadlineExceededError):
        train_and_get_losses(create_task("finetune"), checkpoint=tmp_path / "checkpoint")
    resumed = train_and_get_losses(create_task("finetune"), checkpoint=tmp_path / "checkpoint")
    assert_close(resumed, train_and_get_losses(create_task("finetune")), rtol=5e-3, atol=0)


def test_compiled_training_matches_eager(monkeypatch):
    eager = train_and_get_losses(create_task("finetune", epochs=4))
    monkeypatch.setenv("WVIT_COMPILE", "1")
    assert_close(train_and_get_losses(create_task("finetune", epochs=4)), eager, rtol=0.05, atol=0)


@pytest.mark.parametrize("kind", ["data2vec", "finetune"])
def test_host_synchronizes_twice_per_epoch(kind, cuda_graphs):
    def count_synchronizations(epochs):
        with warnings.catch_warnings(record=True) as recorded_warnings:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                train_and_get_losses(create_task(kind, epochs=epochs))
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(warning.message) for warning in recorded_warnings)

    count_synchronizations(1)  # warm up
    # Each epoch uploads its indices and reads its losses.
    assert count_synchronizations(3) - count_synchronizations(1) == 2 * 2


def test_rand_augment_matches_on_cpu_and_gpu():
    operation_indices = torch.arange(len(RAND_AUGMENT_OPERATIONS)).view(-1, 1, 1, 1)
    inputs = (
        DIGITS.images(slice(len(operation_indices))),
        operation_indices,
        torch.ones(operation_indices.shape),
    )
    gpu_output = apply_operations(*(t.to(CUDA) for t in inputs), 9)
    assert_close(gpu_output.cpu(), apply_operations(*inputs, 9), atol=1e-4, rtol=0)
