"""Images that use only some of a 16-bit file's bits."""

import io
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from flatshot import FlatshotError, datasets
from flatshot.core.inputs import ImageInputs

EIGHT_BIT = ImageInputs((3, 4, 6))


def png(levels):
    """Pillow writes no 16-bit colour."""
    height, width, channels = levels.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in levels))
    chunks = (b"IHDR" + header, b"IDAT" + rows, b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def tiff(levels, order="<", deflated=False, planes=1):
    height, width, channels = levels.shape
    strip = levels.astype(f"{order}u2").tobytes()
    strip = zlib.compress(strip) if deflated else strip
    tags = {256: width, 257: height, 258: 16, 259: 8 if deflated else 1, 262: 2, 273: 134, 277: channels}
    tags |= {278: height, 279: len(strip), 284: planes}
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, len(tags))
    return start + entries + bytes(4) + strip


def opaque(levels):
    return np.dstack([levels, np.full(levels.shape[:2], 2**16 - 1)])


def colours(bits, seed=0):
    return np.random.default_rng(seed).integers(2**bits, size=(4, 6, 3))


def write_scans(folder, depths, encode=png):
    paths = [folder / str(number // 2) / f"{number:02}.png" for number in range(len(depths))]
    for number, (path, bits) in enumerate(zip(paths, depths, strict=True)):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode(colours(bits, number)))
    return paths


ENCODINGS = {
    "png": png,
    "png with alpha": lambda levels: png(opaque(levels)),
    "tiff": tiff,
    "big-endian tiff": lambda levels: tiff(levels, ">"),
    "deflated tiff": lambda levels: tiff(levels, deflated=True),
    "deflated big-endian tiff": lambda levels: tiff(levels, ">", deflated=True),
}


@pytest.mark.parametrize("bits", [10, 12, 16])
@pytest.mark.parametrize("encode", ENCODINGS.values(), ids=ENCODINGS)
def test_colour_fills_the_range_from_a_path_an_open_file_or_a_buffer(encode, bits, tmp_path):
    paths = write_scans(tmp_path / "scans", [bits] * 12, encode)
    expected = torch.tensor(np.array([colours(bits, number) for number in range(12)]) / (2**bits - 1)).movedim(3, 1)
    buffered = [Image.open(io.BytesIO(path.read_bytes())) for path in paths]
    pairs = [(image, number // 2) for number, image in enumerate(buffered)]
    for data in (datasets.load(tmp_path / "scans", ways=2), datasets.from_dataset(pairs, ways=2)):
        stored, inputs = data.train.store[torch.arange(12)], data.train.origin.inputs
        assert inputs["white"] == 2**bits - 1
        torch.testing.assert_close(stored, expected.float(), atol=1 / 255, rtol=0)
        assert torch.equal(datasets.read_images(buffered, inputs), stored)
        with Image.open(paths[0]) as opened:
            assert torch.equal(datasets.read_images([paths[0], opened], inputs), stored[[0, 0]])


def test_grey_with_transparency_fills_the_range_and_is_shown_on_white():
    levels = opaque(np.full((4, 6, 1), 819))
    levels[0, :, 1] = 0
    image = datasets.read_images([Image.open(io.BytesIO(png(levels)))], ImageInputs((3, 4, 6), white=4095))
    assert image.mean((0, 1, 3)).tolist() == pytest.approx([1, 0.2, 0.2, 0.2])


def test_colour_in_separate_planes_is_refused(tmp_path):
    write_scans(tmp_path / "scans", [12] * 12, lambda levels: tiff(levels, planes=2))
    with pytest.raises(FlatshotError, match="separate planes"):
        datasets.load(tmp_path / "scans", ways=2)


def test_one_deeper_image_does_not_turn_the_rest_black(tmp_path):
    write_scans(tmp_path / "scans", [12] * 12)
    trained = datasets.load(tmp_path / "scans", ways=2).train.classes[0]
    (tmp_path / "scans" / trained / "deeper.png").write_bytes(png(colours(16)))
    with pytest.raises(FlatshotError, match=r"use 12 bits .*deeper\.png, which uses 16"):
        datasets.load(tmp_path / "scans", ways=2)


@pytest.mark.parametrize("channels", [1, 3])
def test_a_run_on_8_bit_images_does_not_read_scans_as_black(channels, tmp_path):
    paths = write_scans(tmp_path / "scans", [12] * 12, lambda levels: png(levels[..., :channels]))
    with pytest.raises(FlatshotError, match="uses 12 of its 16 bits"):
        datasets.read_images(paths, EIGHT_BIT)
    data = datasets.load(tmp_path / "scans", ways=2, prepared_as=EIGHT_BIT)
    assert data.test.store[torch.arange(12)].mean() == pytest.approx(0.5, abs=0.05)
