import hashlib

import pytest

from flatshot import __version__, datasets
from flatshot.core.errors import FlatshotError
from flatshot.datasets.benchmarks.downloads import fetch

CONTENTS = bytes(range(256)) * 1000
CHECKSUMS = {"file.bin": hashlib.md5(CONTENTS).hexdigest()}


def test_a_file_is_downloaded_once_with_its_progress_on_stderr(server, data_folder, monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    server.files["file.bin"] = CONTENTS
    paths = fetch("set", server.url, CHECKSUMS) + fetch("set", server.url, CHECKSUMS)
    printed = capsys.readouterr()
    assert paths == [data_folder / "set" / "file.bin"] * 2
    assert paths[0].read_bytes() == CONTENTS
    assert server.asked == ["file.bin"]
    assert "Downloading file.bin" in printed.err
    assert not printed.out


@pytest.mark.parametrize(
    ("files", "withheld_bytes", "cause"),
    [
        ({"file.bin": b"\n<!DOCTYPE html><html>Sign in</html>"}, 0, "the server sent an HTML page"),
        ({"file.bin": CONTENTS[:-5000]}, 5000, "it was cut short"),
        ({"file.bin": CONTENTS[::-1]}, 0, "its checksum is not MD5"),
        ({}, 0, "404"),
    ],
    ids=["html", "cut short", "wrong bytes", "missing"],
)
def test_a_bad_download_is_named_and_leaves_no_file(files, withheld_bytes, cause, server, data_folder):
    server.files, server.withheld_bytes = files, withheld_bytes
    with pytest.raises(FlatshotError, match=f"cannot download {server.url}file.bin: {cause}") as refusal:
        fetch("set", server.url, CHECKSUMS)
    assert "\n" not in str(refusal.value)
    assert not list((data_folder / "set").iterdir())


def test_a_download_names_flatshot_and_outlasts_a_busy_server(server):
    server.files["file.bin"], server.errors = CONTENTS, [503, 429, 502]
    assert fetch("set", server.url, CHECKSUMS)[0].read_bytes() == CONTENTS
    assert server.agents == [f"flatshot/{__version__}"] * 4


def test_a_download_that_is_always_cut_short_is_tried_four_times(server):
    server.files["file.bin"], server.withheld_bytes = CONTENTS[:-5000], 5000
    with pytest.raises(FlatshotError, match="it was cut short"):
        fetch("set", server.url, CHECKSUMS)
    assert server.asked == ["file.bin"] * 4


def test_without_a_network_the_error_says_which_files_to_put_where(data_folder):
    with pytest.raises(FlatshotError, match="the server cannot be reached") as refusal:
        datasets.load("omniglot")
    assert f"put images_background.zip, images_evaluation.zip in {data_folder / 'omniglot'}" in str(refusal.value)


def test_a_file_that_the_user_supplied_needs_no_checksum(server, data_folder):
    (data_folder / "set").mkdir(parents=True)
    (data_folder / "set" / "file.bin").write_bytes(b"repacked")
    assert fetch("set", server.url, CHECKSUMS)[0].read_bytes() == b"repacked"
    assert not server.asked
