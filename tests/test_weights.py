"The pretrained weights that ship with the package."

import json
import re
import shutil
from pathlib import Path

import pytest
import timm
import torch
from skimage import data

import wvit
import wvit.nn
from wvit.files import compute_file_sha256
from wvit.study.evaluators.classification import ClassificationEvaluator
from wvit.study.planning import plan_finetuning
from wvit.study.presets import get_preset
from wvit.study.records import read_record
from wvit.study.store import RunStore, read_manifest

ROOT = Path(__file__).parent.parent
NAME = "wvit_micro_patch4_32"
METHODS = {"dot": "baseline", "wasserstein": "wasserstein"}
IMAGES = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def read_shipped_records(attention):
    "Return the study's single-network records of the shipped weights."
    checksum = compute_file_sha256(ROOT / "weights" / NAME / attention / "weights.safetensors")
    records = map(read_record, (ROOT / "figures/workstation/records").glob("*.json"))
    return [
        r for r in records if len(r.spec["target"]["runs"]) == 1 and r.runs[-1]["weights_sha256"] == checksum
    ]


@pytest.mark.parametrize("attention", METHODS)
def test_shipped_weights_match_seed_0_record(attention):
    evaluation = plan_finetuning(
        get_preset("workstation"), METHODS[attention], "cifar100", ClassificationEvaluator()
    ).evaluations[0]
    record = read_record(ROOT / f"figures/workstation/records/{evaluation.digest}.json")
    assert record in read_shipped_records(attention)
    manifest = json.loads((ROOT / "weights" / NAME / attention / "run.json").read_text())
    assert manifest["weights_sha256"] == record.runs[-1]["weights_sha256"]


@pytest.mark.parametrize(("attention", "title"), [("dot", "plain"), ("wasserstein", "Wasserstein")])
def test_model_card_matches_records(attention, title):
    metrics = {}
    for record in read_shipped_records(attention):
        evaluator = record.spec["evaluator"]
        metrics[evaluator.get("ood_dataset", evaluator["kind"])] = record.metrics
    expected = [metrics["Clean"][metric] for metric in ("accuracy", "nll", "nll_scaled")]
    expected += [metrics[dataset]["auroc"] for dataset in ("cifar10", "svhn")]
    model_card = (ROOT / "weights/model-card.md").read_text(encoding="utf-8")
    line = re.search(rf"^\| `workstation`, {title} .*", model_card, re.M)[0]
    for value, cell in zip(expected, re.findall(r"\| ([\d.]+) ", line), strict=True):
        assert cell == f"{value:.{len(cell.partition('.')[2])}f}"


@pytest.mark.parametrize("create_model", [wvit.create_model, timm.create_model])
@pytest.mark.parametrize("attention", METHODS)
def test_create_model_matches_open_run(create_model, attention):
    model = create_model(NAME, pretrained=True, attention=attention).eval()
    assert torch.equal(model(IMAGES), wvit.open_run(ROOT / "weights" / NAME / attention)(IMAGES))
    image = torch.tensor(data.stereo_motorcycle()[0]).permute(2, 0, 1) / 255
    assert model.pretrained_cfg["label_names"][model(image[None]).argmax()] == "motorcycle"


@pytest.mark.parametrize("num_classes", [0, 3, 100, 1000])
def test_num_classes_override_keeps_encoder(num_classes):
    trained = wvit.create_model(NAME, pretrained=True).eval()
    model = timm.create_model(NAME, pretrained=True, num_classes=num_classes, drop_path_rate=0.1).eval()
    assert torch.equal(model.embed(IMAGES), trained.embed(IMAGES))
    assert model(IMAGES).shape == (2, num_classes or 128)
    assert ("label_names" in model.pretrained_cfg) == (num_classes == 100)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attention": "sinkhorn"}, "sinkhorn attention has no pretrained weights"),
        ({"heads": 2}, "cannot change its heads"),
        ({"img_size": 64}, "cannot change its image_size"),
        ({"in_chans": 1}, "cannot change its in_chans"),
    ],
)
def test_incompatible_architecture_is_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        wvit.create_model(NAME, pretrained=True, **options)


def test_committed_ensemble_matches_record_without_training():
    shutil.copytree(ROOT / "figures/workstation/runs", "store/runs")
    store = RunStore("store")
    (evaluation,) = plan_finetuning(
        get_preset("workstation"), "ensemble", "cifar100", ClassificationEvaluator()
    ).evaluations
    record = read_record(ROOT / f"figures/workstation/records/{evaluation.digest}.json")
    manifests = [read_manifest(store.get_run_directory(run)) for run in evaluation.target.required_runs]
    assert [m["weights_sha256"] for m in manifests] == [run["weights_sha256"] for run in record.runs]
    for member in evaluation.target.runs:
        assert store.load(member)(IMAGES).shape == (2, 100)
