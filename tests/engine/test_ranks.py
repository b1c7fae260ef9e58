"""Several ranks on loopback give what one process gives."""

import json
import os
import socket
import subprocess
import sys
import time

import pytest
import torch
from processes import checkpoints_of, wait_for
from torch import nn
from zoo import assert_close

import flatshot as fs

pytestmark = pytest.mark.usefixtures("in_a_scratch_folder")
TRAIN = "train sinusoid --meta-batch 5 --validation-episodes 5 --episodes 7 --schedule constant --path plain --json"


def launch(ranks, *arguments):
    """As torchrun does, but with nobody to tell the others when one dies."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(ranks), **LOOPBACK}
    shared["PYTHONPATH"] = os.pathsep.join(sys.path)  # This file is also their script, and imports the tests' helpers.
    return [
        subprocess.Popen(
            [sys.executable, *arguments],
            env=os.environ | shared | {"RANK": str(rank)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(ranks)
    ]


LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
}


def outputs_of(processes, status=0):
    outputs = [process.communicate(timeout=200) for process in processes]
    assert [process.returncode for process in processes] == [status] * len(processes), outputs
    return outputs


def train_each_method(seed, **engine):
    """Five tasks divide evenly among neither two nor three ranks, and with one task some ranks have none."""
    waves, results = fs.datasets.load("sinusoid"), []
    for name, meta_batch, path in (
        ("maml", 5, "plain"),
        ("dgs-maml", 5, "tuned"),
        ("cml", 5, "plain"),
        ("cml", 1, "plain"),
    ):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(1, 6), nn.Tanh(), nn.BatchNorm1d(6), nn.Dropout(0.2), nn.Linear(6, 1)).double()
        learner = fs.Learner(model, fs.method(name, inner_lr=0.01, inner_steps=2), engine=fs.Engine(path, **engine))
        learner.fit(waves.train, 3, meta_batch=meta_batch)
        learner.engine = fs.Engine("plain", **engine)
        results.append((learner.state_dict(), learner.evaluate(waves.test, 7).scores))
    return results


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_equal_one_process(ranks):
    processes, alone = launch(ranks, __file__), train_each_method(0)
    outputs_of(processes)
    for rank in range(ranks):
        assert_close(torch.load(f"rank-{rank}.pt"), alone)


def test_torchrun_prints_once_and_a_run_resumes_on_another_number_of_ranks(run):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        torchrun += ["--master-port", str(free.getsockname()[1])]
    command = [*torchrun, "-m", "flatshot", *TRAIN.split(), "--out", "run", "--steps", "8"]
    run(f"{TRAIN} --steps 4 --out run")
    finished = subprocess.run(command, env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=200)
    assert finished.returncode == 0, finished.stderr
    assert json.loads(finished.stdout)["resumed_from"] == 4
    assert finished.stderr.count("step 8:") == 1
    resumed, alone = run(f"{TRAIN} --steps 12 --out run"), run(f"{TRAIN} --steps 12 --out alone")
    assert (resumed["resumed_from"], resumed["mse"]) == (8, pytest.approx(alone["mse"], rel=1e-4))


def test_a_dead_rank_ends_the_job_and_the_first_saves():
    first, second = launch(2, "-m", "flatshot", *TRAIN.split(), "--steps", "1000000", "--out", "run")
    try:
        wait_for(lambda: checkpoints_of("run"), first)
        before = checkpoints_of("run")
        time.sleep(0.3)
        second.kill()
        assert "another rank" in outputs_of([first], status=2)[0][1].splitlines()[-1]
        assert checkpoints_of("run")[-1] > before[-1]
    finally:
        first.kill(), second.kill()


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    # Each rank starts from other weights, and must take the first's.
    torch.save(train_each_method(rank, distributed=True), f"rank-{rank}.pt")
    torch.distributed.destroy_process_group()
