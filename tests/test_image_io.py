"Image decoding: formats, orientation, color management, bit depths and rejected inputs."

import io
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
import pyvips
import tifffile
import torch
from PIL import Image, ImageCms, ImageOps
from skimage.data import astronaut
from torch.testing import assert_close

import wvit
from wvit.data.image_io import (
    ImageDecodeError,
    read_in_parallel,
    read_pixel_array,
    read_square_image,
    resize_to_square,
    to_channels_first,
)
from wvit.data.imagenet import read_imagenet
from wvit.data.intensity_range import ValueRange, estimate_intensity_ranges

ORANGE = Image.new("RGB", (6, 4), (255, 128, 0))
PIXELS = astronaut()[:70, 150:250]
PIXELS_16_BIT = 257 * PIXELS.astype(np.uint16)
PLANES_16_BIT = PIXELS_16_BIT.transpose(2, 0, 1)
PHOTO = Image.fromarray(PIXELS)
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
P3_PROFILE = (
    pyvips.Image.black(1, 1, bands=3).icc_transform("p3", input_profile="srgb").get("icc-profile-data")
)


def read_levels(path):
    "Return the image at `path` as floats in [0, 255], of shape (height, width, 3)."
    return 255 * wvit.read_image(path).permute(1, 2, 0).numpy()


def make_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def make_linear_profile():
    "Return the sRGB profile with a gamma of 1 in the tone curve that its channels share."
    offset = SRGB_PROFILE.index(b"para")
    return (
        SRGB_PROFILE[:offset] + b"para" + bytes(8) + struct.pack(">I", 1 << 16) + SRGB_PROFILE[offset + 16 :]
    )


@pytest.mark.parametrize("name", ["a.jpg", "b.PNG", "c.tiff", "d.WebP", "é猫.bmp"])
def test_formats_decode_to_same_color(name):
    ORANGE.save(name, **({} if name == "c.tiff" else {"quality": 100, "lossless": True}))
    expected = torch.tensor([1, 0.5, 0]).view(3, 1, 1).expand(3, 4, 6)
    assert_close(wvit.read_image(name), expected, atol=0.01, rtol=0)


def test_read_image_expands_home_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    ORANGE.save("~draft.png")
    assert wvit.read_image("~/~draft.png").shape == wvit.read_image("~draft.png").shape == (3, 4, 6)


@pytest.mark.parametrize(
    ("image", "name", "options", "expected"),
    [
        (Image.new("1", (2, 2), 1), "a.png", {}, [1, 1, 1]),
        (Image.new("L", (2, 2), 51), "a.png", {}, [0.2] * 3),
        (Image.new("LA", (2, 2), (0, 51)), "a.png", {}, [0.8] * 3),
        (ORANGE.quantize(), "a.png", {}, [1, 0.5, 0]),
        (ORANGE.quantize(), "a.png", {"transparency": 0}, [1, 1, 1]),
        (Image.new("CMYK", (2, 2), (0, 255, 255, 0)), "a.jpg", {}, [1, 0, 0]),
        (Image.new("I;16B", (2, 2), 0x8080), "a.tif", {}, [0.5] * 3),
        (Image.new("F", (2, 2), 0.25), "a.tif", {}, [0.25] * 3),
    ],
)
def test_color_modes_convert_to_rgb(image, name, options, expected):
    image.save(name, **options)
    assert wvit.read_image(name)[:, 0, 0].tolist() == pytest.approx(expected, abs=0.01)
    assert read_square_image(name, 5)[:, 2, 2].tolist() == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        *((mode, "png") for mode in ("1", "L", "LA", "P", "RGB", "RGBA")),
        *((mode, "jpg") for mode in ("L", "RGB", "CMYK")),
        *((mode, "tif") for mode in ("1", "LA", "P", "RGBA", "CMYK", "LAB", "YCbCr")),
        *((mode, suffix) for mode in ("RGB", "RGBA") for suffix in ("webp", "bmp", "gif", "tga")),
    ],
)
def test_8_bit_pixels_equal_pillow(mode, suffix):
    "Models of release 0.1 were trained on Pillow's pixels. An sRGB profile must not change them."
    image = PHOTO.convert(mode)
    if mode in ("LA", "RGBA"):
        image.putalpha(PHOTO.convert("L"))
    image.save(name := f"a.{suffix}", icc_profile=SRGB_PROFILE if mode.startswith("RGB") else None)
    reference = image if mode == "YCbCr" else Image.open(name)
    rgba = (reference if reference.has_transparency_data else reference.convert("RGB")).convert("RGBA")
    expected = np.array(Image.alpha_composite(Image.new("RGBA", rgba.size, "white"), rgba))[..., :3]
    assert np.array_equal(read_levels(name).round(), expected)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "avif", "heic"])
def test_exif_orientation_is_applied_once(suffix):
    pillow_heif.register_heif_opener()
    options = {} if suffix in ("png", "tif") else {"quality": 100, "speed": 10}
    for orientation in range(1, 9):
        PHOTO.save(name := f"a.{suffix}", exif=make_exif(orientation).tobytes(), **options)
        PHOTO.save("reference.png", exif=make_exif(orientation))
        expected = np.array(ImageOps.exif_transpose(Image.open("reference.png")))
        assert np.abs(read_levels(name) - expected).mean() < 2.5


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp", "a.heic"])
def test_icc_profile_is_converted_to_srgb(name):
    pillow_heif.register_heif_opener()
    options = {"a.webp": {"lossless": True}, "a.heic": {"quality": -1, "chroma": 444}}.get(name, {})
    cases = [(make_linear_profile(), (55,) * 3, (128,) * 3), (P3_PROFILE, (200, 50, 50), (218, 24, 40))]
    for profile, stored, expected in cases:
        Image.new("RGB", (16, 16), stored).save(name, icc_profile=profile, **options)
        assert read_levels(name)[0, 0].tolist() == pytest.approx(expected, abs=3)


def test_malformed_metadata_is_ignored():
    for profile in (SRGB_PROFILE + bytes(1_200_000), SRGB_PROFILE[:200]):
        PHOTO.save("a.png", icc_profile=profile)
        assert np.array_equal(read_levels("a.png").round(), PIXELS)

    orientation_tag = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0)
    resolution_tag = struct.pack("<HHII", 0x011A, 10, 1, 38)  # its value is -1/0
    header = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2)
    exif = header + orientation_tag + resolution_tag + struct.pack("<Iii", 0, -1, 0)
    PHOTO.save("a.jpg", exif=exif, quality=100, subsampling=0)
    assert np.abs(read_levels("a.jpg") - np.rot90(PIXELS, -1)).mean() < 1


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_12_bit_rgb_keeps_all_levels(suffix):
    ramp = np.arange(4096, dtype=np.uint16).reshape(64, 64, 1).repeat(3, 2)
    pyvips.Image.new_from_array(ramp, interpretation="rgb16").write_to_file(name := f"a.{suffix}")
    assert len(wvit.read_image(name).unique()) == 4096


def test_large_jpeg_decodes_at_reduced_scale():
    PHOTO.resize((3001, 2101)).save("a.jpg", exif=make_exif(6))
    assert read_pixel_array("a.jpg", shrink=True).shape == (1500, 1050, 3)
    difference = read_square_image("a.jpg", 128) - read_square_image("a.jpg", 128, shrink=False)
    assert 255 * difference.abs().mean() < 0.5


@pytest.mark.parametrize(
    ("samples", "options", "expected"),
    [
        (np.uint16([0, 16384, 49152, 65535]), {"photometric": "miniswhite"}, [1, 0.75, 0.25, 0]),
        (np.int16([-32768, -16384, 16384, 32767]), {"photometric": "miniswhite"}, [1, 0.75, 0.25, 0]),
        (np.float32([0, 0.25, 0.75, 1]), {"photometric": "miniswhite"}, [1, 0.75, 0.25, 0]),
        (np.uint8([0, 1, 2, 3]), {"bitspersample": 2, "photometric": "miniswhite"}, [1, 2 / 3, 1 / 3, 0]),
        (np.int8([-128, -1, 0, 127]), {}, [0, 127 / 255, 128 / 255, 1]),
        (np.int16([-32768, -16384, 0, 32767]), {}, [0, 0.25, 0.5, 1]),
        (np.uint16([0, 1024, 2048, 4095]), {"bitspersample": 12}, [0, 0.25, 0.5, 1]),
        (np.float64([0, 0.25, 0.5, 1]), {}, [0, 0.25, 0.5, 1]),
    ],
)
def test_gray_tiff_sample_formats(samples, options, expected):
    tifffile.imwrite("a.tif", samples[None], **options)
    assert wvit.read_image("a.tif")[0, 0].tolist() == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize(
    ("samples", "options"),
    [
        (PLANES_16_BIT, {"photometric": "rgb", "planarconfig": "separate"}),
        (PLANES_16_BIT, {"photometric": "rgb", "planarconfig": "separate", "tile": (32, 32)}),
        (PLANES_16_BIT, {"photometric": "minisblack", "planarconfig": "separate"}),
        (PLANES_16_BIT, {"imagej": True, "metadata": {"axes": "CYX"}}),
        (PLANES_16_BIT, {"ome": True, "photometric": "minisblack", "metadata": {"axes": "CYX"}}),
        (PIXELS_16_BIT, {"byteorder": ">", "bigtiff": True}),
        (np.float32(PIXELS / 255), {"photometric": "rgb"}),
        (PIXELS, {"compression": "zstd"}),
        (PIXELS, {"photometric": "minisblack", "planarconfig": "contig"}),
        (np.dstack([PIXELS, PIXELS[..., 0]]), {"photometric": "rgb", "extrasamples": ["unspecified"]}),
    ],
)
def test_color_tiff_layouts(samples, options):
    tifffile.imwrite("a.tif", samples, **options)
    assert np.abs(read_levels("a.tif") - PIXELS).max() < 0.01


def test_jpeg_compressed_tiff_equals_pillow():
    tifffile.imwrite("a.tif", PIXELS, compression="jpeg")
    assert np.array_equal(read_levels("a.tif").round(), np.array(Image.open("a.tif").convert("RGB")))


@pytest.mark.parametrize("samples", [np.uint8([51, 0, 0, 51]), np.float32([0.2, 0, 0, 0.2])])
def test_tiff_premultiplied_alpha_is_composited_over_white(samples):
    tifffile.imwrite("a.tif", samples[None, None], photometric="rgb", extrasamples=["assocalpha"])
    assert wvit.read_image("a.tif").flatten().tolist() == pytest.approx([1, 0.8, 0.8])


def test_tiff_preview_page_is_skipped():
    with tifffile.TiffWriter("a.tif") as writer:
        writer.write(PIXELS[::8, ::8], subfiletype=1)
        writer.write(PIXELS)
    assert np.array_equal(read_levels("a.tif").round(), PIXELS)


@pytest.mark.parametrize("name", ["camera.dng", "renamed.tif"])
def test_camera_raw_file_is_rejected(name):
    with tifffile.TiffWriter(name) as writer:
        writer.write(PIXELS[:16, :16], subfiletype=1, subifds=1, extratags=[(50706, "B", 4, (1, 4, 0, 0))])
        writer.write(PIXELS_16_BIT[..., 0], photometric="cfa")
    with pytest.raises(ImageDecodeError, match="camera raw file"):
        wvit.read_image(name)


def test_incomplete_tiff_strip_is_rejected():
    tifffile.imwrite("a.tif", PIXELS, compression="lzw")
    with tifffile.TiffFile("a.tif", mode="r+") as tiff:
        tiff.pages.first.tags["StripByteCounts"].overwrite(tiff.pages.first.databytecounts[0] // 2)
    with pytest.raises(ImageDecodeError, match="truncated or corrupt"):
        wvit.read_image("a.tif")


@pytest.mark.parametrize("side", [9_000, 100_000])
def test_oversized_image_is_rejected_from_header(side):
    ORANGE.save(path := Path("a.png"))
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(ImageDecodeError, match="more than 80,000,000 pixels"):
        wvit.read_image(path)


def test_decode_error_has_path_and_reason():
    PHOTO.save("truncated.jpg")
    tifffile.imwrite("truncated.tif", PIXELS[..., 0], compression="jpeg")
    for path in Path().glob("truncated.*"):
        path.write_bytes(path.read_bytes()[:1000])
    Path("empty.png").touch()
    for suffix in ("tif", "gif", "png", "webp", "avif"):
        PHOTO.save(f"frames.{suffix}", save_all=True, append_images=[PHOTO.rotate(90)])
    tifffile.imwrite("slices.tif", PLANES_16_BIT, imagej=True, truncate=True, metadata={"axes": "ZYX"})
    tifffile.imwrite("channels.tif", PLANES_16_BIT.repeat(2, 0), imagej=True, metadata={"axes": "CYX"})
    tifffile.imwrite("lab.tif", PIXELS_16_BIT, photometric="cielab", compression="zstd", tile=(32, 32))
    for name, value in {"nan.tif": np.nan, "large.tif": 900, "complex.tif": 1j}.items():
        tifffile.imwrite(name, np.full((2, 2), value, np.complex64 if value == 1j else np.float32))
    PHOTO.save("misnamed.jpg", "JPEG2000")
    pillow_heif.from_pillow(PHOTO).save("hdr.hif", color_primaries=9, transfer_characteristics=16)
    expected_reasons = {
        **{f"frames.{suffix}": "an animation" for suffix in ("gif", "png", "webp", "avif")},
        "truncated.jpg": "truncated",
        "truncated.tif": "truncated",
        "empty.png": "not a JPEG",
        "missing.png": "No such file",
        "frames.tif": "a stack of 2",
        "slices.tif": "a stack of 3",
        "channels.tif": "6 channels",
        "lab.tif": "CIELAB with ZSTD",
        "nan.tif": "not finite",
        "large.tif": "scale is unknown",
        "complex.tif": "complex numbers",
        "misnamed.jpg": "JPEG 2000",
        "hdr.hif": "HDR",
    }
    for name, reason in expected_reasons.items():
        with pytest.raises(ImageDecodeError, match=f"{name}: .*{reason}"):
            wvit.read_image(name)


def test_parallel_read_attributes_each_error_to_its_file(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    sources = []
    for image_format in ("JPEG", "PNG", "GIF") * 8:
        PHOTO.save(file := io.BytesIO(), image_format)
        sources.append(io.BytesIO(file.getvalue()[:1500]))
    reasons = read_in_parallel(read_pixel_array, sources)
    assert all(word in reason for reason, word in zip(reasons, ("JPEG", "png", "GIF") * 8, strict=True))


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("RGBA", "png"), ("LA", "png"), ("P", "gif"), ("1", "png"), ("CMYK", "tif"), ("I;16", "png")],
)
def test_pil_image_equals_its_file(mode, suffix):
    image = Image.fromarray(PIXELS_16_BIT[..., 0]) if mode == "I;16" else PHOTO.convert(mode)
    if "A" in mode:
        image.putalpha(PHOTO.getchannel(0))
    image.save(name := f"a.{suffix}", **({"exif": make_exif(6)} if suffix == "png" else {}))
    assert torch.equal(read_square_image(Image.open(name), None), wvit.read_image(name))


@pytest.mark.parametrize("array", [PIXELS, PIXELS_16_BIT, PLANES_16_BIT, torch.tensor(PLANES_16_BIT / 65535)])
def test_array_layouts_and_dtypes(array):
    assert_close(read_square_image(array, None), torch.tensor(PIXELS).permute(2, 0, 1) / 255)


@pytest.mark.parametrize(
    ("array", "reason"),
    [
        (np.full((8, 8), 200), "scale of int64 is unknown"),
        (np.full((8, 8), 200.0), "their scale is unknown"),
        (np.full((8, 8), np.nan), "not finite"),
        (np.zeros((5, 8, 8), np.uint8), "not that of one image"),
        (np.zeros((0, 8), np.uint8), "not that of one image"),
    ],
)
def test_ambiguous_array_is_rejected(array, reason):
    with pytest.raises(ImageDecodeError, match=reason):
        read_square_image(array, 4)


@pytest.mark.parametrize(
    ("images", "expected"),
    [
        ([np.uint16([0, 900]), np.uint16([5, 3000])], {"integers": (0, 4095)}),
        ([np.uint16([0, 40_000])], {"integers": (0, 65535)}),
        ([np.int16([-1024, 100]), np.uint16([0, 3071])], {"integers": (-1024, 3071)}),
        ([np.uint16([29_000, 31_000])], {"integers": (29_000, 31_000)}),
        ([np.float32([0.25, 0.75]), np.uint8([0, 9])], {"floats": (0, 1)}),
        ([np.uint16([0, 900]), *[np.uint8([0, 255])] * 9], {}),
        ([np.float32([0, 250])], {"floats": (0, 250)}),
    ],
)
def test_intensity_range_ignores_hot_pixels(images, expected):
    arrays = [values.repeat(8).reshape(1, 16, 1).repeat(16, 0) for values in images]
    arrays[0][3, 3] = 65535 if arrays[0].dtype == np.uint16 else 32_000
    assert estimate_intensity_ranges([ValueRange.from_array(array) for array in arrays]) == expected


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
def test_imagenet_pixels_equal_pillow_without_profile(mode):
    Path("n01440764").mkdir()
    PHOTO.convert(mode).save(name := "n01440764/a.JPEG", icc_profile=P3_PROFILE)
    expected = resize_to_square(to_channels_first(np.array(Image.open(name).convert("RGB"))), 48, crop=True)
    assert torch.equal(read_imagenet(Path(), size=48).images()[0], expected / 255)


@pytest.mark.slow
def test_decoders_load_lazily_and_work_after_fork():
    PHOTO.save("a.jpg")
    code = """
import multiprocessing, sys
import wvit, wvit.data.sources
assert not {"pyvips", "pillow_heif", "imagecodecs"} & set(sys.modules)
wvit.read_image("a.jpg")
child = multiprocessing.get_context("fork").Process(target=wvit.read_image, args=["a.jpg"], daemon=True)
child.start()
child.join(60)
assert child.exitcode == 0
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
