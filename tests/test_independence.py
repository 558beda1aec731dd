"Copies and groups: their detection, and their treatment in splits and in later data."

import io
import shutil
from itertools import chain
from pathlib import Path
from uuid import UUID

import numpy as np
import pandas as pd
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageEnhance
from safetensors.torch import load, save
from scipy.ndimage import gaussian_filter

from wvit.data.decoded_dataset import DecodedDataset, decode_samples
from wvit.data.deduplication import cluster_near_duplicates
from wvit.data.imported import read_imported_split, register_import_directory
from wvit.data.independence import SampleSignatures
from wvit.data.indexing import build_index
from wvit.data.partition import partition_dataset, select_unseen_groups
from wvit.data.samples import ColumnSelection, SampleRecord
from wvit.data.sources import DataError
from wvit.study.dataset_import import import_dataset
from wvit.study.store import RunStore


def create_image(seed):
    "Return a smooth 32-pixel image, which is too small for keypoints."
    coarse = np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((32, 32))


def create_texture(seed):
    noise = gaussian_filter(np.random.default_rng(seed).normal(size=(96, 128, 3)), (3, 3, 0))
    return Image.fromarray((128 + 40 * noise / noise.std()).clip(0, 255).astype(np.uint8))


def crop_randomly(image, seed):
    left, top = np.random.default_rng(seed).uniform(0, 0.15, 2) * image.size
    return image.resize(image.size, box=(left, top, left + 0.85 * image.width, top + 0.85 * image.height))


def save_image(image, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def write_images(*directories, count=12):
    for directory_index, directory in enumerate(directories):
        for index in range(count):
            save_image(create_image(1000 * directory_index + index), f"photos/{directory}/{index}.png")


def decode_source(source="photos", size=16, **columns):
    return decode_samples(build_index(Path(source), ColumnSelection(**columns)).samples, size)


def get_split_names(partition):
    samples = partition.dataset.samples
    return {
        split: {samples[row].name for row in images.indices} for split, images in partition.splits.items()
    }


def list_clusters(dataset):
    "Return the sorted file names of each cluster of more than one image."
    names = pd.Series([sample.name for sample in dataset.samples])
    return sorted(
        sorted(cluster)
        for _, cluster in names.groupby(np.array(dataset.duplicate_cluster_ids))
        if len(cluster) > 1
    )


TRANSFORMS = {
    "resize": lambda image, seed: image.resize((96, 72)),
    "orientation": lambda image, seed: image.transpose(Image.Transpose(seed % 7)),
    "crop": crop_randomly,
    "rotation": lambda image, seed: image.rotate(5 + seed, Image.BILINEAR),
    "combined": lambda image, seed: (
        ImageEnhance.Brightness(crop_randomly(image, seed)).enhance(0.7).transpose(0)
    ),
}


# Detection


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_copies_with_unrelated_names_stay_in_the_fold_of_their_original(transform):
    for seed in range(20):
        save_image(create_texture(seed), f"photos/{seed % 2}/{seed:02}.png")
        save_image(transform(create_texture(seed), seed), f"photos/{seed % 2}/{seed + 50}.jpg")
    dataset = decode_source()
    expected = sorted([f"{seed % 2}/{seed:02}.png", f"{seed % 2}/{seed + 50}.jpg"] for seed in range(20))
    assert list_clusters(dataset) == expected
    names = [sample.name for sample in dataset.samples]
    folds = dict(zip(names, partition_dataset(dataset, cross_validate=True).folds.tolist(), strict=True))
    assert all(folds[original] == folds[copy] for original, copy in expected)


def test_crops_are_clustered_when_each_has_a_mirror_image():
    for seed in range(60):
        crop = crop_randomly(create_texture(seed // 5), seed)
        save_image(crop, f"photos/a/{seed:02}.png")
        save_image(crop.transpose(0), f"photos/a/{seed:02}m.png")
    cluster_ids = np.reshape(decode_source().duplicate_cluster_ids, (12, 10))
    assert (cluster_ids == cluster_ids[:, :1]).all() and len(set(cluster_ids[:, 0])) == 12


@pytest.mark.parametrize(
    "template",
    [
        "IMG-3_png.rf.{hash:032x}.png",
        "IMG-3_png.rf.{hash:032x}_jpg.rf.{hash:032x}.png",
        "cat_original_IMG 3.png_{uuid}.png",
        "IMG 3_aug{hash}.png",
        "IMG 3_augmented_{hash}.png",
        "aug_{hash}_IMG 3.png",
        "IMG 3_flipped_rot{hash}0.png",
        "IMG 3 - Copy ({hash}).png",
    ],
)
@pytest.mark.parametrize("has_original", [False, True])
@pytest.mark.parametrize("source", ["photos", "hub.parquet"])
def test_exporter_file_names_link_copies_within_a_class(template, has_original, source):
    write_images("cat", "dog", count=4)
    names = [f"cat/{template.format(hash=index, uuid=UUID(int=index))}" for index in (1, 2)]
    names += ["cat/IMG 3.png"] * has_original
    for seed, name in enumerate([*names, "dog/IMG 3.png"], 100):
        save_image(create_image(seed), f"photos/{name}")
    paths = sorted(Path("photos").glob("*/*"))
    rows = [
        {"image": {"bytes": path.read_bytes(), "path": path.name}, "label": path.parent.name}
        for path in paths
    ]
    pd.DataFrame(rows).to_parquet("hub.parquet")
    cluster_ids = decode_source(source).duplicate_cluster_ids
    linked = [path for path, id_ in zip(paths, cluster_ids, strict=True) if cluster_ids.count(id_) > 1]
    assert linked == sorted(Path("photos", name) for name in names) and len(set(cluster_ids)) == 10


@pytest.mark.parametrize("template", ["cat_aug_{}", "black_rot_{}", "crop_{}", "cat ({})", "{}/image"])
def test_numbered_file_names_do_not_link_a_class(template):
    for seed in range(8):
        save_image(create_image(seed), f"photos/cat/{template.format(seed)}.png")
    save_image(create_image(8), "photos/dog/a.png")
    assert list_clusters(decode_source()) == []


@pytest.mark.parametrize(("image_count", "sizes"), [(30, range(48, 240, 32)), (12, range(32, 152, 6))])
def test_resized_copies_stay_in_one_split(image_count, sizes):
    for seed in range(image_count):
        for size in sizes:
            save_image(create_image(seed).resize((size, size)), f"photos/{seed % 2}/{seed}-{size}.jpg")
    partition = partition_dataset(decode_source())
    sources = [{name.partition("-")[0] for name in names} for names in get_split_names(partition).values()]
    assert sum(map(len, sources)) == image_count == len(set(partition.dataset.duplicate_cluster_ids))


def test_class_of_one_image_at_many_sizes_stays_in_one_split():
    write_images("cat")
    for size in range(40, 100, 2):
        save_image(create_image(99).resize((size, size)), f"photos/dog/{size}.jpg")
    assert sorted(partition_dataset(decode_source()).count_images().loc["dog"]) == [0, 0, 0, 30]


def test_near_duplicates_are_found_across_leaves():
    rng = np.random.default_rng(0)
    originals = rng.normal(size=(3000, 64)) / 8
    # Point 0 has two clusters of copies, each larger than a leaf. Points 0 to 999 have one copy each.
    centres = (originals[0] + rng.normal(size=(2, 64)) / 80).repeat(700, 0)
    points = np.concatenate(
        [originals, centres + rng.normal(size=(1400, 64)) / 4000, originals[:1000] + 0.005]
    )
    cluster_ids = np.array(cluster_near_duplicates(points, [0] * len(points), range(len(points))))
    assert len(set(cluster_ids[:3000])) == 3000
    assert np.array_equal(cluster_ids[3000:], cluster_ids[[0] * 1400 + list(range(1000))])


def create_microscope_field(seed, shading, cell_count=0):
    rng = np.random.default_rng(seed)
    background = 3 + shading * (2 - (np.mgrid[-1:1:96j, -1:1:96j] ** 2).sum(0))
    image = Image.fromarray(rng.normal(background, 1).clip(0).round().astype(np.uint8))
    for x, y in rng.integers(80, size=(cell_count, 2)).tolist():
        ImageDraw.Draw(image).ellipse((x, y, x + 12, y + 12), fill=200)
    return image


@pytest.mark.parametrize(("shading", "has_splits"), [(0, False), (5, True), (60, False)])
def test_empty_microscope_fields_are_not_copies(shading, has_splits):
    for seed in range(90):
        split = ("test" if seed % 3 == 0 else "train") if has_splits else ""
        image = create_microscope_field(seed, shading, cell_count=0 if seed < 30 else 6)
        save_image(image, Path("photos", split, "empty" if seed < 30 else "cells", f"{seed}.png"))
    enlarged = create_microscope_field(1, shading).resize((192, 192))
    enlarged.save(next(Path("photos").rglob("1.png")).with_name("enlarged.png"))
    partition = partition_dataset(decode_source())
    assert (partition.count_images().loc["empty"] > 0).all()
    assert len(set(partition.dataset.duplicate_cluster_ids)) == 90
    assert partition.duplicates == []


@pytest.mark.parametrize("jitter", [0, 4])
def test_shared_background_does_not_make_copies(jitter):
    rng = np.random.default_rng(0)
    for seed in range(1, 41):
        scene = create_texture(0).rotate(0, translate=tuple(rng.integers(-jitter, jitter + 1, 2).tolist()))
        scene.paste(create_texture(seed).crop((0, 0, 30, 30)), tuple(rng.integers(60, size=2).tolist()))
        save_image(scene, f"photos/{seed % 2}/{seed}.png")
    assert list_clusters(decode_source()) == []


# Splits


def test_duplicates_never_span_splits():
    write_images("train/cat", "train/dog", "test/cat", "test/dog")
    shutil.copy("photos/test/cat/0.png", "photos/train/cat/identical.png")
    Image.open("photos/test/cat/1.png").resize((64, 64)).save("photos/train/cat/resized.jpg", quality=85)
    Image.open("photos/test/cat/2.png").transpose(Image.ROTATE_90).save("photos/train/cat/turned.png")
    Image.open("photos/train/dog/2.png").save("photos/train/cat/mislabelled.bmp")
    for quality in (80, 90, 95):
        Image.open("photos/train/dog/3.png").save(f"photos/train/dog/3-{quality}.jpg", quality=quality)
    partition = partition_dataset(decode_source())
    expected = {"cat/identical.png", "cat/resized.jpg", "cat/turned.png", "cat/mislabelled.bmp", "dog/2.png"}
    assert {sample.name for sample in partition.duplicates} == {f"train/{name}" for name in expected}
    assert len(partition.splits["test"]) == 24
    counts = [sum("train/dog/3" in name for name in names) for names in get_split_names(partition).values()]
    assert sorted(counts) == [0, 0, 0, 4]


def test_exact_duplicates_do_not_count_towards_the_class_minimum():
    write_images("cat", "dog")
    for index in range(3, 12):
        shutil.copy("photos/dog/0.png", f"photos/dog/{index}.png")
    with pytest.raises(DataError, match="'dog' has 3"):
        partition_dataset(decode_source())


def test_splits_do_not_depend_on_file_order():
    write_images("cat", "dog")
    expected = partition_dataset(decode_source()).splits
    for path in list(Path("photos").glob("*/*.png")):
        path.rename(path.with_name(f"z{path.name[::-1]}.png"))
    for name, images in partition_dataset(decode_source()).splits.items():
        assert torch.equal(images.hashes, expected[name].hashes)


def test_splits_do_not_depend_on_the_model_size():
    write_images("cat", "dog", count=20)
    create_image(3).resize((2100, 2100)).save("photos/cat/large.jpg")
    small, large = (get_split_names(partition_dataset(decode_source(size=size))) for size in (16, 128))
    assert small == large


@pytest.mark.parametrize(("train", "test"), [("P1", "P1"), ("P1", "p1"), ("101", "101.0"), ("0101", "101")])
def test_group_in_two_splits_is_refused(train, test):
    write_images("cat", "dog", count=6)
    rows = [
        f"photos/{label}/{index}.png,{label},Q{index},train" for label in ("cat", "dog") for index in range(5)
    ]
    rows += [f"photos/cat/5.png,cat,{train},train", f"photos/dog/5.png,dog,{test},test"]
    Path("labels.csv").write_text("\n".join(["path,label,patient,split", *rows]))
    with pytest.raises(DataError, match=f"Group '{train}'.* occurs in splits 'train' and 'test'"):
        partition_dataset(decode_source("labels.csv"))


def create_grouped_dataset(group_sizes):
    "Return groups of both classes, in which the last image is a copy of the first."
    samples = [
        SampleRecord("", io.BytesIO(), label, group=f"{group}{'.0' * (label == 'b')}")
        for group, size in enumerate(group_sizes)
        for label in "ab" * size
    ]
    signatures = SampleSignatures.from_hashes(torch.arange(len(samples)))
    return DecodedDataset(samples, [], None, signatures, [*range(len(samples) - 1), 0])


@given(st.lists(st.integers(1, 12), min_size=5, max_size=25), st.integers(0, 9))
def test_all_folds_are_used_and_groups_stay_in_one_fold(group_sizes, seed):
    dataset = create_grouped_dataset(group_sizes)
    partition = partition_dataset(dataset, seed, cross_validate=True)
    folds = partition.folds.tolist()
    assert sorted(partition.splits["cross-validation"].indices.tolist()) == list(range(len(folds)))
    assert len(
        {(float(sample.group), fold) for sample, fold in zip(dataset.samples, folds, strict=True)}
    ) == len(group_sizes)
    assert folds[0] == folds[-1]
    assert set(folds) == set(range(min(10, len(group_sizes) - 1)))


@given(st.lists(st.integers(1, 12), min_size=5, max_size=25), st.integers(0, 9))
def test_all_splits_are_used_and_groups_stay_in_one_split(group_sizes, seed):
    dataset = create_grouped_dataset(group_sizes)
    splits = [images.indices.tolist() for images in partition_dataset(dataset, seed).splits.values()]
    assert sorted(chain(*splits)) == list(range(len(dataset.samples))) and len(splits) == 4
    assert sum(len({float(dataset.samples[row].group) for row in rows}) for rows in splits) == len(
        group_sizes
    )


def test_study_import_keeps_mirror_images_in_one_split(monkeypatch):
    monkeypatch.setenv("WVIT_IMPORTED", "[]")
    write_images("cat", "dog", count=20)
    for path in list(Path("photos").glob("*/*")):
        Image.open(path).transpose(Image.FLIP_LEFT_RIGHT).save(path.with_stem(f"x{path.stem}"))
    name = import_dataset(Path("photos"), {}, 32, RunStore(Path("store")))
    register_import_directory(Path("store/data").resolve())
    for split in ("train", "validation", "test"):
        images = read_imported_split(name, split).images().numpy()
        assert {image.tobytes() for image in images} == {image[..., ::-1].tobytes() for image in images}


# Later data


def list_unseen(source, known, **columns):
    "Return the names of the images of `source` that are independent of the saved and reloaded `known`."
    dataset = decode_source(source, **columns)
    groups, excluded = select_unseen_groups(
        dataset, SampleSignatures.from_tensors(load(save(known.to_tensors())))
    )
    assert sum(map(len, groups)) + len(excluded) == len(dataset.samples)
    return sorted(dataset.samples[row].name for row in chain(*groups))


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_later_copies_of_training_images_are_excluded(transform):
    for seed in range(20):
        save_image(create_texture(seed), f"photos/{seed % 2}/{seed}.png")
        save_image(transform(create_texture(seed), seed), f"later/{seed % 2}/{seed + 50}.jpg")
        save_image(create_texture(100 + seed), f"later/{seed % 2}/{seed}.png")
    assert list_unseen("later", decode_source().signatures) == sorted(
        f"{seed % 2}/{seed}.png" for seed in range(20)
    )


def test_later_images_of_training_groups_are_excluded():
    write_images(
        *(
            f"{label}/{label_id}{index}"
            for label_id, label in enumerate(["oak", "elm"])
            for index in range(5)
        ),
        count=1,
    )
    known = decode_source().signatures
    for seed, name in enumerate(["oak/01/a.png", "elm/77/b.png"], 50):
        save_image(create_image(seed), f"later/{name}")
    Path("later.csv").write_text("path,label,patient\nlater/oak/01/a.png,oak,78\nlater/elm/77/b.png,elm,11.0")
    assert list_unseen("later", known) == ["elm/77/b.png"]
    assert list_unseen("later.csv", known) == ["later/oak/01/a.png"]
    assert len(list_unseen("later", known, group="none")) == 2


def test_later_exports_of_training_sources_are_excluded_by_name():
    for seed in range(6):
        save_image(create_image(seed), f"photos/cat/{seed}_jpg.rf.{seed:032x}.jpg")
    for seed in (5, 6):
        save_image(create_image(100 + seed), f"later/cat/{seed}_jpg.rf.{'f' * 32}.jpg")
    assert list_unseen("later", decode_source().signatures) == [f"cat/6_jpg.rf.{'f' * 32}.jpg"]


def test_content_hashes_alone_exclude_identical_images():
    write_images("cat", "dog", count=2)
    dataset = decode_source()
    known = SampleSignatures.from_tensors({"content_hashes": dataset.hashes[:1]})
    assert list_unseen("photos", known) == ["cat/1.png", "dog/0.png", "dog/1.png"]
    assert list_unseen("photos", known.concatenate(dataset.signatures.select([3]))) == [
        "cat/1.png",
        "dog/0.png",
    ]
    assert len(list_unseen("photos", known.select([]))) == 4


def test_signatures_contain_no_names_and_are_validated():
    for seed in range(10):
        save_image(create_texture(seed), f"photos/melanoma{seed % 2}/jane-doe{seed}/biopsy_aug1.png")
    tensors = decode_source().signatures.to_tensors()
    assert tensors["group_hashes"].all() and sum(tensor.nbytes for tensor in tensors.values()) < 10 * 1500
    assert not any(word in save(tensors) for word in (b"melanoma", b"jane", b"biopsy"))
    with pytest.raises(ValueError, match="'keypoints'"):
        SampleSignatures.from_tensors(tensors | {"keypoints": tensors["keypoints"][1:]})


# High bit depth


@pytest.mark.parametrize(
    ("dtype", "scale", "offset"), [("uint16", 4095, 0), ("int16", 4095, -1024), ("float32", 300, 0)]
)
def test_high_bit_depth_gives_the_pixels_and_fingerprints_of_8_bits(dtype, scale, offset):
    write_images("cat", "dog", count=30)
    extremes = np.uint8([[0, 255]]).repeat(16, 1).repeat(32, 0)
    Image.fromarray(extremes).convert("RGB").save("photos/cat/extremes.png")
    for path in Path("photos").glob("*/*.png"):
        (output_path := Path("tiffs", *path.parts[1:])).parent.mkdir(parents=True, exist_ok=True)
        values = np.array(Image.open(path)) / 255 * scale + offset
        tifffile.imwrite(output_path.with_suffix(".tif"), values.astype(dtype), photometric="rgb")
    tifffile.imwrite("tiffs/cat/0-outlier.tif", np.full((32, 32), 32_000 if offset else 65_000, dtype))
    expected, dataset = decode_source("photos", 32), decode_source("tiffs", 32)
    assert list(dataset.intensity_ranges.values()) == [(offset, offset + scale)]
    assert [sample.name for sample in dataset.skipped] == ["cat/0-outlier.tif"]
    assert (expected.pixels[torch.arange(61)] - dataset.pixels[torch.arange(61)]).abs().max() < 0.002
    assert torch.allclose(expected.signatures.fingerprints, dataset.signatures.fingerprints, atol=0.005)
