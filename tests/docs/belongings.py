"""What the manual takes its reader to have already: some files, and some variables that hold their own data."""

import os
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import torch
from PIL import Image


class Unavailable(Exception):
    """The page needs data that is not on this machine."""


def provide(words, train):
    """Makes each file that is among `words` and that no earlier step has made. `train` takes a command's arguments."""

    def run(path):
        _pictures(Path("_pictures"), classes=20)
        train(["train", "_pictures", "--out", str(path), "--queries", "2", "--image-size", "16"])

    def omniglot_run(path):
        train(["train", "omniglot", "--method", "maml", "--out", str(path)])

    Path("FILE.csv").unlink(missing_ok=True)  # In a synopsis, it stands for a new name each time.
    for name, make in (_FILES | {"run": run, "RUN": run, "runs/omniglot": omniglot_run}).items():
        if name in words and not Path(name).exists():
            make(Path(name))


def words_of(code):
    return {text.rstrip("/") for text in re.findall(r'"([^"\n]+)"', code)}


def variables(code):
    """Those that `code` mentions."""
    import flatshot

    random, labels = np.random.default_rng(0), np.arange(600) % 30
    x = random.normal(size=(600, 4)).astype("float32")
    nodes = torch.arange(600)
    found = {
        "fs": flatshot,
        "x": x,
        "y": labels,
        "patients": np.arange(600) // 20,
        "days": np.arange(600) % 20,
        "dataset": [(Image.new("RGB", (8, 8), row), row % 30) for row in range(600)],
        "graph": SimpleNamespace(
            x=torch.from_numpy(x), edge_index=torch.stack([nodes, nodes.roll(1)]), y=torch.from_numpy(labels)
        ),
    }
    if re.search(r"\bfiles\b", code):
        files = _pictures(Path("_files"), classes=2)
        found |= {"files": list(map(str, files)), "labels": [file.parent.name for file in files]}
    return {name: value for name, value in found.items() if re.search(rf"\b{name}\b", code)}


def _pictures(folder, classes=3):
    random, files = np.random.default_rng(0), []
    for label in range(classes):
        (folder / f"class{label}").mkdir(parents=True, exist_ok=True)
        for number in range(6):
            files.append(folder / f"class{label}" / f"{number}.png")
            _picture(files[-1], random)
    return files


def _picture(path, random=None):
    Image.fromarray(np.random.default_rng(random).integers(256, size=(16, 16, 3), dtype="u1")).save(path)


def _visits(path):
    rows, random = np.arange(600), np.random.default_rng(0)
    columns = {"patient": rows // 30, "day": rows % 30, "dose": random.random(600), "score": random.normal(size=600)}
    pd.DataFrame(columns).to_csv(path, index=False)


def _messages(path):
    rows = [(f"message {row} on topic{row % 30}", f"intent{row % 30}") for row in range(600)]
    pd.DataFrame(rows, columns=["message", "intent"]).to_excel(path, index=False)


def _real(name):
    path = Path(os.environ.get("FLATSHOT_DATA", "nowhere")) / name
    if not path.exists():
        raise Unavailable(f"FLATSHOT_DATA has no {name}")
    return path


def _cifar(path):
    for folder in _real("cifar-fs").glob("*/*"):
        (copy := path.joinpath(*folder.parts[-2:])).mkdir(parents=True)
        for image in sorted(folder.iterdir())[:20]:
            (copy / image.name).symlink_to(image)


def _backbone(kind):
    """A folder of a hub model's name stands in for it."""

    def make(path):
        import tiny_backbones

        tiny_backbones.save(kind, path)

    return make


_FILES = {
    "EXAMPLES": _pictures,
    "INPUT...": _pictures,
    "cifar-fs": _cifar,
    "examples": _pictures,
    "facebook/dinov2-small": _backbone("dinov2"),
    "messages.xlsx": _messages,
    "my-photos": lambda path: _pictures(path, classes=30),
    "parkinsons_updrs.data": lambda path: path.symlink_to(_real("parkinsons/parkinsons_updrs.data")),
    "sentence-transformers/all-MiniLM-L6-v2": _backbone("bert"),
    "train.csv": lambda path: path.symlink_to(_real("banking77/train.csv")),
    "unknown.png": lambda path: _picture(path, 0),
    "visits.csv": _visits,
}
