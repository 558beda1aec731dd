"Data-parallel training on two processes, under torchrun. Each process runs this file as a script."

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch.testing import assert_close

from wvit.cli import main
from wvit.data.augment import Augmentation
from wvit.data.sources import load_images
from wvit.methods.sngp import GaussianProcess, GaussianProcessHead
from wvit.nn import Architecture
from wvit.seeding import fork_seeded_rng
from wvit.study.store import RunStore, read_manifest
from wvit.train.data2vec import Data2Vec, PretrainingConfig
from wvit.train.finetune import Finetune, Finetuning, Head
from wvit.train.loop import Callback, DivergenceError, train
from wvit.train.ranks import get_rank_and_world_size, joined

pytestmark = pytest.mark.slow

DIGITS = load_images("digits", "train").select(slice(101))
# The odd batch size gives the ranks shards of different sizes, each with two micro-batches.
BASE_RECIPE = {"epochs": 2, "batch_size": 33, "micro_batch": 10, "lr": 1e-3, "mixed_precision": False}
DETERMINISTIC_CASES = ("data2vec", "wasserstein", "recompute", "sngp", "muon")


class FixedMaskData2Vec(Data2Vec):
    def prepare_batch(self, images, labels):
        return images, torch.arange(4) == (labels % 4)[:, None]


def create_deterministic_task(case):
    "Return a task whose loss for each image depends on neither random numbers nor the rest of the batch."
    with fork_seeded_rng("test"):
        network = Architecture(8, 4, 16, 2, 2, attention="dot" if case == "sngp" else "wasserstein").build(0)
        if case == "data2vec":
            return FixedMaskData2Vec(network, PretrainingConfig(**BASE_RECIPE, lambda0=0.01))
        head = GaussianProcessHead(feature_count=32) if case == "sngp" else Head()
        head.attach(network, 10)
    recipe = Finetuning(**BASE_RECIPE, recompute=case == "recompute", muon_lr=0.002 if case == "muon" else 0)
    return Finetune(network, recipe, head)


def create_stochastic_task():
    augment = Augmentation(max_shift=1)
    recipe = Finetuning(**BASE_RECIPE, augment=augment, mixup=0.8, lambda1=0.1, lambda2=0.1, muon_lr=0.02)
    with fork_seeded_rng("test"):
        return Finetune(Architecture(8, 4, 16, 2, 2, tokenizer="conv", dropout=0.1).build(10), recipe)


def train_deterministic_task(case):
    "Return the trained tensors and the loss history."
    task = create_deterministic_task(case)
    state = train(task, DIGITS, task.recipe)
    if case == "sngp":
        task.head.on_train_end(task.network, DIGITS)
    # The key bias cannot affect dot-product attention. Its gradient is rounding error, which Adam amplifies.
    tensors = {name: tensor for name, tensor in task.state_dict().items() if not name.endswith("qkv.bias")}
    return tensors | {"losses": torch.tensor([epoch[term] for epoch in state.epochs for term in state.terms])}


class FaultInjector(Callback):
    "Records the RNG state of each micro-batch, and optionally injects an interrupt or NaN inputs."

    def __init__(self, interrupt_index=None, inject_nan=False):
        self.interrupt_index, self.inject_nan, self.rng_states = interrupt_index, inject_nan, []

    def before_batch(self):
        self.rng_states.append(torch.get_rng_state()[:8].tolist())
        if self.inject_nan:
            self.xb[0].fill_(torch.nan)

    def after_batch(self):
        if self.train_iter - 1 == self.interrupt_index:  # it already counts this micro-batch
            raise KeyboardInterrupt


def run_worker():
    rank = get_rank_and_world_size()[0]
    results = {case: train_deterministic_task(case) for case in DETERMINISTIC_CASES}

    uninterrupted, resumed, recorder = create_stochastic_task(), create_stochastic_task(), FaultInjector()
    recipe, options = resumed.recipe, {"checkpoint": Path("checkpoint"), "checkpoint_seconds": 0}
    train(uninterrupted, DIGITS, recipe, callbacks=[recorder])
    results |= {"uninterrupted": uninterrupted.state_dict(), "rng_states": recorder.rng_states}

    with pytest.raises(KeyboardInterrupt):
        train(
            create_stochastic_task(), DIGITS, recipe, callbacks=[FaultInjector(interrupt_index=7)], **options
        )
    train(resumed, DIGITS, recipe, callbacks=[recorder := FaultInjector()], **options)
    assert len(recorder.rng_states) == 4
    results["resumed"] = resumed.state_dict()

    with pytest.raises(DivergenceError):  # on both ranks, although only rank 1 has NaN inputs
        train(create_stochastic_task(), DIGITS, recipe, callbacks=[FaultInjector(inject_nan=rank == 1)])

    process = GaussianProcess(1, 2, 1, 1.0)
    process.phases.fill_(math.pi / 4)
    process.fit_precision([torch.zeros(3, 1)[rank::2]])
    results["gp_variance"] = process.compute_variance(torch.zeros(1, 1)).item()
    torch.save(results, f"{rank}.pt")


def run_torchrun(*arguments, cwd="."):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", *arguments]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    subprocess.run(command, cwd=cwd, env=os.environ | loopback, check=True, timeout=600)


@pytest.fixture(scope="module")
def rank_results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    run_torchrun(__file__, cwd=directory)
    return [torch.load(directory / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("case", DETERMINISTIC_CASES)
def test_distributed_training_matches_single_process(rank_results, case):
    assert_close(rank_results[0][case], train_deterministic_task(case), atol=2e-5, rtol=0)
    assert_close(rank_results[1][case], rank_results[0][case], atol=0, rtol=0)


def test_ranks_have_different_rng_states(rank_results):
    pairs = zip(rank_results[0]["rng_states"], rank_results[1]["rng_states"], strict=True)
    assert all(first != second for first, second in pairs)


def test_resumed_distributed_run_matches_uninterrupted_run(rank_results):
    for results in rank_results:
        assert_close(results["resumed"], rank_results[0]["uninterrupted"], atol=0, rtol=0)


def test_gp_precision_adds_ridge_once_across_ranks(rank_results):
    assert [results["gp_variance"] for results in rank_results] == pytest.approx([0.25, 0.25])


def test_reproduce_under_torchrun_counts_each_image_once():
    command = ["reproduce", "table1", "--set", "seeds=1", "methods=sngp,wasserstein", "images.test=5"]
    run_torchrun("-m", "wvit", *command, "--out", "distributed")
    assert [read_manifest(run)["training"]["processes"] for run in RunStore().root.glob("runs/*")] == [2] * 4

    for path in RunStore().root.glob("records/*"):
        path.unlink()
    assert main([*command, "--out", "single"]) == 0
    actual, expected = (
        pd.read_csv(*Path(name).glob("demo-*/table1.csv")) for name in ("distributed", "single")
    )
    assert set(actual["n"]) == {5}
    pd.testing.assert_frame_equal(actual, expected, atol=1e-4)


def test_train_command_under_torchrun_validates_each_image_once():
    settings = ["pretrain.epochs=1", "finetune.epochs=2", "finetune.micro_batch=40", "split=validation"]
    run_torchrun("-m", "wvit", "train", "digits", "--out", "model", "--preset", "demo", "--set", *settings)
    summary = json.loads(Path("model/training.json").read_text())
    assert summary["training"]["processes"] == 2 and not list(Path("model").glob(".*"))
    # The ranks have 60 and 40 of the 100 validation images. Rank 0 alone computes the final metrics.
    assert pd.read_csv("model/history.csv")["valid_loss"].iloc[-1] == pytest.approx(
        summary["evaluation"]["nll"]
    )


if __name__ == "__main__":
    with joined():
        run_worker()
