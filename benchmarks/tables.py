"""Times `fs.datasets.load` on large tables, beside pandas reading the same file. Both are the least of three runs.

python benchmarks/tables.py [--cpu-time] [--rows 1000000] [TABLE ...]
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

import flatshot as fs

BY_GROUP = {"group": "patient", "target": "score", "time": "day"}


def visits(rows: int, groups: int = 2000) -> pd.DataFrame:
    """Numbers, categories, dates and gaps, in no order."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "patient": [f"P{number:06}" for number in random.integers(groups, size=rows)],
            "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(1500, size=rows), "D"),
            "age": random.integers(18, 90, rows),
            "dose": random.gamma(2, 50, rows).round(2),
            "weight": random.normal(75, 12, rows).round(3),
            "marker": random.normal(size=rows),
            "site": random.choice(["Zürich", "Köln, Nord", "Oslo", "Lyon", "Porto"], rows),
            "arm": random.choice(["placebo", "low", "high"], rows),
            "score": random.normal(50, 10, rows).round(4),
        }
    )
    return frame.assign(**{name: frame[name].mask(random.random(rows) < 0.05) for name in ("dose", "site")})


def to_the_second(rows: int) -> pd.DataFrame:
    frame = visits(rows)
    return frame.assign(day=frame.day + pd.to_timedelta(np.random.default_rng(1).integers(86_400, size=rows), "s"))


def wide(rows: int) -> pd.DataFrame:
    random, rows = np.random.default_rng(0), rows // 20
    frame = pd.DataFrame(random.normal(size=(rows, 200)).round(5)).add_prefix("x")
    return frame.assign(kind=random.integers(100, size=rows))


# Each has its maker, suffix, dialect and roles.
TABLES = {
    "visits": (visits, ".csv", {}, BY_GROUP),
    "classes": (visits, ".csv", {}, {"target": "patient"}),
    "timestamps": (to_the_second, ".csv", {}, BY_GROUP),
    "decimal-commas": (visits, ".csv", {"sep": ";", "decimal": ","}, BY_GROUP),
    "wide": (wide, ".csv", {}, {"target": "kind"}),
    "many-groups": (lambda rows: visits(rows, rows // 10), ".csv", {}, BY_GROUP),
    "parquet": (visits, ".parquet", {}, BY_GROUP),
}


def measure(name: str, rows: int, folder: Path, clock: Callable[[], float]) -> str:
    def seconds(work: Callable[[], object]) -> float:
        start = clock()
        work()
        return clock() - start

    make, suffix, dialect, roles = TABLES[name]
    frame, path = make(rows), folder / f"{name}{suffix}"
    write, read = (frame.to_parquet, pd.read_parquet) if suffix == ".parquet" else (frame.to_csv, pd.read_csv)
    write(path, index=False, **dialect)
    pairs = [(seconds(lambda: read(path, **dialect)), seconds(lambda: fs.datasets.load(path, **roles))) for _ in "123"]
    theirs, ours = map(min, zip(*pairs, strict=True))
    return f"| {name} | {len(frame):,} × {frame.shape[1]} | {theirs:.2f} | {ours:.2f} | {ours / theirs:.1f}× |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=list(TABLES), help=f"of {', '.join(TABLES)}")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    print("| Table | Size | pandas, s | flatshot, s | Ratio |\n|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for name in options.tables:
            print(measure(name, options.rows, Path(folder), clock), flush=True)
