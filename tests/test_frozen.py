"`wvit fit` with frozen features, and `evaluate`, `calibrate` and `explain`. The backbone has random weights."

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from classifier_inputs import get_labels, load_digits, read_warnings, register_backbone, write_digits
from PIL import Image
from safetensors.torch import save_file
from torch.overrides import TorchFunctionMode

import wvit
from wvit.classifier import training
from wvit.classifier.frozen import FrozenEncoder, select_feature_blocks
from wvit.classifier.rejection import HeldOutOutputs, RejectionPolicy, RejectionTargets
from wvit.cli import main
from wvit.data.samples import CROSS_VALIDATION
from wvit.errors import WvitError
from wvit.eval.metrics import ece, nll
from wvit.nn.pretrained import TimmBackboneConfig

OPTIONS = {"backbone": "wvit_test_vit", "size": 8}


@pytest.fixture(scope="module", autouse=True)
def root(tmp_path_factory):
    "A directory with the images `old` and `new`, and the `model` fitted to `old`."
    root = tmp_path_factory.mktemp("frozen")
    for name in ("wvit_test_vit", "wvit_test_eva"):
        register_backbone(name, root)
    write_digits(root / "new", "test")
    wvit.fit(write_digits(root / "old"), root / "model", **OPTIONS)
    return root


@pytest.fixture
def classifier(root):
    return wvit.load(root / "model")


def write_textures(directory, seed, count=10):
    "Write `count` random textures for each of two classes, which differ in their tint."
    rng = np.random.default_rng(seed)
    for channel, label in enumerate(["red", "green"]):
        Path(directory, label).mkdir(parents=True)
        for index in range(count):
            pixels = rng.integers(200, size=(10, 10, 3), dtype=np.uint8)
            pixels[..., channel] += 50
            Image.fromarray(pixels).resize((96, 96), Image.BICUBIC).save(
                f"{directory}/{label}/scan{seed}x{index}.png"
            )
    return sorted(Path(directory).glob("*/*"))


def write_label_table(path, image_paths, groups):
    labels = [image_path.parent.name for image_path in image_paths]
    pd.DataFrame({"path": image_paths, "label": labels, "group": groups}).to_csv(path, index=False)
    return path


def get_accuracy_counts(metrics):
    return metrics.set_index("metric").loc["accuracy", ["n", "groups"]].tolist()


# fit


def test_every_image_trains_and_calibrates_and_the_model_reloads_exactly(root, classifier, capsys):
    table = classifier.predict(root / "new")
    assert (table["label"] == get_labels(table)).mean() > 0.9
    assert table["refer"].mean() < 0.4
    assert classifier.policy.conformal.group_counts.min() > 55
    images = pd.read_csv(root / "model/images.csv")
    assert len(images) == images["prediction"].count() == 180
    assert set(images["part"]) == {f"fold {index}" for index in range(1, 11)}
    assert wvit.fit(root / "old", **OPTIONS).predict(root / "new").equals(table)
    assert read_warnings(capsys) == []
    assert "Each class in turn was treated as unknown" in classifier.report


@pytest.mark.parametrize(
    ("options", "blocks", "size"),
    [
        pytest.param({"size": 30}, (8, 10, 12), 28, marks=pytest.mark.slow),
        ({"backbone": "resnet10t", "size": 64}, (), 64),
        ({"backbone": "wvit_test_eva", "size": 16}, (2, 3), 16),
    ],
)
def test_backbone_families_fit_reload_and_explain(monkeypatch, options, blocks, size):
    create_model = timm.create_model
    monkeypatch.setattr(
        timm, "create_model", lambda name, _pretrained, **options: create_model(name, **options)
    )
    fitted = wvit.fit(write_digits("images", digits=(0, 1), count=6), "model", **options)
    assert (fitted.metadata.frozen_blocks, fitted.metadata.image_size) == (blocks, size)
    assert wvit.load("model").predict("images").equals(fitted.predict("images"))
    assert fitted.explain("images")["heat_map"].count() > 0


@pytest.mark.parametrize(
    "name", ["eva02_tiny_patch14_224", "vit_small_patch16_dinov3", "beit_base_patch16_224"]
)
def test_vit_families_give_the_class_token_and_intermediate_blocks(name, monkeypatch):
    create_model = timm.create_model
    monkeypatch.setattr(
        timm, "create_model", lambda *args, **options: create_model(*args, **options, depth=6, embed_dim=96)
    )
    torch.manual_seed(0)
    network, images = TimmBackboneConfig(name, 112).build(0), torch.rand(2, 3, 112, 112)
    assert select_feature_blocks(network) == (4, 5, 6)
    features = {}
    for use_bfloat16 in (True, False):
        monkeypatch.setattr("wvit.classifier.frozen.supports_bfloat16", lambda _, value=use_bfloat16: value)
        features[use_bfloat16] = FrozenEncoder(network, (4, 5, 6))(images).detach()
    assert features[False].shape == (2, 5 * 96)
    class_token = network.body.forward_features(network.input_transform(images))[:, 0]
    assert torch.cosine_similarity(features[False][:, 96:192], class_token).min() > 0.999
    assert torch.cosine_similarity(features[False], features[True]).min() > 0.99


def test_local_dir_backbone_is_not_needed_or_named_after_fitting(tmp_path):
    architecture, arguments = (
        "vit_tiny_patch16_224",
        {"patch_size": 4, "embed_dim": 48, "depth": 3, "img_size": 8},
    )
    source = timm.create_model(architecture, **arguments)
    (directory := tmp_path / "private/backbone").mkdir(parents=True)
    save_file(source.state_dict(), directory / "model.safetensors")
    pretrained_cfg = source.pretrained_cfg | {"input_size": (3, 8, 8)}
    config = {"architecture": architecture, "model_args": arguments, "pretrained_cfg": pretrained_cfg}
    (directory / "config.json").write_text(json.dumps(config))
    fitted = wvit.fit(write_digits("images", count=6), "model", backbone=f"local-dir:{directory}", size=8)
    shutil.rmtree(directory)
    assert wvit.load("model").predict("images").equals(fitted.predict("images"))
    assert "private" not in Path("model/model.json").read_text() + fitted.report


def test_bfloat16_and_float32_give_similar_probabilities(root, monkeypatch):
    tables = []
    for use_bfloat16 in (True, False):
        monkeypatch.setattr("wvit.classifier.frozen.supports_bfloat16", lambda _, value=use_bfloat16: value)
        tables.append(wvit.load(root / "model").predict(root / "new").filter(regex="^p_"))
    assert 0 < np.abs(tables[0] - tables[1]).max(axis=None) < 0.05


def test_label_error_is_listed_first():
    min(write_digits("images").glob("0/*")).rename("images/1/=wrong.png")
    Path("images/1/broken.png").write_text("not an image")
    wvit.fit("images", "model", **OPTIONS)
    table = pd.read_csv("model/images.csv", dtype=str)
    assert table.loc[0, ["path", "prediction", "suspect"]].tolist() == ["1/=wrong.png", "0", "True"]
    assert table.iloc[-1][["path", "part"]].tolist() == ["1/broken.png", "left out"]


def test_class_with_too_few_groups_warns_and_the_advice_works(root, capsys):
    paths = sorted(write_digits("images").glob("*/*"))
    groups = [f"rare{index % 5}" if path.parent.name == "2" else index for index, path in enumerate(paths)]
    fitted = wvit.fit(write_label_table("labels.csv", paths, groups), "model", **OPTIONS)
    (warning,) = read_warnings(capsys)
    assert "needs 9 independent calibration images or groups, and '2' has 5" in warning
    assert fitted.report.index("needs 9") < fitted.report.index("<table>")
    assert pd.read_csv("model/images.csv").groupby("group")["part"].nunique().max() == 1
    table = fitted.predict(root / "new")
    assert table["refer"][table["label"] != "2"].all()
    assert "--coverage 0.83 --risk 0.05 refers" in warning
    assert fitted.calibrate(coverage=0.83).predict(root / "new")["refer"].mean() < 0.5


def test_unlearnable_labels_warn(capsys):
    paths = sorted(write_digits("images", digits=(0,), count=100).glob("0/*"))
    Path("images/other").mkdir()
    for path in paths[::4]:
        path.rename(f"images/other/{path.name}")
    wvit.fit("images", **OPTIONS)
    assert any("always predicting '0' (75.0%)" in warning for warning in read_warnings(capsys))


def test_test_split_affects_no_threshold_and_missed_targets_warn(capsys):
    write_digits("images/train", count=40)
    write_digits("images/val", "test")
    untested = wvit.fit("images", **OPTIONS)
    assert untested.metadata.provenance["images"] == {
        CROSS_VALIDATION: len(list(Path("images").glob("*/*/*")))
    }
    assert read_warnings(capsys) == []
    digits = load_digits("train")
    digits.select((digits.labels == 0).nonzero()[60:100, 0]).write_folder(Path("images/test"))
    Path("images/test/0").rename("images/test/1")
    assert wvit.fit("images", **OPTIONS).policy.thresholds == untested.policy.thresholds
    coverage_warning, risk_warning = read_warnings(capsys)
    assert coverage_warning.startswith("Warning: Coverage is below the target of 90%: '1' has")
    assert risk_warning.startswith("Warning: The error rate of accepted predictions exceeds the target of 5%")


def test_interrupted_fit_reuses_its_features(root, classifier, monkeypatch):
    monkeypatch.setattr(training, "_CHECKPOINT_INTERVAL", 64)
    forward, batch_sizes = FrozenEncoder.forward, []

    def interrupt_fifth_batch(encoder, images):
        batch_sizes.append(len(images))
        if len(batch_sizes) == 5:
            raise KeyboardInterrupt
        return forward(encoder, images)

    monkeypatch.setattr(FrozenEncoder, "forward", interrupt_fifth_batch)
    with pytest.raises(KeyboardInterrupt):
        wvit.fit(root / "old", "model", **OPTIONS)
    resumed = wvit.fit(root / "old", "model", **OPTIONS)
    assert sum(batch_sizes) == 180 + 32
    assert resumed.policy.thresholds == classifier.policy.thresholds


# data leakage


def test_flipped_and_rotated_copies_share_a_fold_and_count_once():
    for path in write_textures("images", seed=0):
        for suffix, method in {"a": Image.FLIP_LEFT_RIGHT, "b": Image.ROTATE_90}.items():
            Image.open(path).transpose(method).save(path.with_name(f"{path.stem}{suffix}.png"))
    fitted = wvit.fit("images", "model", **OPTIONS)
    table = pd.read_csv("model/images.csv")
    assert table.groupby(table["path"].str.extract(r"(.*\d)")[0])["part"].nunique().tolist() == [1] * 20
    assert fitted.policy.conformal.group_counts.tolist() == [10, 10]


@pytest.mark.parametrize(
    "transform", [lambda image: image.resize((72, 72)), lambda image: image.transpose(Image.FLIP_TOP_BOTTOM)]
)
def test_saved_model_excludes_copies_of_its_training_and_calibration_images(transform):
    training_paths, site_paths = write_textures("training", seed=0), write_textures("site", seed=1)
    wvit.fit("training", "model", **OPTIONS)
    wvit.load("model").calibrate("site", "recalibrated")
    write_textures("later", seed=2)
    for index, path in enumerate(training_paths + site_paths):
        transform(Image.open(path)).save(f"later/{path.parent.name}/{index}.jpg", quality=90)
    assert get_accuracy_counts(wvit.load("model").evaluate("later")) == [40, 40]
    assert get_accuracy_counts(wvit.load("recalibrated").evaluate("later")) == [20, 20]
    assert wvit.load("recalibrated").calibrate("later").policy.conformal.group_counts.tolist() == [10, 10]


def test_saved_model_excludes_its_groups_and_stores_no_name():
    groups = [f"patient-{index}" for index in range(30)]
    wvit.fit(
        write_label_table("training.csv", write_textures("training", seed=0), groups[:20]), "model", **OPTIONS
    )
    later = write_label_table("later.csv", write_textures("later", seed=1), groups[::3] + groups[20:])
    assert get_accuracy_counts(wvit.load("model").evaluate(later)) == [13, 10]
    assert get_accuracy_counts(wvit.load("model").evaluate(later, group="none")) == [20, 20]
    content = Path("model/model.json").read_bytes() + Path("model/weights.safetensors").read_bytes()
    assert b"patient" not in content
    assert b"scan0" not in content


def test_evaluate_excludes_the_group_of_a_training_image(root, classifier):
    paths = [*sorted((root / "new").glob("*/*"))[:40], min((root / "old").glob("*/*"))]
    metrics = classifier.evaluate(write_label_table("labels.csv", paths, [i // 4 for i in range(40)] + [0]))
    assert get_accuracy_counts(metrics) == [36, 9]
    assert metrics.iloc[0]["low"] < 0.71


# predict


def test_in_memory_images_and_tables_match_their_files(root, classifier):
    paths = sorted((root / "new").glob("*/*"))[::10]
    expected = classifier.predict(paths).drop(columns="path")
    arrays = np.stack([np.array(Image.open(path)) for path in paths])
    tensors = torch.from_numpy(arrays).permute(0, 3, 1, 2)
    lines = ["Photos;;", "File name;Class;Patient", *(f"{path};x;" for path in paths)]
    Path("excel.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")
    pd.DataFrame({"path": paths}).to_csv("paths.csv", index=False)
    pd.DataFrame({"image": [path.read_bytes() for path in paths]}).to_parquet("images.parquet")
    in_memory = [
        map(Image.open, paths),
        arrays,
        list(arrays[..., 0]),
        tensors,
        np.array(list(map(str, paths))),
    ]
    for inputs in (*in_memory, "excel.csv", "paths.csv", "images.parquet"):
        assert classifier.predict(inputs).drop(columns="path").equals(expected)
    assert np.allclose(classifier.predict(tensors / 255)["confidence"], expected["confidence"], atol=0.02)
    assert classifier.predict(arrays[0])["path"].tolist() == ["<image 0>"]
    assert main(["predict", str(root / "model"), "excel.csv", "--out", "p.csv"]) == 0
    assert pd.read_csv("p.csv")["path"].tolist() == list(map(str, paths))


def test_predict_reads_a_directory_of_parquet_files(root, classifier):
    paths = sorted((root / "new").glob("*/*"))[::10]
    table = pd.DataFrame(
        {"image": [path.read_bytes() for path in paths], "label": [p.parent.name for p in paths]}
    )
    for split, rows in {"test": table[:5], "train": table[5:]}.items():
        Path("hub", split).mkdir(parents=True)
        rows.to_parquet(f"hub/{split}/0000.parquet", index=False)
    predictions = classifier.predict("hub")
    assert predictions.drop(columns="path").equals(classifier.predict(paths).drop(columns="path"))
    assert predictions["path"].is_unique
    assert get_accuracy_counts(classifier.evaluate("hub"))[0] == len(paths)
    Path("hub/train/0001.parquet").write_text("truncated")
    assert main(["predict", str(root / "model"), "hub", "--out", "p.csv"]) == 0
    assert pd.read_csv("p.csv")["error"].notna().tolist() == [False] * len(paths) + [True]


def test_ambiguous_array_is_referred_with_the_reason(classifier):
    (row,) = classifier.rows(np.full((8, 8), 200))
    assert row["refer"]
    assert "int64" in row["error"]


# evaluate


def test_evaluate_matches_predict(root, classifier):
    write_digits("labelled", "test", digits=(0, 1, 2, 3))
    write_digits("unknown", "test", digits=(4,))
    assert main(["evaluate", str(root / "model"), "labelled", "--unknown", "unknown", "--out", "out"]) == 0
    metrics = pd.read_csv("out/metrics.csv", dtype={"class": str}).fillna({"class": ""})
    values = metrics.set_index(["metric", "class"])["value"]
    table = classifier.predict(["labelled", "unknown"]).assign(true_label=get_labels)
    known = table[table["true_label"] < "3"]
    probs, labels = known.filter(regex="^p_").to_numpy(), known["true_label"].astype(int).to_numpy()
    expected = {
        ("accuracy", ""): (known["label"] == known["true_label"]).mean(),
        ("referred", ""): known["refer"].mean(),
        ("mean set size", ""): known["prediction_set"].map(len).mean(),
        ("ECE", ""): ece(probs, labels),
        ("NLL", ""): nll(probs, labels),
        ("coverage", "1"): known["prediction_set"][labels == 1].map(lambda names: "1" in names).mean(),
        ("unknown: referred", "3"): table["refer"][table["true_label"] == "3"].mean(),
        ("unknown: referred", "(unknown images)"): table["refer"][table["true_label"] == "4"].mean(),
    }
    assert {key: values[key] for key in expected} == pytest.approx(expected, abs=1e-5)
    assert "Confusion matrix" in Path("out/report.html").read_text(encoding="utf-8")
    assert np.allclose(
        sorted(pd.read_csv("out/images.csv")["confidence"]), sorted(table["confidence"]), atol=1e-5
    )


@pytest.mark.parametrize("unknown", ["labelled/3", "copy"])
def test_unknown_images_that_are_also_labelled_count_once(classifier, unknown):
    shutil.copytree(write_digits("labelled", "test", digits=range(4), count=10) / "3", "copy")
    metrics = classifier.evaluate("labelled", unknown=unknown)
    assert metrics.loc[metrics["metric"] == "unknown: referred", ["class", "n"]].values.tolist() == [
        ["3", 10]
    ]


def test_evaluate_memory_does_not_grow_as_images_times_classes(classifier):
    num_classes, row_counts = 101, []

    class RecordRowCounts(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.shape[-1:] == (num_classes,):
                row_counts.append(result.numel() // num_classes)
            return result

    indices = torch.arange(2 * num_classes)
    logits, statistics = torch.randn(1, len(indices), num_classes), torch.zeros(len(indices), 6)
    outputs = HeldOutOutputs(
        logits, torch.rand(len(indices)), statistics, indices // 2, indices, indices % 10
    )
    heads = {
        name: classifier.predictor_tensors[name][..., :1].repeat(1, 1, num_classes)
        for name in ("fold_weights", "fold_biases")
    }
    classifier = replace(
        classifier,
        metadata=classifier.metadata.model_copy(update={"classes": tuple(map(str, range(num_classes)))}),
        predictor_tensors=classifier.predictor_tensors | heads,
        policy=RejectionPolicy.fit({CROSS_VALIDATION: outputs}, RejectionTargets()),
    )
    images = write_digits("images", digits=range(3, 10), count=50)
    with pytest.MonkeyPatch.context() as patch, RecordRowCounts():
        patch.setattr("wvit.classifier.html_report.compute_heat_map", lambda *_: None)  # reads the weights
        assert get_accuracy_counts(classifier.evaluate(images))[0] == 350
    assert max(row_counts) == 10 * 32  # one batch for each head


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("evaluate model old --out x", "the model was fitted or calibrated with this image"),
        ("calibrate model old --out x", "the model was fitted or calibrated with this image"),
        ("evaluate model new/0 --out x", "has no image of the model's classes"),
        ("evaluate model new --unknown missing --out x", "no images in missing"),
        ("evaluate model new --unknown new/0 --out x", "Every image of --unknown new/0 was left out"),
        ("evaluate model new --out new", "already exists"),
        ("calibrate model --risk 0.1 --out model", "already exists"),
        ("calibrate model --risk 5 --out x", "risk=5"),
        ("calibrate model --group patient --out x", "none were given"),
        ("explain model new --out new", "already exists"),
        ("explain model missing.png --out x", "no readable image"),
        ("predict model missing.csv --out x", "does not exist"),
    ],
)
def test_invalid_arguments_print_a_message_and_write_nothing(root, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(root)
    before = sorted(root.rglob("*"))
    assert main(arguments.split()) == 1
    assert message in capsys.readouterr().err
    assert sorted(root.rglob("*")) == before


# calibrate


def test_calibrate_to_new_targets_equals_fitting_with_them(root, classifier):
    assert (
        main(["calibrate", str(root / "model"), "--coverage", "0.98", "--risk", "0.01", "--out", "strict"])
        == 0
    )
    table = wvit.load("strict").predict(root / "new")
    assert table.equals(wvit.fit(root / "old", coverage=0.98, risk=0.01, **OPTIONS).predict(root / "new"))
    assert table["refer"].sum() > classifier.predict(root / "new")["refer"].sum()
    assert wvit.load("strict").calibrate(strangeness=0.2).policy.targets.coverage == 0.98


def test_calibrate_restores_coverage_under_distribution_shift(classifier):
    write_digits("site", count=120)
    write_digits("later", "test")
    for path in Path().glob("*/*/*.png"):
        Image.open(path).point(lambda value: 90 + value // 3).save(path)
    before, metadata = classifier.predict("later"), classifier.metadata
    classifier.calibrate("site", "model")
    after = wvit.load("model").predict("later")
    assert before["refer"].all()
    assert after["refer"].mean() < 0.7
    assert get_labels(after).combine(after["prediction_set"], lambda name, names: name in names).mean() > 0.85
    assert classifier.predict("later").equals(before)
    assert classifier.metadata == metadata
    assert wvit.load("model").calibrate().predict("later").equals(after)


@pytest.mark.parametrize("cause", ["absent", "unreadable", "seen"])
def test_calibrate_refuses_a_class_without_new_images(classifier, cause):
    write_digits("site", "test", digits=(0, 1), count=10)
    if cause == "unreadable":
        Path("site/2").mkdir()
        Path("site/2/empty.png").touch()
    elif cause == "seen":
        write_digits("site", "train", digits=(2,), count=10)
    with pytest.raises(WvitError, match="every class, but site has none of '2'"):
        classifier.calibrate("site", "model")
    assert not Path("model").exists()


# explain


def test_heat_map_highlights_the_discriminative_region():
    rng = np.random.default_rng(0)

    def create_image(spot_position):
        pixels = rng.integers(60, 100, (16, 16, 3), dtype=np.uint8)
        if spot_position is not None:
            row, column = spot_position
            pixels[row : row + 4, column : column + 4, 0] = 255
        return Image.fromarray(pixels)

    for index in range(60):
        Path("images", label := ("plain", "spotted")[index % 2]).mkdir(parents=True, exist_ok=True)
        create_image(4 * rng.integers(4, size=2) if index % 2 else None).save(f"images/{label}/{index}.png")
    wvit.fit("images", "model", **OPTIONS | {"size": 16})
    create_image((0, 12)).resize((600, 300), Image.NEAREST).save("wide.png")
    Path("broken.png").touch()
    assert main(["explain", "model", "wide.png", "broken.png", "--out", "maps"]) == 0
    table = pd.read_csv("maps/explanations.csv")
    assert table["label"][0] == "spotted"
    assert "empty" in table["error"][1]
    green = np.array(Image.open(Path("maps", table["heat_map"][0])))[..., 1]  # the spot changes only red
    assert green.shape == (300, 600)
    assert green[:75, 450:].mean() > green[150:, :300].mean() + 50
