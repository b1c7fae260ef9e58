import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import requests
from PIL import Image

USERS_FOLDERS = {name: os.environ.get(name, "") for name in ("FLATSHOT_DATA", "FLATSHOT_CACHE")}


@pytest.fixture(autouse=True)
def data_folder(tmp_path, monkeypatch):
    """An empty data folder and cache for every test, and no downloads but from loopback."""
    monkeypatch.setenv("FLATSHOT_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("FLATSHOT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    send = requests.Session.send

    def send_to_loopback(session, request, **options):
        if not request.url.startswith("http://127.0.0.1:"):
            raise requests.ConnectionError("tests have no network")
        return send(session, request, **options)

    monkeypatch.setattr(requests.Session, "send", send_to_loopback)
    monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=lambda _: None))  # Between retries.
    return tmp_path / "data"


@pytest.fixture
def real_data(data_folder, monkeypatch):
    """Switch to the user's own data folder and cache, or skip the test if the folder lacks `subfolder`."""

    def use(subfolder):
        if not USERS_FOLDERS["FLATSHOT_DATA"] or not (Path(USERS_FOLDERS["FLATSHOT_DATA"]) / subfolder).is_dir():
            pytest.skip(f"FLATSHOT_DATA has no {subfolder}")
        for name, folder in USERS_FOLDERS.items():
            monkeypatch.setenv(name, folder)

    return use


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path[1:]
        self.server.asked.append(name)
        self.server.agents.append(self.headers["User-Agent"])
        if self.server.errors:
            self.send_error(self.server.errors.pop(0))
            return
        if name not in self.server.files:
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("Content-Length", len(self.server.files[name]) + self.server.withheld_bytes)
        self.end_headers()
        self.wfile.write(self.server.files[name])

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    """Serves `server.files` at `server.url`, after any `errors`, and lists what it was `asked` for."""
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.asked, server.withheld_bytes = {}, [], 0
        server.errors, server.agents = [], []
        server.url = f"http://127.0.0.1:{server.server_port}/"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def make_classes(tmp_path):
    """Write class folders of flat images. Class "c07" has the grey level 7, and image i has i more in its corner."""

    def make(numbers, *, under="images", images=3, size=(8, 8), mode="L"):
        for number in numbers:
            folder = tmp_path / under / f"c{number:02}"
            folder.mkdir(parents=True, exist_ok=True)
            for image in range(images):
                pixels = np.full(size, number, np.uint8)
                pixels[0, 0] += image
                Image.fromarray(pixels).convert(mode).save(folder / f"{image}.png")
        return tmp_path / Path(under).parts[0]

    return make


@pytest.fixture
def class_counts():
    """The number of classes in each split, once it is checked that no class is in two."""

    def count(splits):
        classes = [splits.train.classes, splits.val.classes, splits.test.classes]
        assert len(set().union(*classes)) == sum(map(len, classes))
        return [len(names) for names in classes]

    return count
