"""`compare`, `tune`, `--delta auto`, `report`, and evaluation across domains."""

import base64
import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import flatshot as fs
from flatshot.datasets import Tasks
from flatshot.experiments import tables
from flatshot.experiments.experiment import DELTAS
from flatshot.experiments.intervals import paired_difference

pytestmark = pytest.mark.usefixtures("in_a_scratch_folder")
QUICK = "--episodes 4 --validation-episodes 3 --meta-batch 2 --width 4 --path plain"


@pytest.fixture(autouse=True)
def _brief_timing(monkeypatch):
    monkeypatch.setattr("flatshot.experiments.costs._SECONDS_OF_TIMING", 0)


@pytest.fixture
def drawn(monkeypatch):
    """The split and key of every episode that is drawn."""
    record, keys = [], Tasks.keys

    def recording(tasks, *arguments, **options):
        result = keys(tasks, *arguments, **options)
        record.extend((tasks.split, key) for key in result.tolist())
        return result

    monkeypatch.setattr(Tasks, "keys", recording)
    return record


@pytest.mark.parametrize("seeds", [2, 3, 10])
def test_with_no_true_difference_the_interval_covers_zero_95_times_in_100(seeds):
    generator, covered = np.random.default_rng(0), 0
    for _ in range(3000):
        shared_episodes = generator.normal(0, 0.1, (seeds, 50))
        first, second = (
            {"name": name, "scores": list(noise.mean(1) + generator.normal(0.8, 0.02, seeds))}
            for name in "ab"
            for noise in [shared_episodes + generator.normal(0, 0.05, (seeds, 50))]
        )
        covered += paired_difference(first, second, "accuracy")["verdict"] == "within noise"
    assert covered / 3000 == pytest.approx(0.95, abs=0.015)


@pytest.mark.parametrize(
    ("scores", "metric", "verdict"),
    [
        ([0.6, 0.81, 1.0], "accuracy", "b is better"),
        ([0.6, 0.81, 1.0], "mse", "a is better"),
        ([0.6, 0.6, 1.0], "accuracy", "within noise"),
        ([0.6, None, 1.0], "mse", "unknown: a run diverged"),
        ([0.6], "mse", "unknown: one seed has no interval"),
    ],
)
def test_the_verdict_is_paired_and_knows_which_way_is_better(scores, metric, verdict):
    first = {"name": "a", "scores": [0.5, 0.7, 0.9][: len(scores)]}
    assert paired_difference(first, {"name": "b", "scores": scores}, metric)["verdict"] == verdict


def test_methods_are_compared_on_the_same_episodes_as_train_would_run_them(run, drawn, monkeypatch):
    monkeypatch.setattr("flatshot.experiments.comparison._cost_of_a_step", lambda _: {"ms_per_step": 1, "peak_mib": 1})
    result = run(f"compare sinusoid --methods maml,dgs-maml --delta 0.3 --seeds 2 --steps 3 --out out {QUICK}")
    assert drawn[: len(drawn) // 2] == drawn[len(drawn) // 2 :]
    maml, dgs = result["methods"]
    assert dgs["scores"][1] == run(f"train sinusoid --delta 0.3 --seed 1 --steps 3 --out alone {QUICK}")["mse"]
    (difference,) = result["differences"]
    gaps = np.subtract(dgs["scores"], maml["scores"])
    assert (difference["mean"], difference["ci95"]) == pytest.approx(
        (gaps.mean(), 12.7062 * np.ptp(gaps) / 2), rel=1e-4
    )

    with Path("out/comparison.csv").open(encoding="utf-8-sig") as file:
        assert [float(row["mean"]) for row in csv.DictReader(file)] == [maml["mean"], dgs["mean"]]
    for name in ("comparison.md", "comparison.tex"):
        assert f"{dgs['mean']:#.3g}" in Path("out", name).read_text(encoding="utf-8")


def test_a_sweep_at_equal_time_gives_cheaper_methods_more_steps(run, monkeypatch):
    def cost(experiment):
        return {"ms_per_step": 1 if experiment.config.method == "maml" else 3, "peak_mib": 1}

    monkeypatch.setattr("flatshot.experiments.comparison._cost_of_a_step", cost)
    result = run(
        f"compare sinusoid --methods maml,dgs-maml --sweep delta=0.01,0.1 --seconds 0.006 --seeds 1 --out out {QUICK}"
    )
    steps = {row["name"]: fs.load(Path("out", row["runs"][0])).steps_taken for row in result["methods"]}
    assert steps == {"maml": 6, "dgs-maml delta=0.01": 2, "dgs-maml delta=0.1": 2}
    assert fs.load(Path("out", result["methods"][2]["runs"][0])).method.inner.delta == 0.1


def test_tuning_gives_each_method_the_same_budget_and_a_divergence_is_reported(run):
    result = run(f"compare sinusoid --methods maml,cml --tune 2 --seeds 1 --steps 2 --out tuned {QUICK}")
    for row in result["methods"]:
        again = run(f"train sinusoid --config tuned/{row['name']}/tuning/config.toml --out {row['name']}")
        assert again["mse"] == row["scores"][0]
        assert row["ms_per_step"] > 0 and 0 < row["peak_mib"] < 1
    result = run(
        f"compare sinusoid --method maml --inner-steps 9 --sweep inner-lr=0.001,99 --steps 2 --out wild {QUICK}"
    )
    assert [row["Verdict"] for row in tables.tables(result)[1]] == ["unknown: a run diverged"]


def test_tuning_never_reads_test_classes_and_resumes(run, refused, drawn):
    command = f"tune digits --alpha 0.1 --steps 2 {QUICK}"
    assert run(f"{command} --trials 2 --out stopped")["trials"] == 2
    episodes_of_two_trials = len(drawn)
    resumed = run(f"{command} --trials 3 --out stopped")
    assert len(drawn) == 1.5 * episodes_of_two_trials
    assert resumed["best"] == run(f"{command} --trials 3 --out whole")["best"]
    assert set(resumed["best"]) == {"inner_lr", "outer_lr", "delta"}
    assert {split for split, _ in drawn} == {"train", "val"}
    assert "seed = 0, not 1" in refused(f"{command} --seed 1 --out stopped")

    run("train digits --config stopped/config.toml --out run")
    method = fs.load("run").method
    assert (method.outer.alpha, method.outer.delta) == (0.1, resumed["best"]["delta"])


def test_a_trial_that_falls_behind_is_pruned(run):
    assert run(f"tune sinusoid --method maml --steps 10 --trials 10 {QUICK}")["pruned"] > 0


def test_delta_auto_takes_the_candidate_that_validates_best(run, refused):
    options = f"--steps 4 --validate-every 4 {QUICK}"
    run(f"train sinusoid --delta auto --out auto {options}")
    validation = {}
    for delta in DELTAS:
        run(f"train sinusoid --delta {delta} --out {delta} {options}")
        validation[delta] = json.loads(Path(f"{delta}/metrics.jsonl").read_text())["validation"]["mse"]
    assert json.loads(Path("auto/run.json").read_text())["settings"]["delta"] == min(validation, key=validation.get)
    assert "no use for delta" in refused("train sinusoid --method maml --delta auto --out other")


def test_a_run_is_evaluated_on_another_size_channel_count_and_number_of_ways(run, pictures):
    from PIL import Image

    run("train digits --method maml --steps 100 --out grey --episodes 4 --validation-episodes 4 --width 16")
    assert run("evaluate grey --ways 8 --episodes 20")["accuracy"] > 0.4
    assert run("evaluate grey --ways 2 --episodes 20")["accuracy"] > 0.65
    assert run("evaluate grey --data pictures --ways 2")["data"].endswith("pictures")

    for path in Path("pictures").rglob("*.png"):
        Image.open(path).resize((20, 20)).convert("P", palette=Image.Palette.WEB).convert("RGB").save(path)
    run(f"train pictures --ways 2 --channels 3 --method protonet --steps 0 --out colour {QUICK} --width 32")
    assert run("evaluate colour --data digits --ways 5 --shots 5 --episodes 20")["accuracy"] > 0.4


def test_a_comparisons_report_stands_alone_and_keeps_names_as_text(run, pictures, monkeypatch):
    monkeypatch.setitem(fs.analysis.pac_bayes.__kwdefaults__, "draws", 3)
    hostile = "<script>$x_{&"
    Path("pictures").rename(hostile)
    result = run(f"compare {hostile} --ways 2 --methods cml,protonet --seeds 2 --steps 2 --out <b> {QUICK}")
    page = Path(run("report <b>")["report"]).read_text(encoding="utf-8")
    assert "<script" not in page and "&lt;script&gt;$x_{&amp;" in page and "<h1>&lt;b&gt;</h1>" in page
    assert all(source.startswith("data:") for source in re.findall(r'(?:src|href)="([^"]*)', page))
    images = [base64.b64decode(image) for image in re.findall(r'base64,([^"]*)', page)]
    assert len(images) == 8 and all(b"<svg" in image for image in images)
    for expected in (
        tables.tables(result)[0][0]["Accuracy, %"],
        "(vacuous)",
        "an estimate",
        "protonet has no inner loop",
    ):
        assert expected in page
    assert r"\<script\>\$x\_{\&" in tables.markdown(result)
    assert r"\ensuremath{<}script\ensuremath{>}\$x\_\{\&" in tables.latex(result)


def test_a_run_of_the_users_own_model_still_gets_its_curves(run):
    learner = fs.Learner(torch.nn.Linear(1, 1), fs.method("maml", inner_lr=0.01), engine=fs.Engine("plain"))
    learner.fit(fs.datasets.load("sinusoid").train, 2).save("run")
    page = Path(run("report run")["report"]).read_text(encoding="utf-8")
    assert "Training loss" in page and "used your own model" in page


def test_training_logs_to_tensorboard(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run(f"train sinusoid --steps 4 --validate-every 2 --tensorboard --out run {QUICK}")
    logged = EventAccumulator("run/tensorboard").Reload().Scalars("validation/mse")
    rows = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert [event.value for event in logged] == pytest.approx([row["validation"]["mse"] for row in rows])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--methods maml", "nothing to compare"),
        ("--methods maml,dgs", "unknown method 'dgs'"),
        ("--methods maml,cml --alpha 0.1", "no use for alpha"),
        ("--methods maml,cml --seconds 1 --steps 5", "not both"),
        ("--sweep delta", "--sweep takes"),
        ("--sweep delta=1,x", "delta must be a number"),
        ("--sweep dleta=1,2", "did you mean 'delta'"),
    ],
)
def test_a_bad_comparison_is_refused_before_it_starts(options, message, refused):
    assert message in refused(f"compare sinusoid {options} --out out")
    assert not Path("out").exists()


def test_a_comparison_shows_the_rates_that_each_method_was_trained_with(run):
    result = run(f"compare digits --methods maml,reptile,protonet --seeds 1 --steps 1 --out out {QUICK}")
    shown = [[row[title] for title in ("Inner LR", "Inner steps", "Outer LR")] for row in tables.tables(result)[0]]
    used = [json.loads(Path("out", row["runs"][0], "run.json").read_text())["settings"] for row in result["methods"]]
    assert shown[:2] == [[f"{each[key]:g}" for key in ("inner_lr", "inner_steps", "outer_lr")] for each in used[:2]]
    assert shown[0] != shown[1] and shown[2] == ["-", "-", f"{used[2]['outer_lr']:g}"]


def test_tuning_needs_no_right_to_make_symbolic_links(run, monkeypatch):
    def forbidden(*_):
        raise PermissionError("A required privilege is not held by the client")

    monkeypatch.setattr("os.symlink", forbidden)
    assert run(f"tune sinusoid --method maml --steps 1 --trials 1 {QUICK}")["trials"] == 1
