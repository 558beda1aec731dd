"The study's evaluators."

import pytest
import torch

import wvit
from wvit.study.evaluation import EvaluationContext
from wvit.study.evaluators import variance
from wvit.study.evaluators.adversarial import ErrorDetectionEvaluator, OneVsRestCostEvaluator, PGDEvaluator
from wvit.study.evaluators.classification import ClassificationEvaluator, OODEvaluator
from wvit.study.evaluators.scaling import ScalingEvaluator, select_device_and_backend
from wvit.study.evaluators.variance import StreamProbeEvaluator
from wvit.study.planning import plan_finetuning
from wvit.study.presets import get_preset
from wvit.study.store import RunStore, read_manifest
from wvit.train.probe import fit_logistic_regression


@pytest.fixture(scope="module")
def shared_store(tmp_path_factory):
    return RunStore(tmp_path_factory.mktemp("store"))


def create_context(preset, method, evaluator, store):
    row = plan_finetuning(preset, method, "digits_0to6", evaluator)
    return EvaluationContext(row.evaluations[0].target, store)


@pytest.fixture
def context(shared_store):
    preset = get_preset("demo", {"pretrain.epochs": 0, "finetune.epochs": 0.5})
    return create_context(preset, "wasserstein", ClassificationEvaluator(), shared_store)


def test_evaluators_match_wvit_evaluate(context):
    options = {"epsilon": 8 / 255, "steps": 1, "shifted_images": None, "progress": False}
    reference = context.target.data.load("train")
    table = wvit.evaluate(context.predictor, context.images, "digits_7to9", reference=reference, **options)
    values = table.set_index(["condition", "metric", "score"])["value"].to_dict()
    expected = {
        ClassificationEvaluator(): {name: values["clean", name, ""] for name in ("nll", "brier", "ece")},
        ErrorDetectionEvaluator(): {"error_auroc": values["clean", "error_auroc", "entropy"]},
        OODEvaluator(ood_dataset="digits_7to9"): {
            "fpr95": values["ood", "fpr95", "max_probability"],
            "auroc_combined": values["ood", "auroc", "combined"],
        },
        PGDEvaluator(step_count=1): {"accuracy": 100 * values["pgd", "accuracy", ""]},
    }
    for evaluator, expected_metrics in expected.items():
        metrics = evaluator(context).metrics
        assert {name: metrics[name] for name in expected_metrics} == pytest.approx(expected_metrics, abs=1e-4)


def test_one_vs_rest_cost_scales_with_class_count(context):
    (run,) = context.target.runs
    seconds = read_manifest(context.store.ensure_trained(run))["training"]["seconds"]
    parameter_count = sum(parameter.numel() for parameter in context.modules[0].parameters())
    expected = {"parameters": 7 * parameter_count, "training_minutes": 7 * seconds / 60}
    assert OneVsRestCostEvaluator()(context).metrics == pytest.approx(expected)


@pytest.mark.filterwarnings("error")
def test_logistic_regression_is_stationary_for_reported_penalty():
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(400, 20, generator=generator)
    labels = (features[:, 0] + 2 * torch.randn(400, generator=generator) > 0).long()
    train_features, train_labels = features[:100], labels[:100]
    layer, inverse_penalty = fit_logistic_regression(
        train_features, train_labels, features[100:], labels[100:]
    )
    feature_std = train_features.std(0, correction=0)
    residuals = train_labels - (train_features @ layer["weight"][1] + layer["bias"][1]).sigmoid()
    assert inverse_penalty < 1  # so that C and 1 / C differ
    expected = inverse_penalty * residuals @ ((train_features - train_features.mean(0)) / feature_std)
    torch.testing.assert_close(layer["weight"][1] * feature_std, expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize(("split", "fit_count", "test_count"), [("test", 100, 420), ("validation", 50, 50)])
@pytest.mark.parametrize(("stream", "stream_index"), [("mean", 0), ("variance", 1)])
def test_probe_is_fitted_on_its_stream_and_tested_on_disjoint_images(
    monkeypatch, shared_store, split, fit_count, test_count, stream, stream_index
):
    preset = get_preset("demo", {"pretrain.epochs": 0, "finetune.epochs": 0.5, "split": split})
    evaluator = StreamProbeEvaluator.from_preset(preset, "digits_0to6", stream=stream)
    evaluator = evaluator.with_overrides({"max_images": 1})
    context = create_context(preset, "wasserstein", evaluator, shared_store)
    fit_inputs, fit_error_probe = [], variance.fit_error_probe
    monkeypatch.setattr(
        variance, "fit_error_probe", lambda x, y: fit_inputs.append(x) or fit_error_probe(x, y)
    )
    result = evaluator(context)

    def count_fitted_images(images):
        features = variance.extract_image_streams(context.modules[0], images.images())[:, stream_index]
        return int(((features[:, None] - fit_inputs[0]).abs().amax(2).amin(1) < 1e-4).sum())

    assert count_fitted_images(context.validation) == len(fit_inputs[0]) == fit_count
    assert result.n == len(context.images) - count_fitted_images(context.images) == test_count
    assert {"errors_by_probe", "errors_by_probability"} <= set(result.metrics)


@pytest.mark.parametrize(
    ("device", "gpu_count", "worker_count", "expected"),
    [
        ("cuda", 1, 2, ("cuda", "gloo")),
        ("cuda", 4, 4, ("cuda", "cpu:gloo,cuda:nccl")),
        ("cuda:1", 4, 2, ("cuda:1", "gloo")),
        ("mps", 0, 1, ("cpu", "gloo")),
        ("mps", 0, 2, ("cpu", "gloo")),
        ("cpu", 4, 2, ("cpu", "gloo")),
    ],
)
def test_backend_is_nccl_only_with_one_gpu_per_worker(device, gpu_count, worker_count, expected):
    assert select_device_and_backend(worker_count, torch.device(device), gpu_count) == expected


@pytest.mark.slow
def test_ddp_timing_accepts_store_path_with_url_special_characters(tmp_path):
    preset = get_preset("demo", {"pretrain.epochs": 0, "finetune.epochs": 0.2, "method.ensemble.size": 2})
    evaluator, store = ScalingEvaluator(engine="ddp", worker_count=2), RunStore(tmp_path / "my runs #1 é?")
    store.root.mkdir()
    context = create_context(preset, "ensemble", evaluator, store)
    context.cache["scaling", 1] = {"ddp": 1.0}  # skips the one-worker timing
    assert evaluator(context).metrics["seconds"] > 0
    assert not any(store.root.iterdir())
