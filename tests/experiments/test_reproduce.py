"""`reproduce`: every table runs, budgets hold, and the committed page says what the committed results do."""

import itertools
import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import flatshot as fs
from flatshot.core.inputs import ImageInputs
from flatshot.datasets import BENCHMARKS
from flatshot.datasets.graphs import LabelledGraph, split_graph
from flatshot.datasets.splitting import SPLITS, Labelled
from flatshot.datasets.stores import Pixels
from flatshot.experiments.reproduction.budget import Clock, Pace, resolved
from flatshot.experiments.reproduction.definitions import every_table, read_table
from flatshot.experiments.reproduction.page import page
from flatshot.experiments.setup import make_method

ROOT = Path(__file__).parents[2]
TINY = "--steps 1 --episodes 2 --validation-episodes 1 --width 2 --meta-batch 1 --queries 1 --path plain"
OWN = """
seeds = 2
pairs = [["maml", "cml"]]
[settings]
data = "sinusoid"
steps = 6
episodes = 20
validation_episodes = 20
path = "plain"
meta_batch = 2
shortened = { outer_lr = 0.02 }
[columns]
few = { shots = 2 }
many = { shots = 4 }
[rows]
maml = { method = "maml", published = [1.5, 0.5], inner_lr = [0.01, 0.02] }
cml = { method = "cml" }
dagger = { method = "cml", predict_with = "co-learner" }
"""
pytestmark = pytest.mark.usefixtures("in_a_scratch_folder")


@pytest.fixture
def own():
    Path("own.toml").write_text(OWN)


@pytest.fixture
def paces(monkeypatch):
    """A step of MAML takes a second, one of any other method three, and an episode a hundredth."""
    monkeypatch.setattr(Clock, "pace", lambda _, cell: Pace(1 if cell.settings["method"] == "maml" else 3, 0.01, 0, 0))


@pytest.fixture
def stand_ins(monkeypatch):
    """Noise in place of every benchmark that would be downloaded."""

    def images(_):
        classes = {split: [f"{split}{number}" for number in range(100)] for split in SPLITS}
        members = dict(zip(itertools.chain(*classes.values()), torch.arange(3600).split(12), strict=True))
        pixels = torch.randint(256, (3600, 1, 4, 4), dtype=torch.uint8)
        return Labelled(Pixels(pixels), members, classes, ImageInputs((1, 4, 4)))

    def nodes(seed):
        graph = LabelledGraph(torch.rand(90, 3), torch.randint(90, (2, 100)), torch.arange(90) % 15)
        return split_graph(graph, (5, 5, 5), seed)

    for name, benchmark in BENCHMARKS.items():
        if benchmark.read is not None:
            monkeypatch.setitem(
                BENCHMARKS, name, replace(benchmark, read=images if benchmark.kind == "image" else nodes)
            )
    monkeypatch.setattr("flatshot.experiments.costs._SECONDS_OF_TIMING", 0)


@pytest.mark.parametrize("table", every_table(), ids=lambda table: table.name)
def test_every_cell_resolves_and_every_row_and_column_runs(table, run, stand_ins):
    assert all(make_method(resolved(cell).settings) for cell in table.cells)
    chosen = {
        cell.name for axis in ("row", "column") for cell in {getattr(each, axis): each for each in table.cells}.values()
    }
    cells = run(f"reproduce {table.name} {TINY} --seeds 1 --cell {' --cell '.join(sorted(chosen))}")["cells"]
    assert {cell["cell"] for cell in cells} == chosen
    assert all(cell["mean"] >= 0 and cell["shortened"] and cell["changed"]["width"] == 2 for cell in cells)


def test_the_manuals_own_table_runs(run):
    manual = (ROOT / "docs/reproducing.md").read_text(encoding="utf-8")
    Path("OWN.TOML").write_text(manual.split("```toml\n")[1].split("```")[0], encoding="utf-8")
    cells = run(f"reproduce OWN.TOML {TINY} --seeds 1")["cells"]
    assert [cell["published"] for cell in cells] == [1.13, 0.77, None, None]


def test_the_listing_has_each_table_with_its_cost(run):
    listed = {table["name"]: table for table in run("reproduce")}
    files = (ROOT / "src/flatshot/experiments/reproduction/tables").glob("*.toml")
    assert set(listed) == {file.stem for file in files} - {"index"}
    assert all(table["cpu_hours"] > 0 for table in listed.values())
    assert listed["cml-omniglot"]["cells"] == ["maml/1-shot", "maml/5-shot", "cml/1-shot", "cml/5-shot"]


def test_a_protocol_lies_under_the_table_and_allows_for_the_papers_sum():
    (maml,), (dgs,) = (read_table("dgs-mini-imagenet").select([f"{row}/1-shot"]) for row in ("maml", "dgs-maml-0.05"))
    assert (dgs.settings["inner_lr"], dgs.settings["delta"], dgs.published) == (2 * maml.settings["inner_lr"], 2, 46.65)
    assert (dgs.settings["norm"], dgs.settings["adapts"], dgs.settings["steps"]) == ("transductive", "no-norm", 60000)


def test_a_cell_is_the_training_that_its_settings_describe(run, own):
    (cell,) = run("reproduce own.toml --cell maml/many")["cells"]
    options = "--steps 6 --episodes 20 --validation-episodes 20 --path plain --meta-batch 2 --shots 4 --inner-lr 0.02"
    alone = [run(f"train sinusoid --method maml {options} --seed {seed} --out {seed}")["mse"] for seed in (0, 1)]
    assert cell["scores"] == alone and cell["mean"] == pytest.approx(sum(alone) / 2)
    assert (cell["published"], cell["shortened"], cell["changed"]) == (0.5, False, {})
    assert run(cell["command"].removeprefix("flatshot "))["cells"] == [cell]


def test_finished_cells_are_not_trained_again_and_a_dagger_shares_its_training(run, own, monkeypatch):
    (cml,) = run("reproduce own.toml --cell cml/few")["cells"]
    monkeypatch.setattr(fs.Learner, "fit", None)
    again, dagger = run("reproduce own.toml --cell cml/few --cell dagger/few")["cells"]
    assert again == cml and dagger["mean"] != cml["mean"]


def test_a_budget_cuts_every_cell_alike_and_says_so(run, own, paces):
    maml, cml = run("reproduce own.toml --cell maml/few --cell cml/few --budget 0.5m")["cells"]
    assert maml["steps"] == cml["steps"] == 3 and maml["shortened"] and cml["shortened"]
    assert 2 * (1 + 3) * maml["steps"] + 4 * 0.01 * 4 * maml["episodes"] <= 30
    rates = {json.loads(file.read_text())["settings"]["outer_lr"] for file in Path("results").rglob("run.json")}
    assert rates == {0.02}
    assert run(maml["command"].removeprefix("flatshot "))["cells"][0]["scores"] == maml["scores"]
    (roomy,) = run("reproduce own.toml --cell maml/few --budget 1h")["cells"]
    assert (roomy["steps"], roomy["shortened"]) == (6, False)


def test_an_estimate_trains_nothing(run, own, paces):
    (row,) = run("reproduce own.toml --cell cml/few --estimate")
    assert row["seconds"] == pytest.approx(2 * (6 * 3 + 60 * 0.01))  # Two validations and the test.
    assert not Path("results").exists()


def test_equal_time_gives_a_costlier_method_fewer_steps_and_tuning_is_shared(run, paces):
    table = OWN.replace("many = { shots = 4 }", 'timed = { shots = 2, equal_time = "maml" }')
    Path("own.toml").write_text("trials = 2\n" + table)
    few, timed = run("reproduce own.toml --cell cml --seeds 1")["cells"]
    assert (few["steps"], timed["steps"], timed["shortened"]) == (6, 2, False)
    assert few["tuned"] == timed["tuned"] and set(few["tuned"]) == {"inner_lr", "outer_lr", "co_learner"}


def test_the_page_keeps_the_fullest_result_and_drops_one_whose_recipe_changed(run, own):
    maml, cml = run("reproduce own.toml --cell maml/few --cell cml/few")["cells"]
    run("reproduce own.toml --cell maml/few --steps 2 --page page.md")
    text = Path("page.md").read_text(encoding="utf-8")
    assert f"| maml | {maml['mean']:#.3g} ± {maml['ci95']:#.3g} (1.5) | not run (0.5) |" in text
    assert f"| cml − maml | few | {cml['mean'] - maml['mean']:+#.3g}" in text
    Path("own.toml").write_text(OWN.replace("meta_batch = 2", "meta_batch = 3"))
    assert "| maml | not run (1.5) |" in page(Path("results"), [read_table("own.toml")])


def test_a_jpeg_copy_of_a_benchmark_is_called_one(run, stand_ins, monkeypatch):
    monkeypatch.setenv("FLATSHOT_DATA", "data")
    command = f"reproduce cml-fc100 --cell maml/1-shot {TINY} --page page.md"
    assert not run(command)["cells"][0]["re_encoded"]
    Path("data/fc100/train/apple").mkdir(parents=True)
    Path("data/fc100/train/apple/0.jpg").touch()
    run(command)
    assert "shortened, re-encoded copy" in Path("page.md").read_text(encoding="utf-8")


def test_the_committed_page_is_that_of_the_committed_results():
    text = page(ROOT / "results", every_table())
    assert text == (ROOT / "docs/results.md").read_text(encoding="utf-8")
    files = [file for file in (ROOT / "results").glob("*/*.json") if file.parent.name != "runs"]
    assert text.count("| flatshot reproduce ") == len(files), (
        "a result's recipe has changed: run it again, or delete it"
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("cml-omniglott", "did you mean 'cml-omniglot'"),
        ("cml-omniglot --cell cml/1shot", "did you mean 'cml/1-shot'"),
        ("cml-omniglot --budget soon", "such as 90s"),
        ("cml-omniglot --budget 0m", "above zero"),
        ("cml-omniglot --budget 5m --steps 3", "not both"),
        ("cml-omniglot --seeds 0", "seeds must be"),
        ("all --cell maml", "one table"),
        ("missing.toml", "No such file"),
        ("own.toml --page own.toml", "not overwritten"),
    ],
)
def test_bad_arguments_are_refused(arguments, message, refused, own):
    assert message in refused(f"reproduce {arguments}")
    assert Path("own.toml").read_text() == OWN and not Path("results").exists()


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ('data = "sinusoid"', "", "gives no 'data'"),
        ("[0.01, 0.02]", "[0.01]", "1 values, for 2 columns"),
        ("meta_batch", "metabatch", "did you mean 'meta_batch'"),
        ("seeds = 2", "seed = 2", "did you mean 'seeds'"),
        ('["maml", "cml"]', '["maml", "cnl"]', "unknown row 'cnl'"),
        ('["maml", "cml"]', '"maml", "cml"', "two rows"),
        ('cml = { method = "cml" }', 'cml = "cml"', "cml must be a table"),
        ('cml = { method = "cml" }', 'cml = { method = "cnl" }', "unknown method 'cnl'"),
        ("[rows]", "[rows", "own.toml"),
    ],
)
def test_a_bad_table_is_refused_before_any_training(before, after, message, refused):
    Path("own.toml").write_text(OWN.replace(before, after))
    assert message in refused("reproduce own.toml")
    assert not Path("results").exists()
