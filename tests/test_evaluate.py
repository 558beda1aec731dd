"`wvit.evaluate` and `Softmax`, with third-party modules and loaders."

import copy
import multiprocessing
import tracemalloc
import weakref
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from pandas.testing import assert_frame_equal
from sklearn import metrics as sklearn_metrics
from sklearn.neighbors import NearestNeighbors
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from torchmetrics.functional.classification import multiclass_calibration_error
from torchvision.transforms import Normalize

import wvit
from wvit.data import shift_cache
from wvit.data.images import ImageSet
from wvit.data.loaders import ValidatedLoader
from wvit.data.sources import load_images
from wvit.eval.attack import pgd
from wvit.eval.prediction import Softmax, predict
from wvit.eval.shift import compute_corruption_errors
from wvit.methods.calibration import Tempered
from wvit.methods.dropout import MCDropoutPredictor
from wvit.methods.ensemble import Pooled
from wvit.seeding import fork_seeded_rng

TRAIN_SET, TEST_SET = load_images("digits_0to6", "train"), load_images("digits_0to6", "test")
OOD_SET = load_images("digits_7to9", "test")
IMAGES, LABELS = TEST_SET.images(), TEST_SET.labels


def evaluate(*args, **options):
    return wvit.evaluate(*args, progress=False, **options)


def create_loader(images=IMAGES, labels=LABELS, batch_size=100, **options):
    return DataLoader(TensorDataset(images, labels), batch_size, **options)


def get_values(table, condition="clean"):
    return table[table["condition"] == condition].set_index(["metric", "score"])["value"]


def assert_same_values(first, second):
    assert_frame_equal(first.drop(columns="dataset"), second.drop(columns="dataset"), atol=1e-4)


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class TimmLike(nn.Module):
    "Its `forward` has a step that `forward_features` omits."

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Flatten(), nn.Linear(192, 16), nn.BatchNorm1d(16), nn.Dropout(0.2))
        self.head = nn.Linear(16, 7)

    def forward_features(self, x):
        return self.body(x)

    def forward_head(self, x, pre_logits=False):
        return x.tanh() if pre_logits else self.head(x.tanh())

    def forward(self, x):
        return self.forward_head(self.forward_features(2 * x - 1))


@pytest.fixture(scope="module")
def trained_model():
    with fork_seeded_rng("test"):
        model = TimmLike()
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for _ in range(8):  # few enough to leave some errors
            optimizer.zero_grad()
            F.cross_entropy(model(TRAIN_SET.images()), TRAIN_SET.labels).backward()
            optimizer.step()
    return model.eval()


@pytest.fixture
def model(trained_model):
    return copy.deepcopy(trained_model)


@torch.no_grad()
def test_table_matches_scikit_learn_and_torchmetrics(model):
    table = evaluate(model, "digits_0to6", "digits_7to9")

    def compute_features(images):
        return F.normalize(model.forward_features(2 * images.images() - 1).tanh())

    def compute_scores(images):
        logits = model(images.images()).double()
        distances, _ = (
            NearestNeighbors(n_neighbors=10)
            .fit(compute_features(TRAIN_SET))
            .kneighbors(compute_features(images))
        )
        return {
            "max_probability": 1 - logits.softmax(1).amax(1).numpy(),
            "entropy": torch.distributions.Categorical(logits=logits).entropy().numpy(),
            "energy": -logits.logsumexp(1).numpy(),
            "neighbour_distance": distances[:, -1],
        }

    test_scores, ood_scores, train_scores = (
        compute_scores(TEST_SET),
        compute_scores(OOD_SET),
        compute_scores(TRAIN_SET),
    )
    for scores in (test_scores, ood_scores):
        scores["combined"] = sum(
            scores[name] / train_scores[name].std() for name in ("energy", "neighbour_distance")
        )
    probs = model(IMAGES).double().softmax(1)
    is_error, is_ood = (probs.argmax(1) != LABELS).numpy(), [0] * len(TEST_SET) + [1] * len(OOD_SET)
    expected = {
        ("accuracy", ""): sklearn_metrics.accuracy_score(LABELS, probs.argmax(1)),
        ("nll", ""): sklearn_metrics.log_loss(LABELS, probs),
        ("brier", ""): sklearn_metrics.brier_score_loss(LABELS, probs),
        ("ece", ""): multiclass_calibration_error(probs, LABELS, 7).item(),
    }
    for name, score in test_scores.items():
        risks = is_error[score.argsort()].cumsum() / np.arange(1, len(is_error) + 1)
        all_scores = np.r_[score, ood_scores[name]]
        false_positive_rate, true_positive_rate, _ = sklearn_metrics.roc_curve(
            is_ood, all_scores, drop_intermediate=False
        )
        expected["error_auroc", name] = sklearn_metrics.roc_auc_score(is_error, score)
        expected["aurc", name] = risks.mean()
        expected["selective_risk", name] = risks[335]  # 336 of 420
        expected["auroc", name] = sklearn_metrics.roc_auc_score(is_ood, all_scores)
        expected["fpr95", name] = false_positive_rate[true_positive_rate >= 0.95][0]
    table = table.query("score not in ['mahalanobis', 'vim']")  # test_posthoc.py checks those
    assert table.set_index(["metric", "score"])["value"].to_dict() == pytest.approx(expected, abs=1e-4)
    counts = table[["dataset", "n", "n_ood"]].drop_duplicates().to_numpy().tolist()
    assert counts == [["digits_0to6", 420, 0], ["digits_0to6/digits_7to9", 420, len(OOD_SET)]]


class StreamDataset(IterableDataset):
    def __iter__(self):
        return zip(IMAGES, LABELS.tolist(), strict=True)


DATA_SOURCES = {
    "ImageSet": lambda: TEST_SET,
    "Dataset": lambda: TensorDataset(IMAGES, LABELS),
    "shuffled loader": lambda: create_loader(shuffle=True),
    "batches of one": lambda: create_loader(batch_size=1),
    "bytes": lambda: create_loader((255 * IMAGES).round().byte()),
    "float64, and a column of labels": lambda: create_loader(IMAGES.double(), LABELS[:, None].float()),
    "generator": lambda: (batch for batch in create_loader()),
    "stream": StreamDataset,
}


@pytest.mark.parametrize("source_type", DATA_SOURCES)
def test_table_is_independent_of_data_source_type(model, source_type):
    assert_same_values(evaluate(model, DATA_SOURCES[source_type]()), evaluate(model, "digits_0to6"))


def test_loaders_are_accepted_as_ood_and_reference_sets(model):
    unlabelled, reference = (
        DataLoader(OOD_SET.images(), 50),
        create_loader(TRAIN_SET.images(), TRAIN_SET.labels),
    )
    by_name = evaluate(model, "digits_0to6", "digits_7to9")
    assert_same_values(evaluate(model, create_loader(), unlabelled, reference=reference), by_name)
    assert_same_values(evaluate(model, create_loader(), list(unlabelled), reference="digits_0to6"), by_name)
    for ood, names in [([unlabelled, "digits_7to9"], ["ood1", "digits_7to9"]), ({"a": unlabelled}, ["a"])]:
        assert list(evaluate(model, create_loader(), ood)["dataset"].unique()) == [
            "data",
            *(f"data/{n}" for n in names),
        ]


def test_available_scores_depend_on_module_and_reference(model):
    def get_optional_scores(module, data="digits_0to6", **options):
        return set(evaluate(module, data, "digits_7to9", **options)["score"]) - {
            "",
            "max_probability",
            "entropy",
        }

    assert (
        get_optional_scores(Lambda(model.forward))
        == get_optional_scores(model, reference=None)
        == get_optional_scores(model, create_loader())
        == {"energy"}
    )
    assert get_optional_scores(nn.Sequential(model, nn.LogSoftmax(1))) == {
        "neighbour_distance",
        "mahalanobis",
    }
    expected = {"mutual_information", "energy", "neighbour_distance", "combined", "mahalanobis"}
    assert get_optional_scores(Pooled([Softmax(model), Softmax(TimmLike())])) == expected


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "test_convnext", "test_efficientnet"])
def test_wrapped_timm_model_provides_features_in_one_pass(name):
    model, images = timm.create_model(name, num_classes=3).eval(), torch.rand(2, 3, 160, 160)
    first_conv, calls = next(m for m in model.modules() if isinstance(m, nn.Conv2d)), []
    first_conv.register_forward_hook(lambda *_: calls.append(1))
    prediction = Softmax(nn.Sequential(Normalize(0.5, 0.5), model))(images)
    assert len(calls) == 1 and "forward_head" not in vars(model)
    assert_close(prediction.log_probs, model(2 * images - 1).log_softmax(1))
    assert_close(
        prediction.features, model.forward_head(model.forward_features(2 * images - 1), pre_logits=True)
    )


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model.double(),
        lambda model: torch.compile(model, backend="eager"),
        nn.DataParallel,
        lambda model: Lambda(model.forward),  # with no parameters
        lambda model: nn.Sequential(model, Lambda(lambda logits: SimpleNamespace(logits=logits))),
        lambda model: nn.Sequential(Lambda(lambda x: x.mul_(2)), Lambda(lambda x: x / 2), model),
    ],
    ids=["float64", "compiled", "DataParallel", "no parameters", ".logits", "in place"],
)
def test_module_wrapper_does_not_change_table(model, wrap):
    batches, options = [(IMAGES[:50].clone(), LABELS[:50])], {"epsilon": 0.05, "steps": 2}
    expected = evaluate(model, batches, **options)
    assert_same_values(evaluate(wrap(model), batches, **options), expected)
    assert torch.equal(batches[0][0], IMAGES[:50])


def test_module_and_rng_state_are_unchanged(model):
    model.train().body[3].eval()
    model.head.bias.requires_grad_(False).grad = None
    model.head.weight.grad = torch.ones(7, 16)

    def capture_state():
        gradients = [None if p.grad is None else p.grad.clone() for p in model.parameters()]
        flags = [m.training for m in model.modules()] + [p.requires_grad for p in model.parameters()]
        return copy.deepcopy(model.state_dict()), gradients, flags, torch.get_rng_state()

    before, options = (
        capture_state(),
        {"corruptions": "snow", "epsilon": 0.1, "steps": 2, "shifted_images": 8},
    )
    table = evaluate(model, create_loader(shuffle=True), "digits_7to9", reference="digits_0to6", **options)
    assert_close(capture_state(), before, rtol=0, atol=0)
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        repeated = evaluate(
            model, create_loader(shuffle=True), "digits_7to9", reference="digits_0to6", **options
        )
    assert_frame_equal(repeated, table, check_exact=True)


def test_seed_determines_stochastic_predictor(model):
    table, same_seed, other_seed = (
        evaluate(MCDropoutPredictor(model, 3), TEST_SET, seed=seed) for seed in (0, 0, 1)
    )
    assert table.equals(same_seed) and not table.equals(other_seed)


def test_attack_rows_match_pgd(model):
    table = evaluate(model, create_loader(), epsilon=[0, 0.1], steps=3, shifted_images=None)
    attacked = pgd(Softmax(model), IMAGES, LABELS, 0.1, steps=3)
    clean, at_zero_epsilon, under_attack = table.query("metric == 'accuracy'")["value"]
    assert (
        clean
        == at_zero_epsilon
        > under_attack
        == pytest.approx(sklearn_metrics.accuracy_score(LABELS, model(attacked).argmax(1)))
    )
    assert get_values(table[table["level"] == 0], "pgd")["auroc", "entropy"] == pytest.approx(0.5, abs=1e-3)


def test_corruption_rows_match_study(model, tmp_path):
    upscaled = F.interpolate(IMAGES[:30], 32, mode="bilinear").permute(0, 2, 3, 1)
    images = ImageSet.from_pixels("large", (255 * upscaled).byte(), LABELS[:30], TEST_SET.classes)
    module, names = nn.Sequential(nn.AvgPool2d(4), model), ["contrast", "impulse_noise"]
    table = evaluate(module, images, corruptions=names, batch_size=7)
    errors = [
        compute_corruption_errors(
            Softmax(module),
            shift_cache.load_generated_shift(images, "C", name, tmp_path),
            LABELS[:30].numpy(),
        )
        for name in names
    ]
    accuracy = table.query("metric == 'accuracy' and level > 0").pivot(index="condition", columns="level")
    assert accuracy["value"].to_numpy() == pytest.approx(1 - np.mean(errors, 1))
    assert get_values(table, "corruptions")["mce", ""] == pytest.approx(np.mean(errors))


def test_all_18_corruptions_keep_grey_input_shape():
    grey_model = nn.Sequential(nn.Flatten(), nn.Linear(64, 7))
    table = evaluate(grey_model, create_loader(IMAGES[:, :1]), corruptions=True, shifted_images=2)
    rows = table.query("metric == 'ece' and level > 0")
    assert (len(rows), set(rows["n"])) == (18 * 5, {2})


def test_loader_sample_reads_only_sampled_indices():
    read_indices = []

    class RecordingDataset(TensorDataset):
        def __getitem__(self, index):
            read_indices.append(index)
            return super().__getitem__(index)

    list(
        ValidatedLoader(
            DataLoader(RecordingDataset(IMAGES, LABELS), 8, sampler=range(100, 400)), "data"
        ).sample(20)
    )
    assert (
        len(set(read_indices)) == len(read_indices) == 20
        and 100 <= min(read_indices) < 200
        and 300 < max(read_indices) < 400
    )


def test_memory_per_image_is_independent_of_class_count():
    logits = torch.randn(100, 500)
    module, live_tensors, peaks = Lambda(lambda x: logits.clone()), weakref.WeakSet(), []
    module.register_forward_hook(lambda _, inputs, output: live_tensors.update([*inputs, output]))

    def iter_batches(count):
        for _ in range(count):
            assert len(live_tensors) <= 2
            yield torch.rand(100, 3, 4, 4), torch.randint(500, (100,))

    for count in (1, 20, 200):  # the first is a warm-up
        tracemalloc.start()
        evaluate(module, iter_batches(count))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert (peaks[2] - peaks[1]) / 18_000 < 200  # bytes; one image's probabilities take 4,000


def test_error_auroc_is_nan_without_errors(model):
    values = get_values(evaluate(model, create_loader(labels=model(IMAGES).argmax(1))))
    assert values["error_auroc"].isna().all() and (values["aurc"] == 0).all() and values["accuracy", ""] == 1


def test_progress_is_written_to_stderr_only(model, capsys):
    for data in (create_loader(), StreamDataset()):
        assert isinstance(wvit.evaluate(model, data), pd.DataFrame)
        captured = capsys.readouterr()
        assert captured.out == "" and "evaluate data" in captured.err and "420 images" in captured.err
    evaluate(model, create_loader())
    assert capsys.readouterr().err == ""


class OneShotIterable:
    def __init__(self):
        self.batches = iter(create_loader())

    def __iter__(self):
        return self.batches


INVALID_DATA = [
    (lambda: create_loader((IMAGES - 0.5) / 0.25), "Pass normalization="),
    (lambda: create_loader(255 * IMAGES), "from 0 to 255"),
    (lambda: create_loader(IMAGES * torch.nan), "from nan"),
    (lambda: create_loader((255 * IMAGES).long()), "or uint8"),
    (lambda: create_loader(IMAGES.permute(0, 2, 3, 1)), "batch, channels, height, width"),
    (lambda: create_loader(IMAGES[:, 0]), "batch, channels, height, width"),
    (lambda: create_loader(labels=LABELS + 1), "label 7.* 0 to 6"),
    (lambda: create_loader(labels=LABELS - 1), "label -1"),
    (lambda: create_loader(labels=F.one_hot(LABELS)), r"labels of shape \(100, 7\)"),
    (lambda: create_loader(labels=LABELS / 2), "fractional"),
    (lambda: [(IMAGES[:2], ("cat", "dog"))], "class index.*cat"),
    (lambda: DataLoader(IMAGES, 8), "no labels"),
    (lambda: [{"image": IMAGES, "img": IMAGES, "label": LABELS}], "exactly one"),
    (lambda: create_loader(IMAGES[:0], LABELS[:0]), "no images"),
    (lambda: TEST_SET.select(slice(0)), "no images"),
    (lambda: iter(create_loader()), "only once"),
    (OneShotIterable, "only once"),
    (lambda: "digits", "10 classes.* has 7"),
    (lambda: "digit", "digits_0to6"),
]


@pytest.mark.parametrize(("data", "message"), INVALID_DATA)
def test_invalid_data_raises(model, data, message):
    with pytest.raises(ValueError, match=message):
        evaluate(model.train(), data(), epsilon=0.1, steps=1)
    assert model.training and "forward_head" not in vars(model)


@pytest.mark.parametrize(
    ("final_operation", "message"),
    [
        (lambda z: z.softmax(1), "probabilities"),
        (lambda z: z.sigmoid(), "probabilities"),
        (lambda z: 1 / (1 + (5 - z).exp()), "probabilities"),
        (lambda z: z.sigmoid().detach().bfloat16(), "probabilities"),
        (lambda z: z.round(), "needs gradients"),
        (lambda z: (z, z), "not a tuple"),
        (lambda z: z[:, :1], "binary"),
        (lambda z: z[..., None], "logits of shape"),
        (lambda z: z * torch.nan, "NaN"),
        (lambda z: z.detach(), "needs gradients"),
    ],
)
@pytest.mark.parametrize("count", [3, 420])
def test_invalid_module_output_raises(model, final_operation, message, count):
    with pytest.raises(ValueError, match=message):
        evaluate(
            nn.Sequential(model, Lambda(final_operation)),
            create_loader(IMAGES[:count], LABELS[:count]),
            epsilon=0.1,
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epsilon": 8}, "8 / 255"),
        ({"corruptions": ["rain"]}, "snow"),
        ({"coverage": 80}, "coverage"),
        ({"batch_size": 0}, "batch_size"),
        ({"shifted_images": 0.5}, "shifted_images"),
        ({"ood": [OOD_SET, OOD_SET]}, "same name"),
        ({"reference": TEST_SET}, "data leakage"),
        (
            {
                "reference": create_loader(
                    torch.cat([TRAIN_SET.images(), IMAGES[:50]]), torch.zeros(len(TRAIN_SET) + 50)
                )
            },
            "data leakage",
        ),
        ({"reference": OOD_SET, "ood": "digits_7to9"}, "contains images of digits_7to9"),
        ({"reference": TRAIN_SET.select(slice(3))}, "at least 10"),
    ],
)
def test_invalid_option_raises(model, options, message):
    with pytest.raises(ValueError, match=message):
        evaluate(model, "digits_0to6", **options)


def test_type_and_shape_errors_name_cause(model):
    with pytest.raises(TypeError, match=r"nn\.Module"):
        evaluate(model.forward, TEST_SET)
    with pytest.raises(TypeError, match="not a Tensor"):
        evaluate(model, IMAGES)
    with pytest.raises(ValueError, match="provides none"):
        evaluate(Lambda(model.forward), TEST_SET, reference=TRAIN_SET)
    with pytest.raises(RuntimeError, match=r"images of shape \(64, 3, 8, 8\)"):
        evaluate(nn.Conv2d(1, 7, 8), TEST_SET)


def test_sigmoid_member_of_tempered_ensemble_is_refused(model):
    ensemble = Pooled([Softmax(model), Softmax(nn.Sequential(model, nn.Sigmoid()))])
    with pytest.raises(ValueError, match="sigmoid"):
        evaluate(Tempered(ensemble, 2), TEST_SET)


@pytest.mark.parametrize("bias", [0, 0.5])
def test_untrained_linear_head_with_logits_in_unit_interval_is_accepted(model, bias):
    nn.init.zeros_(model.head.weight)
    nn.init.constant_(model.head.bias, bias)
    assert get_values(evaluate(model, TEST_SET))["nll", ""] == pytest.approx(np.log(7))


@pytest.mark.parametrize(
    "dynamic_shapes", [None, ({0: torch.export.Dim.DYNAMIC},)], ids=["static", "dynamic"]
)
def test_exported_module_matches_original(model, dynamic_shapes):
    program = torch.export.export(model, (IMAGES[:8].clone(),), dynamic_shapes=dynamic_shapes)
    torch.export.save(program, "model.pt2")
    exported = torch.export.load("model.pt2").module()
    loader, options = create_loader(IMAGES[:21], LABELS[:21], 10), {"epsilon": 0.05, "steps": 2}
    expected = evaluate(model, loader, **options)
    assert_same_values(evaluate(exported, loader, **options), expected)
    assert_same_values(evaluate(nn.Sequential(nn.Identity(), exported), loader, **options), expected)
    assert_close(predict(Softmax(exported), [IMAGES]).members, predict(Softmax(model), [IMAGES]).members)
    with pytest.raises(NotImplementedError):  # the module is unchanged
        exported.train()


@pytest.mark.parametrize("layer_index", [2, 3], ids=["batch_norm", "dropout"])
def test_module_exported_in_training_mode_is_refused(model, layer_index):
    model.body[layer_index].train()
    exported = torch.export.export(model, (IMAGES[:8].clone(),)).module()
    with pytest.raises(ValueError, match="exported in training mode"):
        evaluate(exported, TEST_SET)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="requires fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_attack_sample_keeps_multiprocessing_context(model):
    unpicklable_collate = {"collate_fn": lambda samples: torch.utils.data.default_collate(samples)}
    loader = create_loader(num_workers=1, multiprocessing_context="fork", **unpicklable_collate)
    options = {"epsilon": 0.05, "steps": 1, "shifted_images": 20}
    assert_same_values(evaluate(model, loader, **options), evaluate(model, create_loader(), **options))
