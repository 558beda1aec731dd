"The input formats, post-hoc options and output files of `evaluate`, `evaluate_logits` and `compare_models`."

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from pandas.testing import assert_frame_equal
from PIL import Image
from test_evaluate import (
    IMAGES,
    LABELS,
    OOD_SET,
    TEST_SET,
    TRAIN_SET,
    Lambda,
    assert_same_values,
    create_loader,
    evaluate,
    get_values,
)
from torch import nn
from torch.utils.data import DataLoader
from torchvision.transforms import Normalize

import wvit
from wvit.data.images import ImageSet
from wvit.errors import WvitError
from wvit.eval.outputs import OUTPUT_NAMES
from wvit.eval.prediction import Softmax
from wvit.methods.ensemble import Pooled

NORMALIZE = Normalize([0.5, 0.4, 0.3], [0.2, 0.25, 0.3])
CALIBRATION_SET, SMALL_SET = TRAIN_SET.select(slice(200)), TEST_SET.select(slice(60))


def create_model(seed=0):
    "Return a noisy nearest-mean classifier of the digits, as a module with the layers '1' and '3'."
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 24), nn.Identity(), nn.Linear(24, 7)).requires_grad_(
        False
    )
    features = model[:3](TRAIN_SET.images())
    means = torch.stack([features[TRAIN_SET.labels == label].mean(0) for label in range(7)])
    model[3].load_state_dict({"weight": 10 * means, "bias": -5 * means.square().sum(1)})
    return model


def compare_models(*args, **options):
    return wvit.compare_models(*args, progress=False, **options)


def test_normalized_loader_matches_normalizing_module():
    model, loader = create_model(), create_loader(NORMALIZE(IMAGES))
    wrapped = nn.Sequential(NORMALIZE, model)
    assert_same_values(evaluate(model, loader), evaluate(wrapped, create_loader()))
    options = {"ood": "digits_7to9", "epsilon": 0.05, "steps": 2, "shifted_images": 20}
    expected = evaluate(wrapped, create_loader(), corruptions="contrast", **options)
    for normalization in (NORMALIZE, (NORMALIZE.mean, NORMALIZE.std)):
        table = evaluate(model, loader, normalization=normalization, corruptions="contrast", **options)
        assert table["value"].to_numpy() == pytest.approx(expected["value"].to_numpy(), abs=3e-3, nan_ok=True)


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        (NORMALIZE(IMAGES), {"ood": "digits_7to9"}, "those of digits_7to9 lie in"),
        (NORMALIZE(IMAGES), {"corruptions": "snow"}, "Pass normalization="),
        (NORMALIZE(IMAGES), {"normalization": (0.5, 0.5)}, "Check its mean and std"),
        (IMAGES, {"normalization": NORMALIZE}, "those of data lie in"),
        (IMAGES, {"normalization": (0.5, 0)}, "positive std"),
        (IMAGES, {"calibration_data": "digits_0to6"}, "no validation split"),
        (IMAGES, {"calibration_data": TEST_SET.select(slice(1))}, "data leakage"),
        (
            IMAGES,
            {"calibration_data": create_loader(torch.cat([TRAIN_SET.images()[:419], IMAGES[:1]]))},
            "data leakage",
        ),
        (IMAGES, {"feature_layer": "3"}, "Pass them as reference"),
        (IMAGES, {"feature_layer": "head", "reference": TRAIN_SET}, "Unknown feature_layer"),
        (IMAGES, {"conformal_coverage": 90}, "conformal_coverage"),
    ],
)
def test_ambiguous_input_raises(images, options, message):
    with pytest.raises(ValueError, match=message):
        evaluate(create_model(), create_loader(images), **options)


def test_wvit_model_refuses_normalized_pixels():
    model = wvit.create_model("wvit_micro_patch8_32", num_classes=7)
    with pytest.raises(ValueError, match="normalises them itself"):
        evaluate(model, create_loader(NORMALIZE(IMAGES)))
    with pytest.raises(ValueError, match="Remove the normalization argument"):
        evaluate(model, TEST_SET, normalization=NORMALIZE)


@pytest.mark.parametrize("keys", [("pixel_values", "labels"), ("img", "fine_label")])
def test_dictionary_batches_match_tuples(keys):
    rows = [dict(zip(keys, pair, strict=True)) | {"id": "a"} for pair in zip(IMAGES, LABELS, strict=True)]
    assert_same_values(evaluate(create_model(), DataLoader(rows, 50)), evaluate(create_model(), TEST_SET))


def test_directory_matches_image_set():
    model = create_model()
    for name, images in {
        "data/test": SMALL_SET,
        "data/val": CALIBRATION_SET,
        "data/train": TRAIN_SET.select(slice(200, 300)),
        "ood": OOD_SET.select(slice(40)),
    }.items():
        images.write_folder(Path(name))
    table = evaluate(model, "data", Path("ood"), "data", "3", reference="data")
    expected = evaluate(
        model,
        SMALL_SET,
        OOD_SET.select(slice(40)),
        CALIBRATION_SET,
        "3",
        reference=TRAIN_SET.select(slice(200, 300)),
    )
    assert list(table["dataset"].unique()) == ["data", "data/ood"]
    assert_same_values(table.query("score != 'aps'"), expected.query("score != 'aps'"))  # APS draws in order


def test_directory_classes_follow_module_label_names():
    names, model = tuple("gfedcba"), create_model()
    pixels = (255 * SMALL_SET.images()).round().byte().permute(0, 2, 3, 1)
    ImageSet.from_pixels("letters", pixels, SMALL_SET.labels, names).write_folder(Path("letters"))
    model.pretrained_cfg = {"label_names": names}
    assert_same_values(evaluate(model, "letters"), evaluate(model, SMALL_SET))
    Path("letters/a").rename("letters/z")
    with pytest.raises(WvitError, match="class 'z'"):
        evaluate(model, "letters")


@pytest.mark.parametrize(
    ("names", "num_classes", "message"), [(range(12), 12, "ambiguous"), ("ab", 7, "indices are unknown")]
)
def test_directory_with_unknown_class_order_raises(names, num_classes, message):
    for name in names:
        Path(f"images/{name}").mkdir(parents=True)
        Image.new("RGB", (8, 8)).save(f"images/{name}/0.png")
    with pytest.raises(WvitError, match=message):
        evaluate(nn.Sequential(nn.Flatten(), nn.Linear(192, num_classes)), "images")


def test_parquet_classes_follow_schema_and_sizes_may_differ():
    cells = []
    for index, image in enumerate((255 * SMALL_SET.images()).round().byte().permute(0, 2, 3, 1).numpy()):
        Image.fromarray(image.repeat(1 + index % 2, 0)).save(buffer := io.BytesIO(), "png")
        cells.append({"bytes": buffer.getvalue(), "path": f"{index}.png"})
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": list("gfedcba")}}}})}
    pq.write_table(
        pa.table({"image": cells, "label": SMALL_SET.labels.tolist()}, metadata=metadata), "test.parquet"
    )
    model = nn.Sequential(nn.AdaptiveAvgPool2d(8), create_model())
    assert_same_values(evaluate(model, "test.parquet"), evaluate(model, SMALL_SET))


def test_one_forward_pass_serves_every_score():
    model, batch_sizes = create_model(), []
    model[1].register_forward_hook(lambda _, inputs, output: batch_sizes.append(len(output)))
    table = evaluate(model, TEST_SET, OOD_SET, CALIBRATION_SET, "1", reference=TRAIN_SET)
    assert sum(batch_sizes) == sum(map(len, (TEST_SET, OOD_SET, CALIBRATION_SET, TRAIN_SET)))
    assert {"neighbour_distance", "mahalanobis", "vim"} <= set(table["score"])
    assert (table["ci_lower"] <= table["value"]).all() and (table["value"] <= table["ci_upper"]).all()
    assert (table["ci_lower"] < table["ci_upper"]).all()
    assert get_values(table, "temperature_scaled")["nll", ""] < get_values(table)["nll", ""]
    assert get_values(table, "conformal")["coverage"].between(0.8, 0.98).all()


@pytest.mark.parametrize("member_count", [1, 2])
def test_saved_logits_match_module(member_count):
    models = [create_model(seed) for seed in range(member_count)]
    test, ood, calibration = (
        torch.stack([model(images.images()) for model in models]).squeeze(0)
        for images in (TEST_SET, OOD_SET, CALIBRATION_SET)
    )
    np.save("logits.npy", test)
    np.save("labels.npy", LABELS[:, None])
    table = wvit.evaluate_logits(
        "logits.npy",
        Path("labels.npy"),
        list(ood) if member_count > 1 else ood,
        calibration_logits=calibration.numpy(),
        calibration_labels=CALIBRATION_SET.labels.tolist(),
    )
    assert_same_values(table, evaluate(Pooled([*map(Softmax, models)]), TEST_SET, OOD_SET, CALIBRATION_SET))


LOGITS = create_model()(IMAGES)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"logits": LOGITS.softmax(1)}, "probabilities"),
        ({"logits": torch.stack([LOGITS, LOGITS], 1)}, "Swap the first two axes"),
        ({"logits": LOGITS[:, 0]}, "binary logit"),
        ({"logits": LOGITS * torch.nan}, "NaN"),
        ({"logits": "logits.pt"}, r"\.npy file"),
        ({"labels": LABELS[1:]}, "420 labels"),
        ({"labels": LABELS + 1}, "label 7"),
        ({"labels": torch.eye(7)[LABELS]}, "class indices"),
        ({"ood_logits": [LOGITS, LOGITS]}, "as a dictionary"),
        ({"calibration_logits": LOGITS}, "or neither"),
        ({"calibration_logits": LOGITS[:50], "calibration_labels": LABELS[:50]}, "data leakage"),
    ],
)
def test_invalid_logits_raise(arguments, message):
    with pytest.raises(ValueError, match=message):
        wvit.evaluate_logits(**{"logits": LOGITS, "labels": LABELS} | arguments)


def test_pickled_npy_file_is_refused():
    np.save("logits.npy", np.array([{}], object))
    with pytest.raises(ValueError, match="array of numbers"):
        wvit.evaluate_logits("logits.npy", LABELS)


def test_comparison_is_paired_for_shuffled_loader():
    models = {"first": create_model(0), "second": create_model(1), "copy": create_model(0)}
    loader = create_loader(shuffle=True, generator=torch.Generator())
    table = compare_models(models, loader, OOD_SET, feature_layer="3", reference=TRAIN_SET)
    first, second, copy = (table[table["model"] == name].reset_index(drop=True) for name in models)
    expected = evaluate(models["second"], loader, OOD_SET, feature_layer="3", reference=TRAIN_SET)
    assert_frame_equal(second[expected.columns], expected)
    assert first["difference"].isna().all() and second["difference"].equals(second["value"] - first["value"])
    assert (copy.query("metric == 'nll'").filter(like="difference") == 0).all(axis=None)


def test_comparison_refuses_unpaired_images():
    class AugmentedBatches:
        rng = np.random.default_rng(0)

        def __iter__(self):
            yield IMAGES * self.rng.random(), LABELS

    models = {"first": create_model(), "second": create_model()}
    with pytest.raises(ValueError, match="cannot be paired"):
        compare_models(models, AugmentedBatches())
    with pytest.raises(ValueError, match="only once"):
        compare_models(models, iter(create_loader()))


def test_output_directory_holds_table_samples_and_figures():
    names = [r"=A_1 & $\input{x}$ 5%", "[b]"]
    table = compare_models(
        {name: create_model(seed) for seed, name in enumerate(names)},
        create_loader(shuffle=True),
        {"_$\\x$": OOD_SET},
        "a/results",
        calibration_data=CALIBRATION_SET,
    )
    directory = Path("a/results")
    assert {path.name for path in directory.iterdir()} == set(OUTPUT_NAMES)
    saved = pd.read_csv(directory / "metrics.csv")
    assert saved["model"][0] == f"'{names[0]}"
    assert_frame_equal(saved.select_dtypes("number"), table.select_dtypes("number"))
    samples = pd.read_csv(directory / "samples.csv").query("model == '[b]' and condition == 'clean'")
    assert samples["label"].tolist() == LABELS.tolist()
    assert samples["prediction"].tolist() == create_model(1)(IMAGES).argmax(1).tolist()
    latex = (directory / "metrics.tex").read_text()
    assert r"=A\_1 \& \$\textbackslash{}input\{x\}\$ 5\%" in latex and r"\input" not in latex
    assert all(
        f"{value:.4f}" in latex for value in table[["value", "ci_lower", "difference"]].stack().dropna()
    )


def test_existing_output_is_refused_before_any_forward_pass():
    Path("samples.csv").write_text("original")
    with pytest.raises(FileExistsError, match=r"samples\.csv"):
        evaluate(Lambda(lambda _: pytest.fail("The module was called.")), TEST_SET, output_directory=".")
    assert Path("samples.csv").read_text() == "original" and len(list(Path().iterdir())) == 1
