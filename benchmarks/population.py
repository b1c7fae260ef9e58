"""Times eight small runs as one population, beside one of them alone.

python benchmarks/population.py
"""

import time

import torch

import flatshot as fs

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MEMBERS, STEPS = 8, 1000


def learner(seed: int) -> fs.Learner:
    method = fs.method("dgs-maml", inner_lr=0.01, inner_steps=1, delta=0.001 * (seed + 1))
    return fs.Learner(fs.models.mlp().to(DEVICE), method, seed=seed, engine=fs.Engine(autotune=True))


def milliseconds(trainer: fs.Learner | fs.Population, meta_batch: int) -> float:
    tasks = fs.datasets.load("sinusoid").train
    trainer.fit(tasks, 3, meta_batch=meta_batch)
    start = time.perf_counter()
    trainer.fit(tasks, STEPS, meta_batch=meta_batch)
    return 1e3 * (time.perf_counter() - start) / STEPS


if __name__ == "__main__":
    print(f"| Tasks in a step | One run, ms | {MEMBERS} together, ms | Ratio |\n|--:|--:|--:|--:|")
    for tasks in (4, 25):
        alone = milliseconds(learner(0), tasks)
        together = milliseconds(fs.Population([learner(seed) for seed in range(MEMBERS)]), tasks)
        print(f"| {tasks} | {alone:.2f} | {together:.2f} | {together / alone:.1f}× |")
