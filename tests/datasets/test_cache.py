import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from flatshot.core.errors import FlatshotError
from flatshot.datasets import stores
from flatshot.datasets.cache import decode_once


class Source:
    """A file whose every byte decodes to one flat image."""

    def __init__(self, folder):
        self.path, self.cache, self.decodings = folder / "source", folder / "cache", 0
        self.path.write_bytes(bytes([1, 2, 3, 4]))

    def decode(self):
        self.decodings += 1
        for level in self.path.read_bytes():
            if level == 255:
                raise KeyboardInterrupt
            yield "odd" if level % 2 else "even", np.full((1, 4, 4), level, np.uint8)

    def levels(self):
        pixels, members, _ = decode_once(self.path, [self.path], (1, 4, 4), 4, self.decode)
        return {name: pixels[numbers].amin((1, 2, 3)).tolist() for name, numbers in members.items()}


@pytest.fixture
def source(tmp_path):
    return Source(tmp_path)


def test_a_source_is_decoded_once_until_it_changes(source):
    assert source.levels() == source.levels() == {"odd": [1, 3], "even": [2, 4]}
    assert source.decodings == 1
    source.path.write_bytes(bytes([5, 6, 7]))
    assert source.levels() == {"odd": [5, 7], "even": [6]}
    assert len(list(source.cache.glob("*.pixels"))) == 1


@pytest.mark.parametrize("pattern", ["*.pixels", "*.json"])
@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda kept: kept[:-16], lambda kept: kept[:-4] + b"0" + kept[-3:].replace(b"\4", b"\0")],
    ids=["emptied", "cut short", "altered"],
)
def test_a_damaged_cache_is_rebuilt(pattern, damage, source):
    expected = source.levels()
    [path] = source.cache.glob(pattern)
    path.write_bytes(damage(path.read_bytes()))
    assert source.levels() == expected
    assert source.decodings == 2


def test_an_interrupted_decoding_leaves_nothing_half_written(source):
    source.path.write_bytes(bytes([1, 2, 255, 4]))
    with pytest.raises(KeyboardInterrupt):
        source.levels()
    assert {path.suffix for path in source.cache.iterdir()} <= {".lock"}


def test_a_cache_that_cannot_fit_is_refused_before_decoding(source, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=63))
    with pytest.raises(FlatshotError, match="the decoded images need"):
        source.levels()
    assert source.decodings == 0


def test_a_cache_that_cannot_be_written_names_the_setting(source):
    source.cache.touch()
    with pytest.raises(FlatshotError, match="set FLATSHOT_CACHE"):
        source.levels()


def test_pixels_go_to_a_device_once_as_bytes_unless_they_are_too_many(monkeypatch):
    store, device = stores.Pixels(torch.zeros(10, 1, 4, 4, dtype=torch.uint8)), torch.device("meta")
    moved = store.to(device)
    assert (moved.pixels.device, moved.pixels.dtype) == (device, torch.uint8)
    assert store.to(device) is moved
    monkeypatch.setattr(stores, "RESIDENT_BYTES", 100)
    assert store.to(device).pixels.is_cpu


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_pixels_left_on_the_host_are_handed_out_on_the_gpu(monkeypatch):
    monkeypatch.setattr(stores, "RESIDENT_BYTES", 0)
    store, numbers = stores.Pixels(torch.arange(160).byte().view(10, 1, 4, 4)), torch.tensor([[7, 2]])
    torch.testing.assert_close(store.to(torch.device("cuda"))[numbers.cuda()], store[numbers].cuda())
