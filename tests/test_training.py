import math
import os
import random
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.callback.progress import CSVLogger, ShowGraphCallback
from fastai.callback.tracker import EarlyStoppingCallback, SaveModelCallback
from safetensors.torch import load_file
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, Dataset, TensorDataset

from wvit.data.augment import Augmentation
from wvit.data.sources import load_images
from wvit.errors import WvitError
from wvit.eval.metrics import accuracy, ece, nll
from wvit.eval.prediction import predict
from wvit.methods.registry import METHODS
from wvit.methods.sngp import GaussianProcessHead
from wvit.nn import Architecture, ViT
from wvit.progress import DeadlineExceededError, enforce_deadline
from wvit.seeding import fork_seeded_rng
from wvit.train.batches import BatchIterator
from wvit.train.data2vec import Data2Vec, PretrainingConfig, generate_block_masks
from wvit.train.finetune import Finetune, Finetuning, Head
from wvit.train.loop import Callback, DivergenceError, train
from wvit.train.validation import Validator

ARCHITECTURE = Architecture(8, 2, 16, 2, 2, tokenizer="conv", dropout=0.1, drop_path=0.1)
FULL_AUGMENTATION = Augmentation(
    max_shift=1,
    flip=True,
    min_crop_scale=0.5,
    color_jitter=0.4,
    operation_count=2,
    magnitude=9,
    erase_probability=0.25,
)
# On DIGITS: 3 steps per epoch, 6 steps in total, and 2 micro-batches per step.
BASE_RECIPE = {"epochs": 2, "batch_size": 32, "micro_batch": 20, "lr": 1e-3, "augment": FULL_AUGMENTATION}
DIGITS = load_images("digits", "train").select(slice(100))


def create_pretraining_task():
    with fork_seeded_rng("test"):
        return Data2Vec(ViT(ARCHITECTURE, 0), PretrainingConfig(**BASE_RECIPE, lambda0=0.01))


def create_finetuning_task(head=None, architecture=ARCHITECTURE, seed="test", **overrides):
    recipe = Finetuning(**BASE_RECIPE, mixup=0.8, cutmix=1, layer_decay=0.5, lambda1=0.1, lambda2=0.1)
    head = head or Head()
    with fork_seeded_rng(seed):
        network = ViT(architecture, 0)
        head.attach(network, 10)
    return Finetune(network, recipe.with_overrides(overrides), head)


def create_muon_task():
    architecture = replace(ARCHITECTURE, relative_bias=True)
    return create_finetuning_task(architecture=architecture, muon_lr=0.02, cooldown_fraction=0.75)


def create_sngp_task():
    return create_finetuning_task(GaussianProcessHead(feature_count=32, spectral_bound=0.1))


def assert_same_weights(actual, expected):
    assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


class InterruptCallback(Callback):
    def __init__(self, micro_batch_index):
        self.micro_batch_index = micro_batch_index

    def after_backward(self):
        if self.train_iter == self.micro_batch_index:
            raise KeyboardInterrupt


class LearningRateRecorder(Callback):
    def __init__(self):
        self.learning_rates = []

    def after_step(self):
        self.learning_rates.append([group["lr"] for group in self.opt.param_groups])


class NaNInjector(Callback):
    "Fills the first micro-batch of step 5 with NaN."

    def before_batch(self):
        if self.train_iter == 8:
            self.xb[0].fill_(torch.nan)


@pytest.fixture
def checkpoint_path(tmp_path):
    return tmp_path / "checkpoint"


@pytest.fixture
def trained_task(checkpoint_path):
    "A task that has completed its run and saved it to `checkpoint_path`."
    task = create_finetuning_task(epochs=0.5)
    train(task, DIGITS, task.recipe, checkpoint=checkpoint_path)
    return task


@pytest.mark.parametrize(
    "create_task", [create_pretraining_task, create_finetuning_task, create_sngp_task, create_muon_task]
)
@pytest.mark.parametrize("micro_batch_index", [4, 9], ids=["between_steps", "between_micro_batches"])
def test_resumed_run_matches_uninterrupted_run(create_task, micro_batch_index, checkpoint_path):
    uninterrupted, resumed = create_task(), create_task()
    recipe, expected_recorder, recorder = resumed.recipe, LearningRateRecorder(), LearningRateRecorder()
    expected_state = train(uninterrupted, DIGITS, recipe, callbacks=[expected_recorder])

    options = {"checkpoint": checkpoint_path, "checkpoint_seconds": 0}
    with pytest.raises(KeyboardInterrupt):
        train(create_task(), DIGITS, recipe, callbacks=[InterruptCallback(micro_batch_index)], **options)
    state = train(resumed, DIGITS, recipe, callbacks=[recorder], **options)

    assert_same_weights(resumed, uninterrupted)
    assert recorder.learning_rates == expected_recorder.learning_rates[micro_batch_index // 2 :]
    assert state.epochs == expected_state.epochs


def test_layer_decay_scales_optimizer_learning_rates():
    task, recorder = create_finetuning_task(), LearningRateRecorder()
    train(task, DIGITS, task.recipe, callbacks=[recorder])
    learning_rates = recorder.learning_rates[2]
    assert {lr / max(learning_rates) for lr in learning_rates} == {1, 0.5, 0.25, 0.125}


@pytest.mark.parametrize("check_every", [1, 2, 50])
def test_divergence_raises_and_keeps_last_finite_checkpoint(checkpoint_path, check_every):
    task, resumed, uninterrupted = (create_finetuning_task() for _ in range(3))
    options = {"checkpoint": checkpoint_path, "checkpoint_seconds": 0, "check_every": check_every}
    with pytest.raises(DivergenceError, match=f"step 5 of 6.*{checkpoint_path}"):
        train(task, DIGITS, task.recipe, callbacks=[NaNInjector()], **options)
    assert all(tensor.isfinite().all() for tensor in load_file(checkpoint_path).values())
    assert not torch.is_autocast_enabled("cpu")

    train(resumed, DIGITS, task.recipe, checkpoint=checkpoint_path)
    train(uninterrupted, DIGITS, task.recipe)
    assert_same_weights(resumed, uninterrupted)


def test_pretraining_updates_all_parameters_and_teacher_lags_student():
    initial, task = create_pretraining_task(), create_pretraining_task()
    train(task, DIGITS, task.recipe.with_overrides({"weight_decay": 0}))
    assert [name for name, p in task.named_parameters() if torch.equal(p, initial.get_parameter(name))] == []
    assert not torch.equal(task.teacher.pos_embed.positions, task.encoder.pos_embed.positions)


def test_student_prediction_ignores_masked_pixels():
    task, images = create_pretraining_task().eval(), DIGITS.images(slice(4))
    mask = generate_block_masks(4, ARCHITECTURE.grid_rows, 0.5)
    pixel_mask = mask.view(4, 1, 4, 4).repeat_interleave(2, 2).repeat_interleave(2, 3)
    modified_images = images.masked_fill(pixel_mask, 0.77)
    assert torch.equal(task.predict_targets(images, mask), task.predict_targets(modified_images, mask))


@pytest.mark.parametrize("create_task", [create_pretraining_task, create_finetuning_task])
def test_single_image_gives_finite_loss(create_task):
    task = create_task()
    state = train(task, DIGITS.select(slice(1)), task.recipe)
    assert state.step == 2
    assert sum(state.get_loss_fractions().values()) == pytest.approx(1)


def test_train_preserves_global_rng_state():
    task, expected = create_finetuning_task(), torch.get_rng_state()
    train(task, DIGITS, task.recipe)
    assert torch.equal(torch.get_rng_state(), expected)


def test_checkpoint_of_different_data_is_rejected(trained_task, checkpoint_path):
    with pytest.raises(WvitError, match="other settings or data"):
        train(trained_task, DIGITS.select(slice(99)), trained_task.recipe, checkpoint=checkpoint_path)


def test_truncated_checkpoint_is_rejected(trained_task, checkpoint_path):
    checkpoint_path.write_bytes(checkpoint_path.read_bytes()[:-10])
    with pytest.raises(WvitError, match="damaged"):
        train(trained_task, DIGITS, trained_task.recipe, checkpoint=checkpoint_path)


def test_checkpoint_with_zeroed_bytes_fails_checksum(trained_task, checkpoint_path):
    content = checkpoint_path.read_bytes()
    checkpoint_path.write_bytes(content[:-5_000] + bytes(4_000) + content[-1_000:])
    with pytest.raises(WvitError, match="checksum"):
        train(trained_task, DIGITS, trained_task.recipe, checkpoint=checkpoint_path)


@pytest.mark.parametrize(
    "options",
    [
        {"seed": "other"},
        {"architecture": replace(ARCHITECTURE, heads=4)},
        {"architecture": replace(ARCHITECTURE, depth=1)},
    ],
    ids=["initial_weights", "head_count", "depth"],
)
def test_checkpoint_of_different_model_is_rejected(trained_task, checkpoint_path, options):
    task, expected = (create_finetuning_task(epochs=0.5, **options) for _ in range(2))
    with pytest.raises(WvitError, match="another model"):
        train(task, DIGITS, trained_task.recipe, checkpoint=checkpoint_path)
    assert_same_weights(task, expected)


def test_version_1_checkpoint_resumes(checkpoint_path):
    recipe = Finetuning(epochs=4, batch_size=32, lr=1e-3, mixed_precision=False)

    def create_task():
        with fork_seeded_rng("test"):
            return Finetune(Architecture(8, 4, 8, 1, 1).build(10), recipe)

    checkpoint_path.write_bytes((Path(__file__).parent / "formats/checkpoint-1.safetensors").read_bytes())
    resumed, uninterrupted, recorder = create_task(), create_task(), LearningRateRecorder()
    train(resumed, DIGITS, recipe, checkpoint=checkpoint_path, callbacks=[recorder])
    train(uninterrupted, DIGITS, recipe)
    assert len(recorder.learning_rates) == 7
    assert_close(resumed.network(DIGITS.images()), uninterrupted.network(DIGITS.images()), rtol=0, atol=1e-3)


def test_checkpoint_mode_follows_umask(checkpoint_path):
    task, original_umask = create_finetuning_task(epochs=0.5), os.umask(0o022)
    try:
        train(task, DIGITS, task.recipe, checkpoint=checkpoint_path)
    finally:
        os.umask(original_umask)
    assert checkpoint_path.stat().st_mode & 0o777 == 0o644


def test_failed_write_names_path_and_keeps_previous_checkpoint(checkpoint_path, monkeypatch):
    task, options = create_finetuning_task(), {"checkpoint": checkpoint_path, "checkpoint_seconds": 0}
    with pytest.raises(KeyboardInterrupt):
        train(task, DIGITS, task.recipe, callbacks=[InterruptCallback(4)], **options)
    expected = checkpoint_path.read_bytes()

    def raise_disk_full(file_descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(WvitError, match=f"{checkpoint_path}.*No space left"):
        train(task, DIGITS, task.recipe, **options)
    assert checkpoint_path.read_bytes() == expected


def test_deadline_saves_completed_steps(checkpoint_path):
    task, resumed, uninterrupted = (create_muon_task() for _ in range(3))
    with enforce_deadline(time.time()), pytest.raises(DeadlineExceededError, match="step 1 of 6"):
        train(task, DIGITS, task.recipe, checkpoint=checkpoint_path)
    recorder = LearningRateRecorder()
    train(resumed, DIGITS, task.recipe, checkpoint=checkpoint_path, callbacks=[recorder])
    train(uninterrupted, DIGITS, task.recipe)
    assert len(recorder.learning_rates) == 5
    assert_same_weights(resumed, uninterrupted)


def test_batch_iterator_moves_small_dataset_to_device():
    batches = list(BatchIterator(DIGITS, Finetuning(**BASE_RECIPE), 0, 0, torch.device("meta")))
    assert len(batches) == 12
    for pixels, labels, weight in batches:
        assert (pixels.device.type, labels.device.type) == ("meta", "meta")
        assert (pixels.dtype, len(pixels), len(labels), weight) == (torch.uint8, 16, 16, 0.5)


class HostOperationRecorder(TorchDispatchMode):
    "Records the operations on non-scalar CPU tensors, which would synchronise a GPU with the host."

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if any(torch.is_tensor(t) and t.is_cpu and t.ndim for t in tree_leaves((args, kwargs, result))):
            self.operations.append(func)
        return result


@pytest.mark.parametrize("create_task", [create_pretraining_task, create_finetuning_task, create_muon_task])
def test_static_step_uses_no_host_tensors(create_task):
    task = create_task().to("meta")  # meta tensors have no data, so reading one on the host raises
    images, labels = DIGITS.images().to("meta"), DIGITS.labels.to("meta")
    task.prepare_batch(images, labels)  # the first call copies constants to the device
    with HostOperationRecorder() as recorder:
        sum(task(*task.prepare_batch(images, labels)).values()).backward()
    assert task.is_static
    assert recorder.operations == []


class DeviceReadCounter(TorchFunctionMode):
    read_count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        self.read_count += name in ("tolist", "item", "__bool__", "__float__", "numpy")
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(("check_every", "expected_reads"), [(1, 5), (50, 1)])
def test_check_every_limits_device_reads_per_epoch(check_every, expected_reads):
    def count_reads(epochs):
        overrides = {"epochs": epochs, "batch_size": 20, "muon_lr": 0.02, "augment.operation_count": 0}
        task = create_finetuning_task(**overrides)
        with DeviceReadCounter() as counter:
            state = train(task, DIGITS, task.recipe, check_every=check_every)
        assert len(state.epochs) == epochs
        return counter.read_count

    assert count_reads(2) - count_reads(1) == expected_reads  # an epoch has 5 steps


VALIDATION = load_images("digits", "test").select(slice(50))  # 3 batches of at most `micro_batch` images


@pytest.mark.parametrize("create_task", [create_pretraining_task, create_finetuning_task, create_sngp_task])
def test_validation_does_not_change_weights(create_task):
    validated, expected = create_task(), create_task()
    state = train(validated, DIGITS, validated.recipe, validation=VALIDATION)
    train(expected, DIGITS, expected.recipe)
    assert_same_weights(validated, expected)
    assert [math.isfinite(epoch["valid_loss"]) for epoch in state.epochs] == [True, True]


@pytest.mark.parametrize("name", ["baseline", "evidential", "binary_evidential"])
def test_validation_metrics_match_method_predictor(name):
    task = create_finetuning_task(METHODS[name].head(), epochs=0.5)
    metrics = train(task, DIGITS, task.recipe, validation=VALIDATION).epochs[-1]
    probs = predict(METHODS[name].create_predictor([task.network]), VALIDATION.batches()).probs
    expected = [metric(probs, VALIDATION.labels) for metric in (nll, accuracy, ece)]
    assert [metrics["valid_loss"], metrics["accuracy"], metrics["ece"]] == pytest.approx(expected, abs=1e-5)


def test_validation_keeps_tensors_that_cuda_graph_logs():
    task = create_pretraining_task()
    task(*task.prepare_batch(DIGITS.images(slice(4)), DIGITS.labels[:4]))
    expected = task.get_logged_metrics()["target_spread"]
    Validator(task).eval()(DIGITS.get_raw_pixels(slice(4)), DIGITS.labels[:4])
    assert task.get_logged_metrics()["target_spread"] is expected


@pytest.mark.parametrize("micro_batch_index", [6, 9], ids=["between_epochs", "mid_epoch"])
def test_resumed_run_logs_and_stops_like_uninterrupted_run(micro_batch_index, checkpoint_path):
    def train_with_callbacks(name, *callbacks, **options):
        task = create_finetuning_task(epochs=5)
        # Only the first epoch is an improvement.
        early_stopping = EarlyStoppingCallback(min_delta=100, patience=2)
        callbacks = [
            CSVLogger(f"{name}.csv"),
            early_stopping,
            SaveModelCallback(min_delta=100, fname=name),
            *callbacks,
        ]
        state = train(task, DIGITS, task.recipe, validation=VALIDATION, callbacks=callbacks, **options)
        assert state.step == 9
        return task, pd.read_csv(f"{name}.csv").drop(columns="time")

    expected_task, expected_log = train_with_callbacks("uninterrupted")
    options = {"checkpoint": checkpoint_path, "checkpoint_seconds": 0}
    with pytest.raises(KeyboardInterrupt):
        train_with_callbacks("resumed", InterruptCallback(micro_batch_index), **options)
    task, log = train_with_callbacks("resumed", **options)

    assert list(log.columns) == ["epoch", "train_loss", "valid_loss", "accuracy", "ece"]
    assert list(log["epoch"]) == [0, 1, 2]
    pd.testing.assert_frame_equal(log, expected_log)
    assert_same_weights(task, expected_task)  # `SaveModelCallback` has loaded those of the first epoch


def test_show_graph_callback_receives_both_curves_after_resume(checkpoint_path, monkeypatch):
    graphs = []
    monkeypatch.setattr(
        "fastprogress.fastprogress.ConsoleMasterBar.update_graph",
        lambda _, curves, *bounds: graphs.append(curves),
    )
    task = create_finetuning_task()
    options = {"validation": VALIDATION, "checkpoint": checkpoint_path, "checkpoint_seconds": 0}
    with pytest.raises(KeyboardInterrupt):
        train(task, DIGITS, task.recipe, callbacks=[InterruptCallback(9)], **options)
    state = train(create_finetuning_task(), DIGITS, task.recipe, callbacks=[ShowGraphCallback()], **options)
    (_, train_losses), (validation_indices, validation_losses) = graphs[-1]
    assert (len(train_losses), validation_indices) == (12, [6, 12])
    assert sum(train_losses[6:]) / 6 == pytest.approx(state.get_history()[1]["train_loss"])
    assert validation_losses == [epoch["valid_loss"] for epoch in state.epochs]


def test_dataset_trains_like_image_set():
    task, expected = create_finetuning_task(), create_finetuning_task()
    dataset, validation = (
        TensorDataset(s.get_raw_pixels(slice(None)), s.labels) for s in (DIGITS, VALIDATION)
    )
    state = train(task, dataset, task.recipe, validation=validation)
    assert state.epochs == train(expected, DIGITS, task.recipe, validation=VALIDATION).epochs
    assert_same_weights(task, expected)


class NoisyDigits(Dataset):
    "Draws from the global generators of torch, NumPy and Python."

    def __len__(self):
        return len(DIGITS)

    def __getitem__(self, index):
        gain = (torch.rand(()) + np.random.rand() + random.random()) / 3
        return gain * DIGITS.images(slice(index, index + 1))[0], int(DIGITS.labels[index])


def test_dataset_with_random_transforms_resumes_exactly(checkpoint_path):
    task, resumed, uninterrupted = (create_finetuning_task() for _ in range(3))
    options = {"checkpoint": checkpoint_path, "checkpoint_seconds": 0}
    with pytest.raises(KeyboardInterrupt):
        train(task, NoisyDigits(), task.recipe, callbacks=[InterruptCallback(9)], **options)
    train(resumed, NoisyDigits(), task.recipe, **options)
    train(uninterrupted, NoisyDigits(), task.recipe)
    assert_same_weights(resumed, uninterrupted)


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (DataLoader(NoisyDigits()), "not a DataLoader"),
        (TensorDataset(DIGITS.images() - 0.5, DIGITS.labels), r"must lie in \[0, 1\]"),
        (TensorDataset(DIGITS.images()), "no labels"),
        ([(torch.zeros(3, 8, 8), 0), (torch.zeros(3, 9, 9), 1)], "of one size"),
        ([], "is empty"),
    ],
)
def test_invalid_dataset_is_rejected(dataset, message):
    task = create_finetuning_task()
    with pytest.raises((TypeError, ValueError), match=f"The training set.*{message}"):
        train(task, dataset, task.recipe)
