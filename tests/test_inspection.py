"`--normal-class`: the bound on passed defects, the decisions, the report's trade-offs and the patch head."

import html
import json
import re
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from classifier_inputs import get_labels, register_backbone, write_digits
from PIL import Image
from test_report_estimates import CLASSES, assess, fit_and_sample

import wvit
from wvit.classifier import training
from wvit.classifier.diagnostics import iter_warnings
from wvit.classifier.explain import compute_heat_map
from wvit.classifier.model import compute_outputs
from wvit.classifier.patch_head import select_heads, train_patch_heads
from wvit.classifier.rejection import DECISIONS, HeldOutOutputs, RejectionPolicy, RejectionTargets
from wvit.cli import main
from wvit.errors import WvitError

OPTIONS = {"backbone": "wvit_test_vit", "size": 8}
TARGETS = RejectionTargets(normal_class="a")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    "A directory with the images `old` and `new`, a `model` whose normal class is 0, and a `plain` one."
    root = tmp_path_factory.mktemp("inspection")
    register_backbone("wvit_test_vit", root)
    write_digits(root / "old", digits=[0], count=80)
    write_digits(root / "old", digits=[1, 2], count=20)
    write_digits(root / "old", digits=[3], count=5)
    write_digits(root / "new", "test", digits=[0, 1, 2, 3])
    wvit.fit(root / "old", root / "model", normal_class="0", **OPTIONS)
    wvit.fit(root / "old", root / "plain", **OPTIONS)
    return root


# The guarantee


def sample_groups(group_count, group_sizes):
    "Return outputs for groups of near-identical images, of which every second is one of three defects."
    group_labels = torch.randint(1, 4, (group_count,)) * (torch.arange(group_count) % 2)
    logits = torch.randn(group_count, 4) + 1.5 * torch.eye(4)[group_labels] + torch.tensor([1.5, 0, 0, 0])
    # Defects that are easy to detect have more images, so counting images would break the bound.
    is_easy = logits[:, 1:].amax(1) - logits[:, 0] > 0
    groups = torch.arange(group_count).repeat_interleave(torch.tensor(group_sizes)[is_easy.long()])
    n = len(groups)
    logits = logits[groups] + 0.05 * torch.randn(n, 4)
    return HeldOutOutputs(
        logits[None], torch.zeros(n), torch.zeros(n, 6), group_labels[groups], groups, groups % 10
    )


def measure_miss_rate(group_sizes, ignore_groups=False):
    "Return the mean miss rate of 150 policies, each calibrated on 19 defective and 19 normal groups."
    torch.manual_seed(0)
    tuning, test, miss_rates = sample_groups(200, (1, 1)), sample_groups(4000, (1, 1)), []
    for _ in range(150):
        conformal = sample_groups(38, group_sizes)
        if ignore_groups:
            conformal = replace(conformal, groups=torch.arange(len(conformal.groups)))
        policy = RejectionPolicy.fit({"tuning": tuning, "conformal": conformal}, TARGETS, classes=CLASSES)
        miss_rates.append((policy(test).decision[test.labels > 0] == DECISIONS.index("pass")).double().mean())
    return torch.stack(miss_rates).mean()


@pytest.mark.parametrize("group_sizes", [(1, 1), (2, 10)])
def test_mean_miss_rate_is_bounded_and_the_bound_is_nearly_attained(group_sizes):
    assert 0.035 < measure_miss_rate(group_sizes) < 0.05 + 0.007  # two standard errors of the simulation


def test_miss_rate_exceeds_the_bound_if_groups_are_ignored():
    assert measure_miss_rate((2, 10), ignore_groups=True) > 0.07


def fit_inspection(class_counts, separation, targets=TARGETS, **options):
    policy, outputs = fit_and_sample(class_counts, separation, **options)
    return RejectionPolicy.fit(policy.splits, targets, classes=CLASSES), outputs


@pytest.mark.parametrize(("defects_per_class", "group_size"), [(7, 1), (7, 4), (30, 1)])
def test_report_estimates_the_pass_and_miss_rates_on_new_images(defects_per_class, group_size):
    torch.manual_seed(0)
    reported, actual = [], []
    for _ in range(15):
        policy, outputs = fit_inspection([100] + 3 * [defects_per_class], 2.2, group_size=group_size)
        for rows, assessment in [(reported, assess(policy)), (actual, assess(policy, outputs))]:
            rows.append({name: rate.value for name, rate in assessment.rates.items()})
    reported, actual = pd.DataFrame(reported).mean(), pd.DataFrame(actual).mean()
    assert actual["defects passed"] < 0.06 and actual["normal failed"] < 0.1  # with cross-conformal p-values
    assert actual["normal passed"] > 0.3
    assert abs(reported["normal passed"] - actual["normal passed"]) < 0.05
    assert abs(reported["defects passed"] - actual["defects passed"]) < 0.02


def test_clear_defects_do_not_pass_although_the_bound_allows_it():
    torch.manual_seed(0)
    policy, outputs = fit_inspection([100, 30, 30, 30], separation=12)
    rates = assess(policy, outputs).rates
    assert rates["defects passed"].value == 0
    assert min(rates["normal passed"].value, rates["defects failed"].value) > 0.8


def test_ood_image_never_passes():
    torch.manual_seed(0)
    policy, outputs = fit_inspection([100, 30, 30, 30], separation=4)
    assert (policy(outputs).decision == DECISIONS.index("pass")).sum() > 150
    for score in (1e6, torch.nan):
        decision = policy(replace(outputs, ood_scores=torch.full((1000,), score))).decision
        assert (decision == DECISIONS.index("refer")).all()


# Warnings


def test_dominant_class_is_suggested_with_the_rates_that_it_gives():
    torch.manual_seed(0)
    policy, _ = fit_and_sample([200, 20, 20, 5], separation=3)
    *_, warning = iter_warnings(assess(policy))
    miss_rate = re.search(r"calibrate --normal-class a --max-miss-rate ([\d.]+) ", warning)[1]
    targets = RejectionTargets(normal_class="a", max_miss_rate=miss_rate)
    rates = assess(RejectionPolicy.fit(policy.splits, targets, classes=CLASSES)).rates
    assert f"passes {rates['normal passed'].value:.1%} of the normal images" in warning
    assert f"and refers {rates['referred'].value:.1%}." in warning


@pytest.mark.parametrize(("class_counts", "separation"), [([200, 20, 20, 5], 0), ([60, 60, 60, 5], 3)])
def test_normal_class_is_not_suggested_if_it_fails_or_no_class_dominates(class_counts, separation):
    torch.manual_seed(0)
    *_, warning = iter_warnings(assess(fit_and_sample(class_counts, separation)[0]))
    assert warning.startswith("The model refers") and "--normal-class" not in warning


def test_too_few_defect_groups_warn_and_the_advice_works():
    torch.manual_seed(0)
    policy, outputs = fit_inspection([100, 4, 4, 4], separation=4, group_size=5)
    *_, warning = iter_warnings(assess(policy))
    assert "needs 19 independent" in warning and "there are 12" in warning
    assert assess(policy, outputs).rates["normal passed"].value == 0
    targets = TARGETS.with_overrides({"max_miss_rate": re.findall(r"--max-miss-rate ([\d.]+)", warning)[-1]})
    assert (
        assess(RejectionPolicy.fit(policy.splits, targets, classes=CLASSES), outputs)
        .rates["normal passed"]
        .value
        > 0.7
    )


def test_distribution_shift_warns_of_the_miss_rate():
    torch.manual_seed(0)
    policy, shifted = fit_inspection([200, 50, 50, 50], separation=3, new_separation=1.2)
    warnings = "\n".join(iter_warnings(assess(policy, shifted)))
    assert "The miss rate exceeds the target of 5%" in warnings
    assert "only for all defect classes together, and 'b' has" in warnings


# The commands


def test_decisions_agree_between_predict_evaluate_and_the_command(root, capsys):
    classifier = wvit.load(root / "model")
    table = classifier.predict(root / "new")
    assert set(table["decision"]) == set(DECISIONS)
    assert table["refer"].equals(table["decision"] == "refer")
    passed = (table["decision"] == "pass").groupby(get_labels(table)).mean()
    assert passed["0"] > 0.7 and passed.drop("0").mean() < 0.05  # although the class 3 has five images
    metrics = classifier.evaluate(root / "new").query("metric == 'passed'").set_index("class")
    assert metrics["value"].to_dict() == pytest.approx(passed.to_dict())
    assert (metrics["high"] > metrics["value"]).all()

    Image.new("L", (8, 8), 255).save("blank.png")
    Path("broken.png").write_text("404")
    main(["predict", str(root / "model"), str(root / "new"), "blank.png", "broken.png", "--out", "out.csv"])
    assert pd.read_csv("out.csv")["decision"].tolist() == [*table["decision"], "refer", "refer"]
    assert f"{(table['decision'] == 'pass').sum()} passed" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["plain", "model"])
def test_report_commands_give_the_rates_of_their_rows(root, name):
    classifier = wvit.load(root / name)
    assert ("decision" in classifier.columns) == (name == "model")
    rows = re.findall(r"<tr>(<td>.*\n)<td><code>wvit (.*?)</code>", classifier.report)
    assert len(rows) == 6 and len({cells for cells, _ in rows}) > 1
    for index, (cells, command) in enumerate(rows[1::4]):
        main(
            shlex.split(
                html.unescape(command)
                .replace("NEW_MODEL", f"new{index}")
                .replace("MODEL", shlex.quote(str(root / name)))
            )
        )
        assert f"{cells}<td><code>wvit {command}</code><small>this model" in wvit.load(f"new{index}").report


def test_calibrate_adds_a_normal_class_with_or_without_images(root):
    classifier = wvit.load(root / "plain")
    assert classifier.predict(root / "new")["refer"].mean() > 0.6  # the class 3 is in every set
    for name, labelled in {"stored": None, "site": root / "new"}.items():
        calibrated = classifier.calibrate(labelled, name, normal_class="0", max_miss_rate=0.1)
        table = wvit.load(name).predict(root / "new")
        assert table.equals(calibrated.predict(root / "new"))
        assert table["refer"].mean() < 0.4
        assert calibrated.calibrate(risk=0.1).policy.targets.max_miss_rate == 0.1


def test_finetuned_model_has_decisions(root):
    classifier = wvit.fit(
        root / "old", backbone="none", size=8, epochs=3, normal_class="0", max_miss_rate=0.2
    )
    table = classifier.predict(root / "new")
    assert set(table["label"][table["decision"] == "pass"]) == {"0"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"normal_class": "good"}, "Unknown --normal-class 'good'. Choose from: 0, 1, 2, 3"),
        ({"max_miss_rate": 0.1}, "--max-miss-rate needs --normal-class"),
        ({"normal_class": "0", "max_miss_rate": 5}, "max_miss_rate=5"),
    ],
)
def test_invalid_targets_are_refused(root, options, message):
    with pytest.raises(WvitError, match=message):
        wvit.fit(root / "old", "model", **options, **OPTIONS)
    with pytest.raises(WvitError, match=message):
        wvit.load(root / "plain").calibrate(None, "model", **options)
    assert not Path("model").exists()


def test_load_refuses_an_edited_normal_class(root):
    wvit.load(root / "model").save("model")
    content = json.loads(Path("model/model.json").read_text())
    content["targets"]["normal_class"] = "1"
    Path("model/model.json").write_text(json.dumps(content))
    with pytest.raises(WvitError, match="does not describe"):
        wvit.load("model")


# The patch head


def write_plates(directory, seed, normal_count, defect_count):
    "Write noisy images, and return the position of the red patch in each defective one, by path."
    rng, positions = np.random.default_rng(seed), {}
    for label, count in {"good": normal_count, "spot": defect_count}.items():
        Path(directory, label).mkdir(parents=True)
        for index in range(count):
            path = Path(directory, label, f"plate{seed}x{index}.png")
            pixels = rng.integers(40, 200, (32, 32, 3), np.uint8)
            if label == "spot":
                row, column = positions[str(path)] = rng.integers(8, size=2).tolist()
                pixels[4 * row : 4 * row + 4, 4 * column : 4 * column + 4] = (255, 0, 0)
            Image.fromarray(pixels).save(path)
    return positions


@pytest.mark.slow
@pytest.mark.parametrize("max_token_bytes", [2**30, 40 * 64 * 96 * 2])  # all 70 images, or 40
def test_patch_head_detects_and_locates_a_small_defect(root, monkeypatch, max_token_bytes):
    monkeypatch.setattr(training, "MAX_TOKEN_BYTES", max_token_bytes)
    train_patch_heads, image_counts = training.train_patch_heads, []

    def record_image_counts(tokens, labels, *arguments):
        image_counts.extend(labels.bincount().tolist())
        return train_patch_heads(tokens, labels, *arguments)

    monkeypatch.setattr(training, "train_patch_heads", record_image_counts)
    write_plates("old", 0, 50, 20)
    positions = write_plates("new", 1, 20, 10)
    fitted = wvit.fit("old", "model", backbone="wvit_test_vit", size=32, normal_class="good")
    assert image_counts == ([50, 20] if max_token_bytes == 2**30 else [20, 20])
    table = wvit.load("model").explain("new")
    assert table.drop(columns="heat_map").equals(fitted.predict("new"))
    assert table["label"].equals(get_labels(table)) and table["heat_map"].notna().all()
    for path, position in positions.items():
        heat_map = compute_heat_map(fitted.predictor, wvit.read_image(path), 1)
        assert [index // 4 for index in divmod(int(heat_map.argmax()), 32)] == position

    # A stored logit is that of the saved head that was not trained on the image.
    held_out = fitted.policy.splits["cross-validation"]
    images = torch.stack([wvit.read_image(path).half().float() for path in Path("old").glob("*/*")])
    outputs = compute_outputs(fitted.predictor, images)[0]
    rows = torch.cdist(held_out.pixel_statistics, outputs.pixel_statistics).argmin(1)
    expected = held_out.logits[0].log_softmax(1)
    torch.testing.assert_close(outputs.logits[held_out.folds, rows], expected, atol=0.05, rtol=0.01)


def test_patch_head_does_not_depend_on_the_labels_of_its_fold():
    folds, weights = torch.arange(40) // 20, []
    for labels in (torch.arange(40) % 2, (torch.arange(40) % 2).where(folds == 1, 0)):
        torch.manual_seed(0)
        heads = train_patch_heads(torch.randn(40, 4, 8), labels, folds[:, None] != torch.arange(2), 2, 0)
        weights.append(heads.patch_weights)
    assert torch.equal(weights[0][:, 0], weights[1][:, 0])
    assert not torch.allclose(weights[0][:, 1], weights[1][:, 1])


def test_head_selection_does_not_depend_on_the_labels_of_its_fold():
    torch.manual_seed(0)
    labels, folds = torch.arange(60) % 2, torch.arange(60) // 20
    logits = torch.randn(2, 60, 2) + torch.eye(2)[labels]
    first, second = (select_heads(logits, y, folds)[1] for y in (labels, labels.where(folds > 0, 1 - labels)))
    assert torch.equal(first[:20], second[:20]) and not torch.allclose(first[20:], second[20:])
