import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from wvit.data import shift_cache
from wvit.data.corruptions import CORRUPTIONS, PAPER_CORRUPTIONS, corrupt_image
from wvit.data.perturbations import PERTURBATIONS, perturb_image
from wvit.data.sources import DataError, load_images
from wvit.study.evaluators.classification import CorruptionEvaluator, PerturbationEvaluator
from wvit.study.presets import get_preset

IMAGE = np.random.default_rng(0).integers(256, size=(40, 33, 3), dtype=np.uint8)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", CORRUPTIONS)
def test_corruption_is_seeded_and_accepts_non_square_and_constant_images(name):
    first, second = (corrupt_image(IMAGE, name, np.random.default_rng(1)) for _ in range(2))
    assert first.shape == (5, 40, 33, 3)
    assert (first == second).all()
    assert (first[4] != IMAGE).any()
    for constant in (0, 255):
        assert corrupt_image(np.full_like(IMAGE, constant), name, np.random.default_rng(1)).dtype == np.uint8


@pytest.mark.parametrize("name", PERTURBATIONS)
def test_perturbation_frame_count_matches_benchmark(name):
    frames = perturb_image(IMAGE, name, np.random.default_rng(1))
    assert frames.shape == ({"motion_blur": 21, "translate": 16}.get(name, 31), 40, 33, 3)
    assert (frames[0] != frames[len(frames) // 2]).any()


def test_paper_corruptions_exclude_only_fog():
    assert (len(CORRUPTIONS), set(CORRUPTIONS) - set(PAPER_CORRUPTIONS)) == (19, {"fog"})


def test_generated_shift_is_cached_and_uses_constant_memory(tmp_path):
    digits, peaks = load_images("digits", "test"), []
    for image_count in (2, 20, 200):  # the first is a warm-up
        tracemalloc.start()
        sequences = shift_cache.load_generated_shift(
            digits.select(slice(image_count)), "P", "gaussian_noise", tmp_path
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1] < sequences.nbytes / 4
    modified_time = Path(sequences.filename).stat().st_mtime_ns
    reloaded = shift_cache.load_generated_shift(digits.select(slice(200)), "P", "gaussian_noise", tmp_path)
    assert Path(reloaded.filename).stat().st_mtime_ns == modified_time


def create_sparse_file(family, name, shape):
    "Create an all-zero sparse file at an official file's path, and return its memory map."
    path = Path(os.environ["WVIT_DATA"]) / f"CIFAR-10-{family}" / f"{name}.npy"
    path.parent.mkdir(parents=True, exist_ok=True)
    return np.lib.format.open_memmap(path, "w+", np.uint8, shape)


def test_official_severities_are_consecutive_blocks():
    pixels = create_sparse_file("C", "snow", (50_000, 32, 32, 3))
    pixels[30_007] = 9
    pixels.flush()
    versions = shift_cache.load_official_shift("cifar10", "C", "snow")
    assert isinstance(versions, np.memmap)
    assert versions[7, :, 0, 0, 0].tolist() == [0, 0, 0, 9, 0]


def test_official_frame_count_is_read_from_file():
    create_sparse_file("P", "tilt", (10_000, 3, 32, 32, 3))
    assert shift_cache.load_official_shift("cifar10", "P", "tilt").shape[:2] == (10_000, 3)


def test_official_files_are_preferred_only_for_test_split():
    preset = get_preset("laptop")
    generated = CorruptionEvaluator.from_preset(preset, "cifar10")
    create_sparse_file("C", "snow", (50_000, 32, 32, 3))
    official = CorruptionEvaluator.from_preset(preset, "cifar10")
    assert (generated.source, official.source) == ("generated", "official")
    assert official.digest != generated.digest
    validation_preset = preset.with_overrides({"split": "validation"})
    assert CorruptionEvaluator.from_preset(validation_preset, "cifar10").source == "generated"
    assert CorruptionEvaluator.from_preset(preset, "cifar100").source == "generated"
    assert PerturbationEvaluator.from_preset(preset, "cifar10").source == "generated"


def test_invalid_official_file_error_names_file():
    create_sparse_file("C", "snow", (10_000, 32, 32, 3))
    create_sparse_file("C", "labels", (50_000,))
    os.truncate(create_sparse_file("C", "fog", (50_000, 32, 32, 3)).filename, 1000)
    for name in ("snow", "fog", "frost"):
        with pytest.raises(DataError, match=rf"{name}\.npy"):
            shift_cache.load_official_shift("cifar10", "C", name)
    with pytest.raises(DataError, match=r"labels\.npy"):
        shift_cache.load_official_labels("cifar10")
