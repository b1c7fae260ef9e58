"""`train`, `evaluate` and the listings, as a user runs them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import flatshot as fs
from flatshot.experiments.recipes import resolve
from flatshot.experiments.setup import make_method

QUICK = "--steps 2 --episodes 4 --validation-episodes 2 --meta-batch 2 --width 4 --path plain"
NOT_FOR_IMAGES = ("g-meta", "amm-gnn")
pytestmark = pytest.mark.usefixtures("in_a_scratch_folder")


def test_help_does_not_import_torch():
    code = "import sys; from flatshot.cli import main; main(['train', '--help']); sys.exit('torch' in sys.modules)"
    assert (
        "--inner-lr" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    )


def test_a_run_learns_describes_itself_and_evaluates_to_the_same_figure(run):
    trained = run("train digits --method cml --steps 60 --episodes 100 --out run")
    assert trained["accuracy"] > 0.75 and 0 < trained["ci95"] < 0.05
    assert (trained["episodes"], trained["norm"], trained["method"]) == (100, "support", "cml")
    assert run("evaluate run")["accuracy"] == trained["accuracy"]
    assert 0.4 < run("evaluate run --predict-with co-learner")["accuracy"] != trained["accuracy"]
    assert run("evaluate run --inner-steps 0")["accuracy"] < 0.3
    assert run("evaluate run --norm transductive --episodes 4")["norm"] == "transductive"

    description = json.loads(Path("run/run.json").read_text())
    assert description["versions"]["flatshot"] == fs.__version__
    assert description["settings"]["inner_lr"] == description["method"]["inner_lr"]
    assert description["result"]["accuracy"] == trained["accuracy"]
    assert json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])["step"] == 60


def test_regression_reports_mse_and_a_runs_description_repeats_it(run):
    first = run(f"train sinusoid --method sharp-maml --alpha 0.01 --seed 4 --out first {QUICK}")
    assert run("train sinusoid --config first/run.json --out again")["mse"] == first["mse"]
    assert run("train sinusoid --config first/run.json --seed 5 --out other")["mse"] != first["mse"]


def test_one_methods_rates_are_not_carried_to_another(run, refused):
    run(f"train sinusoid --method reptile --out first {QUICK}")
    assert "need not suit maml" in refused("train sinusoid --config first/run.json --method maml --out second")


def test_options_win_over_a_config_file(run):
    Path("config.toml").write_bytes(b'\xef\xbb\xbfmethod = "dgs-maml"\r\ninner-lr = 0.02\r\ndelta = 2\r\n')
    run(f"train sinusoid --config config.toml --inner-lr 0.001 --out run {QUICK}")
    method = fs.load("run").method
    assert (method.inner_lr, method.outer.delta) == (0.001, 2)


@pytest.mark.parametrize("method", [name for name in fs.methods.METHODS if name not in NOT_FOR_IMAGES])
def test_every_method_trains_by_name(method, run):
    assert run(f"train digits --method {method} --out run {QUICK}")["accuracy"] == run("evaluate run")["accuracy"]
    assert fs.load("run").method.name == method
    for source in fs.datasets.BENCHMARKS:
        assert make_method(resolve(source, {"method": method}).settings).name == method


@pytest.mark.parametrize("name", ["omniglot", "double-mnist", "triple-mnist", "fc100", "mini-imagenet"])
def test_the_image_benchmarks_train(name, run):
    """CIFAR-FS is slow to decode, and docs/record.md trains on it."""
    if not Path(os.environ.get("FLATSHOT_DATA", "none"), "mnist" if "mnist" in name else name).is_dir():
        pytest.skip(f"FLATSHOT_DATA has no {name}")
    assert (
        run(f"train {name} --method boil --inner sagm --outer sagm --co-learner 1 --out run {QUICK}")["episodes"] == 4
    )


def test_a_folder_trains_and_a_changed_one_cannot_leak_training_classes(run, refused, pictures):
    for index, folder in enumerate(sorted(Path("pictures").iterdir())):
        (split := Path("pictures", ("train", "train", "val", "test")[index // 2])).mkdir(exist_ok=True)
        folder.rename(split / folder.name)
    trained = run(f"train pictures --ways 2 --method maml --out run {QUICK}")
    assert run("evaluate run")["accuracy"] == trained["accuracy"]
    Path("pictures/train/class00").rename("pictures/test/class00")
    assert "'class00' was trained on" in refused("evaluate run")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("digits --method dgsmaml", "did you mean 'dgs-maml'"),
        ("digits --iner-lr 1", "--inner-lr"),
        ("omnigot", "did you mean 'omniglot'"),
        ("digits --inner-lr -0.1", "inner_lr must be a finite number that is not negative, not -0.1"),
        ("digits --outer-lr -1", "outer_lr must be"),
        ("digits --steps -1", "steps must be"),
        ("digits --steps many", "--steps"),
        ("digits --meta-batch 0", "meta_batch must be"),
        ("digits --episodes 0", "episodes must be"),
        ("digits --ways 17", "17 ways need 17 classes"),
        ("digits --norm batch", "unknown norm"),
        ("digits --device gpu", "cannot use device 'gpu'"),
        ("digits --model mlp", "mlp cannot read image inputs"),
        ("digits --predict-with co-learner", "no co-learner"),
        ("sinusoid --method protonet", "protonet compares classes"),
        ("digits --config absent.toml", "absent.toml"),
        ("pictures --ways 2 --shots 3 --queries 2", "has 4 examples but needs 5"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(options, message, refused, pictures):
    assert message in refused(f"train {options} --out run")
    assert not Path("run").exists()


def test_an_unreadable_image_is_named(refused, pictures):
    Path("pictures/class03/2.png").write_text("not a picture")
    assert str(Path("class03/2.png")) in refused("train pictures --ways 2 --out run")


def test_an_existing_run_is_never_overwritten(run, refused):
    run(f"train sinusoid --out run {QUICK}")
    before = {path: path.read_bytes() for path in Path("run").rglob("*.*") if path.name != ".lock"}
    assert "run" in refused(f"train sinusoid --method maml --out run {QUICK}")
    assert {path: path.read_bytes() for path in Path("run").rglob("*.*") if path.name != ".lock"} == before


def test_the_listings_name_everything_with_its_paper(run):
    assert [row["name"] for row in run("methods") if row["paper"]] == list(fs.methods.METHODS)
    assert [row["name"] for row in run("datasets") if row["terms"] and row["size"]] == list(fs.datasets.BENCHMARKS)


def test_a_folder_that_cannot_be_written_is_refused_before_training(refused):
    Path("file").touch()
    assert "file/run" in refused("train sinusoid --steps 1000000 --out file/run")


def test_a_folder_with_anything_else_in_it_is_left_alone(refused):
    Path("notes").mkdir(), Path("notes/mine.txt").touch()
    assert "never overwritten" in refused("train sinusoid --out notes")
    assert [path.name for path in Path("notes").iterdir()] == ["mine.txt"]
