from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import wvit
from wvit.cli import main
from wvit.config import ConfigError
from wvit.data.sources import load_images
from wvit.eval.prediction import predict
from wvit.methods.distilled import (
    DistillationTask,
    GaussianHead,
    GaussianLogitPredictor,
    LogitGaussian,
    compute_whitened_variances,
    whiten_logits,
)
from wvit.methods.ensemble import PackedEnsemble
from wvit.nn import Architecture
from wvit.nn.cnn import CNNConfig
from wvit.nn.pretrained import TimmBackboneConfig
from wvit.study.evaluators.classification import ClassificationEvaluator
from wvit.study.planning import get_row_runs, plan_finetuning, plan_pretrained_finetuning
from wvit.study.presets import get_preset
from wvit.study.records import RecordStore
from wvit.study.run_config import DistillationRun
from wvit.study.scheduler import build_jobs
from wvit.study.store import RunStore
from wvit.train.finetune import Finetuning

SHORT_RUN_OVERRIDES = {
    "seeds": 1,
    "pretrain.epochs": 0,
    "finetune.epochs": 1,
    "method.distilled.distillation.teacher_count": 2,
}
BACKBONES = {
    "dot_vit": Architecture(8, 4, 16, 1, 2, attention="dot"),
    "wasserstein_vit": Architecture(8, 4, 16, 1, 2),
    "cnn": CNNConfig(image_size=12, channels=4),
    "timm": TimmBackboneConfig("test_resnet.r160_in1k", 32),
}


def sample_student_and_teacher_logits(seed, rank, logit_std):
    torch.manual_seed(seed)
    scale = torch.randn(4, rank, 6) if rank else torch.rand(4, 6)
    return LogitGaussian(logit_std * torch.randn(4, 6), scale), logit_std * torch.randn(4, 3, 6)


@given(st.integers(0, 1000), st.integers(0, 4), st.floats(0.1, 3))
def test_covariance_loss_bounds_total_variance_error(seed, rank, logit_std):
    student, teacher_logits = sample_student_and_teacher_logits(seed, rank, logit_std)
    probs = teacher_logits.softmax(-1).mean(1)
    teacher_trace = whiten_logits(teacher_logits, probs).var(1, correction=0).sum(1)
    if rank:
        student_trace = whiten_logits(student.scale, probs).square().sum((1, 2))
    else:
        student_trace = compute_whitened_variances(student.scale, probs).sum(1)
    lower_bound = (student_trace.sqrt() - teacher_trace.sqrt()).square() / 2
    assert (student.compute_losses(teacher_logits)[1] >= lower_bound - 1e-5).all()


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("case", ["saturated", "identical"])
def test_gradient_is_finite_for_degenerate_teachers(rank, case):
    student, logits = sample_student_and_teacher_logits(0, rank, 1)
    teacher_logits = 500 * logits if case == "saturated" else logits[:, :1].expand_as(logits)
    student = LogitGaussian(*(tensor.requires_grad_() for tensor in student))
    sum(student.compute_losses(teacher_logits)).sum().backward()
    assert all(tensor.grad.isfinite().all() for tensor in student)


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("backbone", BACKBONES)
def test_mixed_precision_step_trains_student_and_freezes_teachers(backbone, rank):
    torch.manual_seed(0)
    student, *teachers = (BACKBONES[backbone].build(5) for _ in range(3))
    head, images = GaussianHead(rank=rank, label_weight=1), torch.rand(6, 3, 12, 12)
    head.attach(student, 5)
    task = DistillationTask(student, teachers, Finetuning(epochs=1, batch_size=6, lr=1), head).train()
    with torch.autocast("cpu", torch.bfloat16):
        loss_terms = task(*task.prepare_batch(images, torch.arange(6) % 5))
    sum(loss_terms.values()).backward()

    assert list(loss_terms) == ["mean", "spread", "labels"]
    assert all(term.dtype == torch.float32 for term in loss_terms.values())
    assert student.head.spread.weight.grad.any()
    assert not any(teacher.training for teacher in teachers)
    assert all(parameter.grad is None for parameter in task.teachers.parameters())


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("backbone", BACKBONES)
def test_student_prediction_is_independent_of_batching_and_seed(backbone, rank):
    torch.manual_seed(0)
    student, images = BACKBONES[backbone].build(5), torch.rand(6, 3, 12, 12)
    GaussianHead(rank=rank).attach(student, 5)
    predictor = GaussianLogitPredictor(student)
    assert_close(predict(predictor, images.split(2), 2).members, predict(predictor, [images], 1).members)


def test_student_runs_depend_on_ensemble_runs():
    preset = get_preset("workstation")
    ensemble_row, student_row = (
        plan_finetuning(preset, method, "cifar100", ClassificationEvaluator())
        for method in ("ensemble", "distilled")
    )
    ensemble_runs = get_row_runs(ensemble_row)
    new_runs = [run for digest, run in get_row_runs(student_row).items() if digest not in ensemble_runs]
    assert [(type(run), run.seed) for run in new_runs] == [(DistillationRun, seed) for seed in range(3)]

    jobs = build_jobs(student_row.evaluations, RecordStore(RunStore().root, RunStore()))
    expected_dependencies = {run.digest for run in ensemble_row.evaluations[0].target.runs}
    assert set(jobs[new_runs[0].digest].dependencies) == expected_dependencies


def test_pretrained_student_has_timm_backbone_and_five_teachers():
    preset = get_preset("workstation")
    row = plan_pretrained_finetuning(preset, "distilled", "cifar100", ClassificationEvaluator())
    (run,) = row.evaluations[0].target.runs
    assert len(run.teachers) == 5
    assert isinstance(run.architecture, TimmBackboneConfig)


def test_stored_student_reloads_and_teachers_are_unchanged():
    preset = get_preset("demo", SHORT_RUN_OVERRIDES)
    row = plan_finetuning(preset, "distilled", "digits_0to6", ClassificationEvaluator())
    (run,), store, images = row.evaluations[0].target.runs, RunStore(), torch.rand(3, 3, 8, 8)
    teacher_logits = store.load(run.parent)(images)
    student = wvit.open_run(store.ensure_trained(run))
    assert_close(student(images), store.load(run)(images))
    assert_close(store.load(run.teachers[0])(images), teacher_logits)
    assert not torch.allclose(student(images), teacher_logits)


@pytest.mark.slow
def test_distillation_experiment_runs_on_imported_dataset(tmp_path):
    load_images("digits_7to9", "train").write_folder(tmp_path / "photos")
    settings = ["datasets=photos", "one_pass=distilled", "method.ensemble.size=2"]
    settings += [f"{name}={value}" for name, value in SHORT_RUN_OVERRIDES.items()]
    assert main(["reproduce", "distillation", "--out=output", "--set", *settings]) == 0
    (table_path,) = Path("output").glob("demo-*/distillation.csv")
    table = pd.read_csv(table_path).query("metric == 'epistemic_correlation'")
    assert table["method"].tolist() == ["distilled", "distilled_two_streams"]
    assert np.isfinite(table["value"]).all()


def test_packed_ensemble_narrows_vit_and_rejects_timm_backbone():
    assert PackedEnsemble().adapt_architecture(Architecture(32, 4, 192, 1, 6)).width == 96
    with pytest.raises(ConfigError, match="from scratch"):
        PackedEnsemble().adapt_architecture(BACKBONES["timm"])
