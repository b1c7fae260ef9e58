"""Times a saved predictor from a new process to its first answer, beside one that only imports what it needs.

python benchmarks/cold_start.py [--cpu-time] [--backbone NAME] [KIND ...]
"""

import argparse
import compileall
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image

import flatshot as fs

RUNS = 2
CLASSES = [f"class{number}" for number in range(15) for _ in range(2)]
RANDOM = np.random.default_rng(0)


def arrays(_: str) -> fs.Predictor:
    x = RANDOM.normal(size=(len(CLASSES), 20))
    return trained(fs.models.mlp(20, 5), fs.datasets.from_arrays(x, CLASSES)).adapt(x[:10], CLASSES[:10])


def table(_: str) -> fs.Predictor:
    rows = pd.DataFrame({"kind": CLASSES, "size": RANDOM.normal(size=30), "site": RANDOM.choice(["a", "b"], 30)})
    rows[:2].to_csv("table.csv", index=False)
    return trained(fs.models.mlp(3, 5), fs.datasets.load(rows, target="kind")).adapt(rows[:10])


def text(_: str, backbone: str | None = None) -> fs.Predictor:
    rows = pd.DataFrame({"kind": CLASSES, "text": [f"{name}, number {n}" for n, name in enumerate(CLASSES)]})
    data = fs.datasets.load(rows, target="kind", text="text", backbone=backbone)
    return trained(fs.models.mlp(*data.train.origin.spec.model_shape, 5), data).adapt(rows[:10])


def images(_: str) -> fs.Predictor:
    for number, name in enumerate(CLASSES):
        Path("images", name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(RANDOM.integers(256, size=(84, 84, 3), dtype=np.uint8)).save(f"images/{name}/{number}.png")
    learner = trained(fs.models.conv4(), fs.datasets.load("images", image_size=84))
    return learner.adapt({name: f"images/{name}" for name in CLASSES[:10]})


def trained(model: torch.nn.Module, data: fs.datasets.Splits) -> fs.Learner:
    learner = fs.Learner(model, fs.method("maml", inner_steps=1), engine=fs.Engine("plain"))
    learner.fit(data.train, 1, meta_batch=1)
    return learner


# Each has its maker, its input and what it needs besides PyTorch.
KINDS = {
    "arrays": (arrays, [[0.0] * 20], ""),
    "table": (table, "table.csv", "import pandas"),
    "text": (text, "my card", ""),
    "images": (images, "images/class0/0.png", "import PIL.Image"),
    "backbone": (lambda name: text(name, name), "my card", "from sentence_transformers import SentenceTransformer"),
}


def cpu_time_of_children() -> float:
    return sum(os.times()[2:4])


def seconds(arguments: list[str], clock: Callable[[], float]) -> float:
    start = clock()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    return clock() - start


def measure(kind: str, backbone: str, clock: Callable[[], float]) -> str:
    make, given, imports = KINDS[kind]
    make(backbone).save(saved := f"{kind}-predictor")
    commands = [
        ["-c", f"import torch; {imports}"],
        ["-c", f"import flatshot; flatshot.load_predictor({saved!r}).predict({given!r})"],
        *([["-m", "flatshot", "predict", saved, given]] if isinstance(given, str) else []),
    ]
    floor, *others = map(min, zip(*([seconds(each, clock) for each in commands] for _ in range(RUNS)), strict=True))
    cells = [f"{each:.2f} ({each - floor:+.2f}, {each / floor:.1f}×)" for each in others]
    return f"| {kind} | {floor:.2f} | {' | '.join([*cells, ''][:2])} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(KINDS), help=f"of {', '.join(KINDS)}")
    parser.add_argument("--backbone", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    options = parser.parse_args()
    clock = cpu_time_of_children if options.cpu_time else time.perf_counter
    compileall.compile_dir(Path(fs.__file__).parent, quiet=1)  # As pip does.
    print("| Inputs | Imports alone, s | In Python | `flatshot predict` |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for kind in options.kinds:
            print(measure(kind, options.backbone, clock), flush=True)
