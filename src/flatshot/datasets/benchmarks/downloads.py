"""Published files: found in the data folder, or downloaded into it."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import pooch
import requests
from rich.progress import DownloadColumn, Progress

from flatshot.core.errors import FlatshotError
from flatshot.datasets.progress import progress_bar

_TIMEOUT_SECONDS = 30
_RETRIES = 3
# Zenodo has refused the one that requests sends.
_HEADERS = {"User-Agent": f"flatshot/{version('flatshot')}"}


def data_folder() -> Path:
    """`FLATSHOT_DATA`, or else a folder in the user's cache directory."""
    return Path(os.environ.get("FLATSHOT_DATA") or pooch.os_cache("flatshot") / "data").expanduser().absolute()


def fetch(
    subfolder: str, base_url: str, checksums: dict[str, str | None], check: Callable[[Path], object] | None = None
) -> list[Path]:
    """The files that `checksums` names, downloading those that the data folder lacks.

    A download is kept only if it has its MD5 and `check`, which stands in where none is published, does not raise.
    """
    folder = data_folder() / subfolder
    missing = [name for name in checksums if not (folder / name).is_file()]
    for done, name in enumerate(missing):
        try:
            _download(base_url + name, folder / name, checksums[name], check)
        except (OSError, FlatshotError) as error:
            raise FlatshotError(
                f"cannot download {base_url}{name}: {_reason(error)}; "
                f"put {', '.join(missing[done:])} in {folder}, or set FLATSHOT_DATA to a folder that has {subfolder}/"
            ) from error
    return [folder / name for name in checksums]


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Blame `path` for whatever goes wrong inside: a damaged archive or pickle can raise nearly anything."""
    try:
        yield
    except (FlatshotError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split()) or type(error).__name__
        raise FlatshotError(f"{path} is not the published file ({cause}); delete it to download it again") from error


def _download(url: str, path: Path, md5: str | None, check: Callable[[Path], object] | None) -> None:
    def download_and_check(url: str, partial: str, _: object) -> None:
        with progress_bar(DownloadColumn()) as progress:
            bar = _PoochBar(progress, f"Downloading {path.name}")
            download = pooch.HTTPDownloader(bar, chunk_size=2**16, timeout=_TIMEOUT_SECONDS, headers=_HEADERS)
            download(url, partial, None)
        _check_download(Path(partial), md5, check)

    pooch.get_logger().setLevel("WARNING")
    path.parent.mkdir(parents=True, exist_ok=True)
    source = pooch.Pooch(path.parent, "", {path.name: None}, urls={path.name: url}, retry_if_failed=_RETRIES)
    source.fetch(path.name, downloader=download_and_check)


def _check_download(path: Path, md5: str | None, check: Callable[[Path], object] | None) -> None:
    with path.open("rb") as file:
        if file.read(1024).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
            raise FlatshotError("the server sent an HTML page, not the file")
    if md5 and pooch.file_hash(path, "md5") != md5:
        raise FlatshotError(f"its checksum is not MD5 {md5}, so it is incomplete or another file")
    if check:
        try:
            check(path)
        except FlatshotError as error:
            raise FlatshotError("its contents are incomplete or not those of the published file") from error


def _reason(error: Exception) -> str:
    match error:
        case requests.exceptions.ChunkedEncodingError():
            return "it was cut short"
        case requests.ConnectionError() | requests.Timeout():
            return "the server cannot be reached"
        case _:
            return str(error)


class _PoochBar:
    """A Rich task behind the part of tqdm's interface that pooch calls."""

    total = 0

    def __init__(self, progress: Progress, description: str) -> None:
        self._progress, self._task = progress, progress.add_task(description, total=None)

    def update(self, advance: int) -> None:
        self._progress.update(self._task, advance=advance, total=self.total or None)

    def reset(self) -> None:
        self._progress.reset(self._task)

    def close(self) -> None:
        self._progress.stop_task(self._task)
