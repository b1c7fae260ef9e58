"""The data and commands behind tests/stored_runs/release-0.1.0.

To write that folder, run this file in an empty one, with the source of commit dd70693 on PYTHONPATH.
"""

import contextlib
import io
import json
import shutil
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import flatshot as fs
from flatshot.cli import main

QUICK = "--width 2 --meta-batch 2 --episodes 8 --validation-episodes 3 --validate-every 2 --path plain"
COMMANDS = {
    "images": f"train scans --ways 2 --split-seed 3 --method maml++ --pretrain-steps 2 --steps 4 {QUICK}",
    "unfinished": f"train sinusoid --method reptile --schedule constant --steps 4 {QUICK}",
    "comparison": f"compare sinusoid --methods maml,fomaml --seeds 1 --steps 2 {QUICK}",
    "study": f"tune sinusoid --method maml --steps 2 --trials 2 {QUICK}",
}


def write_scans():
    """Six classes of 12-bit scans in 16-bit files."""
    for number in range(6):
        (folder := Path("scans", f"tissue{number}")).mkdir(parents=True)
        for image, levels in enumerate(np.random.RandomState(number).randint(2000, size=(3, 8, 8)) + 400 * number):
            Image.fromarray(levels.astype(np.uint16)).save(folder / f"{image}.png")


def arrays():
    y = np.arange(36) % 6
    return np.random.RandomState(0).normal(size=(36, 3)) + y[:, None], y


def array_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2))


def fit_arrays(steps, checkpoints, x=None, **options):
    data = fs.datasets.from_arrays(arrays()[0] if x is None else x, arrays()[1], ways=2, **options)
    learner = fs.Learner(array_model(), "cml", outer_lr=0.01, engine=fs.Engine("plain"))
    plan = {"validate_every": 2, "validation_episodes": 3, "schedule": "constant", "checkpoints": checkpoints}
    return learner.fit(data.train, steps, validate=data.val, **plan)


if __name__ == "__main__":
    write_scans()
    answers = {}
    for name, command in COMMANDS.items():
        with contextlib.redirect_stdout(printed := io.StringIO()):
            assert main(f"{command} --out {name} --json".split()) == 0
        answers[name] = json.loads(printed.getvalue())
    # What a kill leaves: the run's start and a checkpoint. `answers` has how it would have ended.
    shutil.rmtree("unfinished")
    main(f"{COMMANDS['unfinished']} --steps 2 --out unfinished".split())
    for name in ("run.json", "weights.safetensors", "metrics.jsonl"):
        Path("unfinished", name).unlink()

    predictor = fs.load("images").adapt({name: f"scans/{name}" for name in ("tissue0", "tissue5")})
    predictor.save("images-predictor")
    answers["images-predictor"] = predictor.predict_proba("scans/tissue2").tolist()
    x, y = arrays()
    (learner := fit_arrays(4, "arrays-checkpoints")).save("arrays")
    (predictor := learner.adapt(x[y < 2], y[y < 2])).save("arrays-predictor")
    answers["arrays-predictor"] = predictor.predict_proba(x[:6]).tolist()
    answers["arrays-extended"] = [row["loss"] for row in fit_arrays(6, None).history]

    shutil.rmtree("scans")
    for path in (*Path().rglob(".lock"), *Path("comparison").glob("*.[cmt]*")):
        path.unlink()
    Path("answers.json").write_text(json.dumps(answers, indent=1) + "\n")
