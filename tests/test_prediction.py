"Evaluation mode, `predict`, `pgd` and `grad_cams`."

import pytest
import torch
from torch import nn
from torch.backends import cuda, cudnn, mkldnn
from torch.testing import assert_close

from wvit.eval.attack import pgd
from wvit.eval.cam import grad_cams
from wvit.eval.prediction import Prediction, Softmax, predict
from wvit.nn.cnn import CNNConfig
from wvit.seeding import fork_seeded_rng

IMAGES, LABELS = torch.rand(4, 3, 8, 8, generator=torch.Generator().manual_seed(0)), torch.arange(4) % 3
parametrize_entry_points = pytest.mark.parametrize(
    "run_evaluation",
    [
        lambda predictor: predict(predictor, [IMAGES.clone()]).members,
        lambda predictor: pgd(predictor, IMAGES.clone(), LABELS.clone(), steps=1),
        lambda predictor: grad_cams(predictor, IMAGES.clone(), LABELS.clone()),
    ],
    ids=["predict", "pgd", "grad_cams"],
)


@pytest.fixture
def predictor():
    with fork_seeded_rng("test"):
        return Softmax(CNNConfig(8, 4).build(3))


@pytest.fixture
def restore_precision_flags():
    state = torch.backends._get_fp32_precision_state()
    yield
    torch.backends._set_fp32_precision_state(state)


def list_modes(model):
    return [module.training for module in model.modules()]


def list_operator_precisions():
    return [operator.fp32_precision for operator in (cudnn.conv, cuda.matmul, mkldnn.conv, mkldnn.matmul)]


def list_all_precision_flags():
    legacy_flags = [cudnn.allow_tf32, cuda.matmul.allow_tf32, torch.get_float32_matmul_precision()]
    return list_operator_precisions() + legacy_flags


@parametrize_entry_points
def test_submodule_modes_are_restored(predictor, run_evaluation):
    next(module for module in predictor.modules() if isinstance(module, nn.BatchNorm2d)).eval()
    modes_before, modes_during = list_modes(predictor), []
    predictor.register_forward_hook(lambda *_: modes_during.extend(list_modes(predictor)))
    run_evaluation(predictor)
    assert modes_during and not any(modes_during)
    assert list_modes(predictor) == modes_before


@parametrize_entry_points
def test_modes_and_tf32_are_restored_after_error(predictor, run_evaluation):
    predictor.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run_evaluation(predictor)
    assert all(list_modes(predictor)) and cudnn.allow_tf32


@parametrize_entry_points
@pytest.mark.parametrize(
    "enter_context",
    [lambda: torch.autocast("cpu", torch.bfloat16), torch.no_grad, torch.inference_mode],
    ids=["autocast", "no_grad", "inference_mode"],
)
def test_result_is_independent_of_caller_context(predictor, run_evaluation, enter_context):
    expected = run_evaluation(predictor)
    with enter_context():
        assert torch.equal(run_evaluation(predictor), expected)


@pytest.mark.usefixtures("restore_precision_flags")
@pytest.mark.parametrize(
    ("set_flag", "read_flags"),
    [
        (lambda: None, list_all_precision_flags),
        (lambda: setattr(cuda.matmul, "allow_tf32", True), list_all_precision_flags),
        (lambda: torch.set_float32_matmul_precision("medium"), list_all_precision_flags),
        (lambda: setattr(cuda.matmul, "fp32_precision", "tf32"), list_operator_precisions),
        (lambda: setattr(cudnn.conv, "fp32_precision", "ieee"), list_operator_precisions),
        (lambda: setattr(torch.backends, "fp32_precision", "tf32"), list_operator_precisions),
    ],
)
def test_tf32_is_disabled_during_evaluation_and_restored(predictor, set_flag, read_flags):
    flags_during = []
    predictor.register_forward_hook(lambda *_: flags_during.append(list_all_precision_flags()))
    set_flag()
    flags_before = read_flags()
    predict(predictor, [IMAGES])
    assert flags_during == [["ieee", "ieee", "ieee", "ieee", False, False, "highest"]]
    assert read_flags() == flags_before


@pytest.mark.usefixtures("restore_precision_flags")
@pytest.mark.parametrize("parent", [torch.backends, cudnn])
def test_inherited_precision_flags_stay_inherited(predictor, parent):
    def list_precisions_after(action):
        parent.fp32_precision = "tf32"
        action()
        parent.fp32_precision = "ieee"
        return list_operator_precisions()

    expected = list_precisions_after(lambda: None)
    assert list_precisions_after(lambda: predict(predictor, [IMAGES])) == expected
    assert cuda.matmul.fp32_precision == "ieee"


def test_from_logits_accepts_numpy_arrays():
    logits, features = IMAGES[:, 0, 0], IMAGES[:, 1, 0]
    actual = Prediction.from_logits(logits.numpy(), features.numpy())
    assert_close(vars(actual), vars(Prediction.from_logits(logits, features)))
    with pytest.raises(ValueError, match=r"shape \(n, classes\)"):
        Prediction.from_logits(logits[0].numpy())


def test_pgd_refuses_normalized_images(predictor):
    with pytest.raises(ValueError, match=r"\[0, 1\]"):
        pgd(predictor, 2 * IMAGES - 1, LABELS)


@pytest.mark.parametrize(
    "preprocess",
    [
        lambda x: (255 * x).round() / 255,
        lambda x: (255 * x).byte() / 255,
        lambda x: (x - 0.5).sign(),
        lambda x: x.detach(),
        lambda x: torch.where(x >= 0, x, (-x - 1).sqrt()),
    ],
    ids=["round", "uint8", "sign", "detach", "NaN gradient"],
)
def test_pgd_refuses_masked_gradients(predictor, preprocess):
    predictor.register_forward_pre_hook(lambda _, inputs: preprocess(*inputs))
    with pytest.raises(ValueError, match=r"needs gradients.* 4 of 4 images"):
        pgd(predictor, IMAGES, LABELS)


def test_pgd_accepts_one_image_with_zero_gradient(predictor):
    predictor.register_forward_pre_hook(lambda _, inputs: inputs[0] * (torch.arange(4) > 0).view(4, 1, 1, 1))
    is_perturbed = (pgd(predictor, IMAGES, LABELS, steps=2) != IMAGES).flatten(1).any(1)
    assert is_perturbed.tolist() == [False, True, True, True]


def test_pgd_is_unaffected_by_masked_classes(predictor):
    expected = pgd(predictor, IMAGES, LABELS, steps=2)
    pad_with_masked_class = nn.ConstantPad1d((0, 1), -torch.inf)
    masked_predictor = Softmax(nn.Sequential(predictor.network, pad_with_masked_class))
    assert_close(pgd(masked_predictor, IMAGES, LABELS, steps=2), expected)
    assert not torch.equal(expected, IMAGES)
