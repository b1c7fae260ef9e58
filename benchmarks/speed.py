"""Times flatshot beside its peers and prints the Markdown tables of docs/speed.md.

    python benchmarks/speed.py [WORKLOAD ...] [--methods maml] [--contenders flatshot higher] [--json FILE]

Each measurement has a process of its own, so that its memory and its time to the first step are its own too.
"""

import argparse
import dataclasses
import itertools
import json
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from contenders import PEERS, STEPS_OF_A_FIT, VARIANTS, Step, set_up
from workloads import WORKLOADS

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
METHODS = ("maml", "dgs-maml")
WHOLE_STEPS = [name for name, options in VARIANTS.items() if "call" in options]
# A loop of the user's has no plan, so flatshot compiles a small model only once the loop has run for a while.
WARM_STEPS_OF_A_SMALL_MODEL = 600


def peak_bytes() -> int:
    if DEVICE == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    in_jax = sys.modules["jax"].devices()[0].memory_stats()["peak_bytes_in_use"] if "jax" in sys.modules else 0
    return max(in_jax, torch.cuda.max_memory_allocated())


def measure(name: str, method: str, contender: str, options: argparse.Namespace, all_ready, alone) -> dict:
    try:
        work = dataclasses.replace(WORKLOADS[name], inner_steps=options.inner_steps or WORKLOADS[name].inner_steps)
        torch.manual_seed(0)
        arguments = work.model().to(DEVICE), work.episodes().to(DEVICE), work, method == "dgs-maml"
        torch.optim.Adam(arguments[0].parameters())  # Every training imports what this does.
        before, began = peak_bytes(), time.perf_counter()
        step = set_up(contender, options.precision, *arguments)
        seconds_of(step)
        first_step = time.perf_counter() - began
    finally:
        all_ready.wait()
    with alone:
        steps = STEPS_OF_A_FIT if contender == "flatshot, fit" else 1
        for _ in range(WARM_STEPS_OF_A_SMALL_MODEL // steps if work.is_small and contender in VARIANTS else 0):
            step()
        seconds_of(step)  # This one captures flatshot's CUDA graph.
        times = []
        while len(times) < 3 or sum(times) < options.seconds:
            times.append(seconds_of(step))
    low, median, high = statistics.quantiles([each / steps for each in times], n=4, method="inclusive")
    figures = {"ms": 1e3 * median, "spread_ms": 1e3 * (high - low), "peak_mib": (peak_bytes() - before) / 2**20}
    return {"workload": name, "method": method, "contender": contender, **figures, "first_step_s": first_step}


def seconds_of(step: Step) -> float:
    start = time.perf_counter()
    step()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def measure_together(jobs: list[tuple[str, str, str]], options: argparse.Namespace) -> Iterator[dict]:
    """They set themselves up side by side, and are then timed one at a time."""
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(jobs), context, max_tasks_per_child=1) as pool:
        turns = manager.Barrier(len(jobs)), manager.Lock()
        for job, result in [(job, pool.submit(measure, *job, options, *turns)) for job in jobs]:
            if error := result.exception():
                print(f"{', '.join(job)} failed: {error}", file=sys.stderr)
            else:
                yield result.result()


def applies(name: str, contender: str) -> bool:
    if contender in WHOLE_STEPS:
        return WORKLOADS[name].is_small
    if contender == "jax":
        # Only two networks are written for it, and its batched convolutions take minutes on a CPU.
        return WORKLOADS[name].is_small or (DEVICE == "cuda" and name not in ("handwritten", "residual", "transformer"))
    # `higher` cannot follow the weights of PyTorch's attention layer.
    return (name, contender) != ("transformer", "higher")


def table(rows: list[dict]) -> str:
    lines = [
        "| Workload | Method | Library | ms a step | Against flatshot | Peak MiB | First step, s |",
        "|---|---|---|--:|--:|--:|--:|",
    ]
    ours = {(row["workload"], row["method"]): row["ms"] for row in rows if row["contender"] == "flatshot"}
    for row in rows:
        ratio = row["ms"] / ours.get((row["workload"], row["method"]), row["ms"])
        digits = 2 if row["ms"] < 100 else 0
        lines.append(
            f"| {WORKLOADS[row['workload']].title} | {row['method']} | {row['contender']} "
            f"| {row['ms']:.{digits}f} ± {row['spread_ms'] / 2:.{digits}f} | {ratio:.2f}× "
            f"| {row['peak_mib']:.0f} | {row['first_step_s']:.1f} |"
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument(
        "--contenders", nargs="+", choices=[*VARIANTS, *PEERS], default=["flatshot", *WHOLE_STEPS, *PEERS]
    )
    parser.add_argument("--precision", choices=("full", "tf32"), default="full", help="of float32, in every library")
    parser.add_argument("--together", type=int, default=1, help="how many may set themselves up at once")
    parser.add_argument("--inner-steps", type=int)
    parser.add_argument("--seconds", type=float, default=2, help="the least time to spend on each median")
    parser.add_argument("--json", type=Path, help="also write every figure here")
    options, rows = parser.parse_args(), []
    jobs = itertools.product(options.workloads, options.methods, options.contenders)
    jobs = [(name, method, contender) for name, method, contender in jobs if applies(name, contender)]
    for first in range(0, len(jobs), options.together):
        for row in measure_together(jobs[first : first + options.together], options):
            rows.append(row)
            print(table(rows).splitlines()[-1], file=sys.stderr)
    if options.json:
        options.json.write_text(json.dumps(rows))
    hardware = torch.cuda.get_device_name() if DEVICE == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"{hardware}, torch {torch.__version__}, precision {options.precision}\n\n{table(rows)}")
    sys.exit(len(rows) < len(jobs))


if __name__ == "__main__":
    main()
