"""Times `fs.pretrain` beside a tuned PyTorch loop, in images a second. The two take their steps in turn.

python benchmarks/pretraining.py [--cpu-time] [--steps 20] [MODEL ...]
"""

import argparse
import time
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch
import torch.nn.functional as F

import flatshot as fs
from flatshot.training.pretraining import BATCHES, EXAMPLES

CLASSES, IMAGES, PLANNED_STEPS, WARM_UP = 64, BATCHES * EXAMPLES, 10_000, 3
MODELS = {
    "conv4-28": ("Conv-4, 1×28×28", fs.models.conv4, 1, 28),
    "conv4-32": ("Conv-4, 3×32×32", fs.models.conv4, 3, 32),
    "conv4-84": ("Conv-4, 3×84×84", fs.models.conv4, 3, 84),
    "resnet12-32": ("ResNet-12, 3×32×32", fs.models.resnet12, 3, 32),
}


class Enough(Exception):
    pass


def tuned_loop(model: torch.nn.Module, images: torch.Tensor, labels: torch.Tensor) -> Callable[[], None]:
    """Channels last, ReLU in place, a fused optimiser, and a step's images in one batch."""
    model = model.to(memory_format=torch.channels_last)
    for layer in model.modules():
        if hasattr(layer, "inplace"):
            layer.inplace = True
    optimizer = torch.optim.AdamW(model.parameters(), 0.002, weight_decay=0.5, fused=True)

    def step() -> None:
        rows = torch.randint(len(images), (IMAGES,))
        x = (images[rows] / 255).to(memory_format=torch.channels_last)
        optimizer.zero_grad()
        F.cross_entropy(model(x), labels[rows]).backward()
        optimizer.step()

    return step


def measure(name: str, steps: int, clock: Callable[[], float]) -> str:
    title, build, channels, size = MODELS[name]
    labels = torch.arange(CLASSES + 10).repeat(16)
    images = torch.randint(256, (len(labels), channels, size, size), dtype=torch.uint8)
    tasks = fs.datasets.from_arrays(images, labels, held_out=(5, 5)).train
    their_step, times = tuned_loop(build(channels, size, CLASSES), images, labels % CLASSES), [clock()]

    def report(fit: object) -> None:
        times.append(clock())
        their_step()
        times.append(clock())
        if len(times) > 2 * (WARM_UP + steps):
            raise Enough

    with suppress(Enough):
        fs.pretrain(fs.Learner(build(channels, size), "maml"), tasks, PLANNED_STEPS, report=report)
    seconds = np.diff(times).reshape(-1, 2)
    ours, theirs = IMAGES / np.median(seconds[WARM_UP:], axis=0)
    return f"| {title} | {ours:,.0f} | {theirs:,.0f} | {ours / theirs:.2f}× | {seconds[0, 0]:.1f} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=f"of {', '.join(MODELS)}")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    options = parser.parse_args()
    print("| Model | flatshot, images/s | Tuned loop | Ratio | flatshot's first step, s |\n|---|--:|--:|--:|--:|")
    for name in options.models:
        print(measure(name, options.steps, time.process_time if options.cpu_time else time.perf_counter), flush=True)
