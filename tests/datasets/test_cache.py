import errno
import multiprocessing
import os
import shutil
import signal
import time
from types import SimpleNamespace
from unittest.mock import Mock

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


def in_processes(*jobs):
    """Their exit codes, after they ran side by side."""
    processes = [multiprocessing.get_context("fork").Process(target=job) for job in jobs]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    return [process.exitcode for process in processes]


forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


@forks
def test_what_a_killed_process_left_is_rebuilt(source):
    def dying():
        yield from [("odd", np.zeros((1, 4, 4), np.uint8))] * 10_000
        os.kill(os.getpid(), signal.SIGKILL)

    assert in_processes(lambda: decode_once(source.path, [source.path], (1, 4, 4), 4, dying)) == [-signal.SIGKILL]
    assert [path.stat().st_size > 0 for path in source.cache.glob("*.pixels")] == [True]
    assert source.levels() == {"odd": [1, 3], "even": [2, 4]}


@forks
def test_two_processes_decode_once_between_them(source, tmp_path):
    def slow():
        (tmp_path / f"{os.getpid()}.decoded").touch()
        time.sleep(0.3)
        return source.decode()

    def read():
        assert decode_once(source.path, [source.path], (1, 4, 4), 4, slow).pixels[:, 0, 0, 0].tolist() == [1, 2, 3, 4]

    assert in_processes(read, read) == [0, 0]
    assert len(list(tmp_path.glob("*.decoded"))) == 1


def test_a_rebuilt_cache_leaves_the_images_in_use_as_they_were(source):
    in_use = decode_once(source.path, [source.path], (1, 4, 4), 4, source.decode).pixels
    source.path.write_bytes(bytes([5, 6]))
    assert source.levels() == {"odd": [5], "even": [6]}
    assert in_use[:, 0, 0, 0].tolist() == [1, 2, 3, 4]


def test_a_disk_that_fills_halfway_is_named_and_freed(source, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
        with pytest.raises(FlatshotError, match=r"No space left.*FLATSHOT_CACHE"):
            source.levels()
    assert not list(source.cache.glob("*.pixels"))
    assert source.levels() == {"odd": [1, 3], "even": [2, 4]}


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
