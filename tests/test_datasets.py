"Named datasets and validation splits."

import io
import json
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from wvit.data.images import ImageSet
from wvit.data.sources import HUB_DATASETS, DataError, HubDataset, load_images
from wvit.data.splits import split
from wvit.study.evaluators.classification import OODEvaluator

TOY = HubDataset("toy/toy", "plain", "img", "label", (4, 4, 3), 2, {"test": 6})


@pytest.fixture
def path(monkeypatch):
    "Register a six-image dataset named `toy`, and return the path of its test file."
    monkeypatch.setitem(HUB_DATASETS, "toy", TOY)
    return Path(os.environ["WVIT_DATA"]) / "toy" / TOY.get_file_path("test")


def write_parquet(path, row_count=6, size=4, column="label", classes=("dark", "light"), label=1, image=None):
    cells = []
    for row in range(row_count):
        Image.new("RGB", (size, size), (row, 0, 255)).save(png := io.BytesIO(), "PNG")
        cells.append({"bytes": image or png.getvalue(), "path": None})
    metadata = {"huggingface": json.dumps({"info": {"features": {column: {"names": classes}}}})}
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"img": cells, column: [label] * row_count}, metadata=metadata), path)


def test_hub_file_is_loaded(path):
    write_parquet(path)
    images = load_images("toy", "test")
    assert images.classes == ("dark", "light")
    assert (255 * images.images()[5, :, 0, 0]).round().tolist() == [5, 0, 255]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"row_count": 5}, "5 images instead of 6"),
        ({"size": 3}, "image 0 has shape"),
        ({"column": "fine_label"}, "no column label"),
        ({"classes": ("a", "b", "c")}, "3 classes instead of 2"),
        ({"label": -1}, "labels from 0 to 1"),
        ({"image": b"not an image"}, "cannot identify"),
    ],
)
def test_invalid_file_error_has_path(path, options, message):
    write_parquet(path, **options)
    with pytest.raises(DataError, match=message) as error:
        load_images("toy", "test")
    assert str(path) in str(error.value)


@pytest.mark.parametrize("kept_fraction", [0, 0.5])
def test_truncated_file_error_has_path(path, kept_fraction):
    write_parquet(path)
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    with pytest.raises(DataError, match="damaged") as error:
        load_images("toy", "test")
    assert str(path) in str(error.value)


def test_missing_file_error_has_path_and_url(path):
    with pytest.raises(DataError, match=r"huggingface\.co/datasets/toy/toy") as error:
        load_images("toy", "test")
    assert str(path) in str(error.value)


def test_hub_cache_is_used_without_local_file(path):
    repository, commit = Path(os.environ["HF_HUB_CACHE"]) / "datasets--toy--toy", "0" * 40
    write_parquet(repository / "snapshots" / commit / TOY.get_file_path("test"))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    assert len(load_images("toy", "test")) == 6


def test_partial_file_is_rejected_for_full_evaluation(path, monkeypatch):
    monkeypatch.setitem(HUB_DATASETS, "toy", HubDataset(**vars(TOY) | {"may_be_partial": True}))
    write_parquet(path, row_count=4)
    assert len(OODEvaluator(ood_dataset="toy", max_ood_images=3).load_ood_images()) == 3
    with pytest.raises(DataError, match="holds 4 images, but 6 are required"):
        OODEvaluator(ood_dataset="toy").load_ood_images()


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 2)), min_size=1, max_size=60), st.data())
def test_split_is_order_invariant_and_keeps_duplicates_together(examples, data):
    def make_image_set(pairs):
        gray_levels, labels = zip(*pairs, strict=True)
        return ImageSet.from_pixels("toy", np.array(gray_levels, np.uint8).reshape(-1, 1, 1), labels, "abc")

    count = data.draw(st.integers(0, len(examples)))
    remainder, sample = split(make_image_set(examples), count)
    _, permuted_sample = split(make_image_set(data.draw(st.permutations(examples))), count)
    assert len(remainder) + len(sample) == len(examples)
    assert len(sample) >= count
    assert not torch.isin(remainder.hashes, sample.hashes).any()
    assert torch.equal(sample.hashes, permuted_sample.hashes)
    assert torch.equal(sample.labels, permuted_sample.labels)
