from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageOps

from flatshot.core.errors import FlatshotError
from flatshot.core.inputs import ImageInputs
from flatshot.datasets.images.reading import choose_shape, read_images

COLOUR, GREY = ImageInputs((3, 4, 4)), ImageInputs((1, 4, 4))
ORANGE = Image.new("RGB", (30, 20), (255, 102, 0))
DEEP = np.full((20, 30), 102 * 257)


@pytest.mark.parametrize(
    ("name", "image", "saved_with", "colour"),
    [
        ("rgb.JPG", ORANGE, {}, [255, 102, 0]),
        ("rgb.webp", ORANGE, {"lossless": True}, [255, 102, 0]),
        ("rgb.bmp", ORANGE, {}, [255, 102, 0]),
        ("cmyk.jpg", ORANGE.convert("CMYK"), {}, [255, 102, 0]),
        ("cmyk.tif", ORANGE.convert("CMYK"), {}, [255, 102, 0]),
        ("palette.gif", ORANGE.quantize(), {}, [255, 102, 0]),
        ("clear palette.png", ORANGE.quantize(), {"transparency": 0}, [255, 255, 255]),
        ("clear colour.png", ORANGE, {"transparency": (255, 102, 0)}, [255, 255, 255]),
        ("half clear.png", Image.new("RGBA", (9, 9), (255, 0, 0, 128)), {}, [255, 127, 127]),
        ("clear grey.png", Image.new("LA", (9, 9), (0, 0)), {}, [255, 255, 255]),
        ("grey.png", Image.new("L", (9, 9), 102), {}, [102, 102, 102]),
        ("one bit.png", Image.new("1", (9, 9), 1), {}, [255, 255, 255]),
        ("16 bit.png", Image.fromarray(DEEP.astype("<u2")), {}, [102, 102, 102]),
        ("16 bit big-endian.tif", Image.fromarray(DEEP.astype(">u2")), {}, [102, 102, 102]),
        ("16 bit.pgm", Image.fromarray(DEEP.astype("<u2")), {}, [102, 102, 102]),
        ("float.tif", Image.new("F", (9, 9), 0.4), {}, [102, 102, 102]),
    ],
)
def test_every_kind_of_file_is_read_as_it_looks(name, image, saved_with, colour, tmp_path):
    image.save(tmp_path / name, **saved_with)
    expected = torch.tensor(colour).view(1, 3, 1, 1).expand(1, 3, 4, 4) / 255
    luma = (expected * torch.tensor([0.299, 0.587, 0.114]).view(3, 1, 1)).sum(1, keepdim=True)
    torch.testing.assert_close(read_images([tmp_path / name], COLOUR), expected, atol=0.01, rtol=0)
    torch.testing.assert_close(read_images([tmp_path / name], GREY), luma, atol=0.01, rtol=0)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_a_photo_taken_sideways_is_turned_upright(suffix, tmp_path):
    upright, exif = Image.linear_gradient("L").resize((40, 60)), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    path = tmp_path / f"sideways.{suffix}"
    upright.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)
    with Image.open(path) as opened:
        read = read_images([upright, str(path), opened], GREY)
    torch.testing.assert_close(read[1:], read[:1].expand(2, -1, -1, -1), atol=0.02, rtol=0)
    assert choose_shape([path], None, None) == (1, 60, 40)


@pytest.mark.parametrize("orientation", range(9))
def test_every_orientation_is_read_as_pillow_shows_it(orientation):
    image = Image.fromarray(np.arange(0, 160, 10, np.uint8).reshape(4, 4))
    image.getexif()[ExifTags.Base.Orientation] = orientation
    shown = torch.tensor(np.array(ImageOps.exif_transpose(image))) / 255
    assert torch.equal(read_images([image], GREY)[0, 0], shown)


def test_inverted_inputs_swap_black_and_white():
    assert torch.allclose(read_images([ORANGE], replace(COLOUR, inverted=True)), 1 - read_images([ORANGE], COLOUR))


def test_no_images_give_an_empty_batch():
    assert read_images([], COLOUR).shape == (0, 3, 4, 4)


def test_unreadable_images_are_named_with_the_cause(tmp_path, monkeypatch):
    Image.effect_noise((64, 64), 50).save(tmp_path / "whole.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "whole.jpg").read_bytes()[:1000])
    (tmp_path / "page.jpg").write_text("<html></html>")
    Image.new("F", (9, 9), 300).save(tmp_path / "bright.tif")
    Image.new("1", (200, 200)).save(tmp_path / "vast.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10_000)
    causes = {
        "cut.jpg": "truncated",
        "page.jpg": "not in a format",
        "absent.jpg": "No such file",
        "bright.tif": "not between 0 and 1",
        "vast.png": "exceeds limit",
    }
    for name, cause in causes.items():
        with pytest.raises(FlatshotError, match=f"cannot read image {tmp_path / name}: .*{cause}"):
            read_images([tmp_path / name], GREY)
