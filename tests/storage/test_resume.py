"""A run survives being stopped, killed and starved of disk, and ends as if it had not been."""

import errno
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from processes import checkpoints_of, wait_for
from torch import nn
from zoo import assert_close

import flatshot as fs
from flatshot.experiments.recipes import resolve
from flatshot.storage import runs

pytestmark = pytest.mark.usefixtures("in_a_scratch_folder")
TRAIN = (
    "train sinusoid --method cml --outer sagm --meta-batch 2 --validate-every 10 --validation-episodes 3 --episodes 4"
)
QUICK = f"{TRAIN} --path plain"
# Saving after every step, slowly, puts many kills inside a save.
ALWAYS_SAVING = """
import os, sys, time
from flatshot.storage import checkpoints
from flatshot import cli
checkpoints._LEAST_SECONDS = checkpoints._SHARE_LOST = 0
sync = os.fsync
os.fsync = lambda file: (time.sleep(0.01), sync(file))
sys.exit(cli.main())
"""


class Stop(Exception):
    pass


def start(command, program=("-m", "flatshot")):
    return subprocess.Popen(
        [sys.executable, *program, *command.split()], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


def results_of(run):
    return [Path(run, name).read_bytes() for name in ("weights.safetensors", "metrics.jsonl")]


def test_a_run_killed_at_random_ends_with_the_same_bytes(run):
    kills, chance = int(os.environ.get("FLATSHOT_KILLS", 3)), random.Random(0)
    command = f"{TRAIN} --steps {30 * kills}"
    whole, inside_a_save = run(f"{command} --out whole"), 0
    for kill in range(kills):
        before = checkpoints_of("killed")
        with start(f"{command} --out killed", ("-c", ALWAYS_SAVING)) as process:
            wait_for(lambda before=before: checkpoints_of("killed")[-1:] > before[-1:], process)
            time.sleep(chance.uniform(0, 0.2))
            if kill == 0:
                wait_for(lambda: any(Path("killed/checkpoints").glob(".step-*")), process)
            process.kill()
        inside_a_save += any(Path("killed/checkpoints").glob(".step-*"))
    resumed = run(f"{command} --out killed")
    print(f"{inside_a_save} of {kills} kills were inside a save")
    assert whole["resumed_from"] is None and kills <= resumed["resumed_from"] < 30 * kills
    assert results_of("killed") == results_of("whole") and resumed["mse"] == whole["mse"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_first(number):
    def interrupt(fit):
        if fit.step == 3:
            os.kill(os.getpid(), number)

    before = signal.getsignal(number)
    with pytest.raises(KeyboardInterrupt if number == signal.SIGINT else SystemExit):
        dropout_learner().fit(fs.datasets.load("sinusoid").train, 9, checkpoints="checkpoints", report=interrupt)
    assert [path.name for path in checkpoints_of(".")] == ["step-0000000003.checkpoint"]
    assert signal.getsignal(number) is before


def test_a_second_process_is_refused_and_ctrl_c_ends_the_first_quietly(refused):
    with start(f"{QUICK} --steps 1000000 --out run") as process:
        try:
            wait_for(lambda: checkpoints_of("run"), process)
            assert "in use by another process" in refused(f"{QUICK} --steps 1000000 --out run")
        finally:
            process.send_signal(signal.SIGINT)
        assert b"Traceback" not in process.communicate()[1] and process.returncode == 130


def dropout_learner(**options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1, 8), nn.Dropout(0.3), nn.Tanh(), nn.Linear(8, 1))
    return fs.Learner(model, fs.method("maml++", inner_lr=0.01, inner_steps=2), engine=fs.Engine("plain"), **options)


@pytest.mark.parametrize("scheduled", [False, True])
def test_fit_resumes_with_its_optimiser_schedule_dropout_and_best_weights(scheduled, monkeypatch):
    monkeypatch.setattr("flatshot.storage.checkpoints._LEAST_SECONDS", 0)
    monkeypatch.setattr("flatshot.storage.checkpoints._SHARE_LOST", 0)
    waves = fs.datasets.load("sinusoid")

    def fit(checkpoints, stop_at=None):
        def report(fit):
            if fit.step == stop_at:
                raise Stop

        learner = dropout_learner(outer_lr=0.3)
        schedule = torch.optim.lr_scheduler.ExponentialLR(learner.optimizer, 1.1) if scheduled else "constant"
        plan = {"schedule": schedule, "validate_every": 2, "validation_episodes": 5, "checkpoints": checkpoints}
        return learner.fit(waves.train, 12, validate=waves.val, report=report, **plan)

    whole = fit(None)
    for stop_at in (4, 12):
        with pytest.raises(Stop):
            fit("checkpoints", stop_at)
    resumed = fit("checkpoints")
    assert_close(resumed.state_dict(), whole.state_dict(), tolerance=0)
    assert resumed.history == whole.history
    assert whole.evaluate(waves.val, 5).mse < whole.history[-1]["validation"]["mse"]
    with pytest.raises(fs.FlatshotError, match=r"rate = 0\.3, not 0\.001"):
        dropout_learner().fit(waves.train, 12, checkpoints="checkpoints")


def test_a_finished_run_repeats_its_result_extends_and_refuses_other_settings(run, refused):
    command = f"{QUICK} --schedule constant --out run"
    first, files = run(f"{command} --steps 10"), results_of("run")
    assert run(f"{command} --steps 10") == first | {"resumed_from": 10}
    assert "inner_lr = 0.01, not 0.02" in refused(f"{command} --steps 10 --inner-lr 0.02")
    assert "steps = 10, not 5" in refused(f"{command} --steps 5")
    assert results_of("run") == files

    assert run(f"{command} --steps 20")["resumed_from"] == 10
    run(f"{command}2 --steps 20")
    assert results_of("run") == results_of("run2")
    shutil.rmtree("run/checkpoints")
    assert "no checkpoint" in refused(f"{command} --steps 30")
    assert run("evaluate run")["mse"] == run("evaluate run2")["mse"]


def test_a_damaged_checkpoint_is_named_and_the_one_before_it_serves(run, refused):
    command = f"{QUICK} --schedule constant --out run"
    for steps in (10, 20):
        run(f"{command} --steps {steps}")
    older, newer = checkpoints_of("run")
    for damaged in (newer.read_bytes()[:-9], newer.read_bytes().replace(b"\x00\x00", b"\x00\x01", 1)):
        newer.write_bytes(damaged)
        assert f"{newer.name} is cut short or altered; delete it to go on from {older.name}" in refused(
            f"{command} --steps 30"
        )
    newer.unlink()
    assert run(f"{command} --steps 30")["resumed_from"] == 10


def test_a_full_disk_is_named_and_loses_nothing(run, capsys, monkeypatch):
    def full(file):
        if os.fstat(file).st_size > 10_000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    first = run(f"{QUICK} --steps 10 --out run")
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert fs.cli.main(f"{QUICK} --steps 20 --out run".split()) == 2
    assert "No space left on device" in capsys.readouterr().err.splitlines()[-1]
    assert run("evaluate run")["mse"] == first["mse"]
    assert run(f"{QUICK} --steps 20 --out run")["resumed_from"] == 10


def test_a_run_that_diverges_at_once_does_not_block_its_folder(run, capsys):
    assert fs.cli.main(f"{QUICK} --steps 5 --inner-steps 9 --inner-lr 99 --out run".split()) == 2
    assert "not finite at step 1" in capsys.readouterr().err
    assert run(f"{QUICK} --steps 5 --out run")["resumed_from"] is None


def test_a_comparison_at_equal_time_resumes_with_the_steps_it_first_chose(run, refused, monkeypatch):
    costs = iter(range(1, 9))
    monkeypatch.setattr(
        "flatshot.experiments.comparison._cost_of_a_step", lambda _: {"ms_per_step": next(costs), "peak_mib": 1}
    )
    command = "compare sinusoid --methods maml,cml --seconds 0.004 --episodes 4 --path plain --out out"
    command += " --validation-episodes 2"
    first = run(f"{command} --seeds 2")
    shutil.rmtree("out/cml/seed-1")
    assert run(f"{command} --seeds 2") == first
    assert run(f"{command} --seeds 3")["methods"][1]["scores"][:2] == first["methods"][1]["scores"]
    assert "not 0.02" in refused(f"{command} --inner-lr 0.02")


@pytest.mark.parametrize("version", range(1, runs.FORMAT + 1))
def test_a_run_stored_in_each_format_opens_evaluates_and_extends(version, run):
    shutil.copytree(Path(__file__).parents[1] / "stored_runs" / f"format-{version}", "run")
    stored = json.loads(Path("run/run.json").read_text())
    assert run("evaluate run")["mse"] == pytest.approx(stored["result"]["mse"], rel=1e-4)
    assert run("train sinusoid --config run/run.json --steps 25 --out run")["resumed_from"] == 20


def test_a_run_keeps_its_defaults_when_a_later_release_has_others(run, monkeypatch):
    run(f"{QUICK} --steps 2 --out run")

    def later(source, asked):
        return fs.Config(resolve(source, asked).defaults | {"inner_lr": 0.003, "clip": 1}, asked)

    monkeypatch.setattr("flatshot.experiments.train.resolve", later)
    assert run(f"{QUICK} --steps 4 --out run")["resumed_from"] == 2
    assert (fs.load("run").method.inner_lr, fs.load("run").method.clip) == (0.01, None)
