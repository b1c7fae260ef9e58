"""A user's own models, methods and parts, from the command line and from config files."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import flatshot as fs

QUICK = "--steps 2 --episodes 4 --validation-episodes 2 --meta-batch 2 --path plain"
MINE = """
from dataclasses import dataclass

from torch import nn

import flatshot as fs

calls = []


class Net(nn.Module):
    def __init__(self, inputs, outputs, hidden):
        super().__init__()
        self.last, self.first = nn.Linear(hidden, outputs), nn.Linear(inputs, hidden)

    def forward(self, x):
        return self.last(self.first(x.flatten(1)).tanh())


def net(inputs, outputs, width=6):
    calls.append((inputs, outputs))
    return Net(inputs, outputs, width)


def plain(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 5), nn.Tanh(), nn.Linear(5, outputs))


def conv(channels, size, ways):
    return fs.models.conv4(channels, size, ways, width=4)


def needy(depth):
    return nn.Linear(1, depth)


def broken():
    return nn.Linear(1, undefined)


def nothing():
    pass


class Faulty(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)

    def forward(self, x):
        return x.absent


def misfit():
    return Net(3, 1, 2)


@dataclass(frozen=True)
class Damped(fs.methods.Direction):
    damping: float = 0.5
    repeats: int = 1
    is_signed: bool = False

    def __post_init__(self):
        if self.damping > 0.6:
            raise fs.FlatshotError("damping must be at most 0.6")

    def offset(self, gradient, *_):
        return -self.damping * gradient


fs.methods.register("damped", "A user's own", inner=Damped())
"""
pytestmark = pytest.mark.usefixtures("in_a_scratch_folder")


@pytest.fixture(autouse=True)
def forget(in_a_scratch_folder, forget_parts, monkeypatch):
    """Call it to be as in a new process."""

    def forget():
        sys.modules.pop("mine", None)
        forget_parts()

    Path("mine.py").write_text(MINE)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("flatshot.experiments.costs._SECONDS_OF_TIMING", 0)
    yield forget
    forget()


def described(folder):
    return json.loads(Path(folder, "run.json").read_text())


def write_visits():
    generator = np.random.default_rng(0)
    rows = pd.DataFrame(generator.normal(size=(400, 3)), columns=list("abc"))
    rows.assign(who=np.arange(400) // 20, kind=[f"k{n % 20}" for n in range(400)], level=rows.a * 2).to_csv(
        "visits.csv", index=False
    )


@pytest.mark.parametrize(
    ("data", "sizes"),
    [
        ("sinusoid --method anil", {"inputs": 1, "outputs": 1}),
        ("digits", {"inputs": 128, "outputs": 5}),
        ("digits --method cml --width 3 --head-layer last", {"inputs": 128, "outputs": 5, "width": 3}),
        ("visits.csv --target kind --features a,b --ways 2", {"inputs": 2, "outputs": 2}),
        ("visits.csv --target level --group who --features a,b", {"inputs": 2, "outputs": 1, "anchored": True}),
    ],
)
def test_an_own_model_is_made_for_the_data_and_made_again_to_evaluate(data, sizes, run):
    write_visits()
    trained = run(f"train {data} --model mine:net --out run {QUICK}")
    assert described("run")["model"] == {"name": "mine:net", "options": sizes}
    # It is found by running, and is not the last to be registered. No layer gives a difference of two outputs.
    assert described("run")["head"] == (None if "anchored" in sizes else "last")
    again = run("evaluate run --import mine")
    assert again["ci95"] == trained["ci95"] == run("evaluate run --model mine:net")["ci95"]


def test_an_own_model_is_seeded_and_is_never_taken_for_a_built_in_one(run):
    for seed, folder in [(1, "first"), (1, "again"), (2, "other")]:
        run(f"train digits --method maml --model mine:conv --seed {seed} --out {folder} {QUICK}")
    first, again, other = (described(folder)["weights_sha256"] for folder in ("first", "again", "other"))
    assert first == again != other
    model = fs.configure("digits", "maml", model="mine:conv").learner.model
    assert not fs.models.is_built_in(model) and fs.models.co_learner_for(model) is None


def test_a_run_never_calls_its_model_unless_this_command_names_the_module(run, refused, pictures):
    run(f"train pictures --ways 2 --method maml --model mine:net --out run {QUICK}")
    run("predict run --support pictures --save predictor --import mine")
    calls = sys.modules["mine"].calls
    calls.clear()
    for command in (
        "evaluate run",
        "evaluate run --import json",
        "predict run pictures --support pictures",
        "predict predictor pictures",
        "export predictor --out model.onnx",
        "train pictures --config run/run.json --out again",
        "train pictures --config run/begun.json --out again",
    ):
        assert "--import mine" in refused(command)
    assert "--import mine" in Path(run("report run")["report"]).read_text(encoding="utf-8")
    with pytest.raises(fs.FlatshotError, match="model="):
        fs.load("run")
    assert not calls

    assert run("predict predictor pictures --import mine") == run(
        "predict run pictures --support pictures --import mine"
    )
    run("train pictures --config run/run.json --import mine --out again")
    assert described("again")["weights_sha256"] == described("run")["weights_sha256"]
    learner = fs.load("run", model=sys.modules["mine"].net(**described("run")["model"]["options"]))
    assert learner.steps_taken == 2


def test_a_runs_defaults_cannot_name_code_either(run, refused):
    run(f"train sinusoid --out run {QUICK}")
    begun = Path("run/begun.json")
    begun.write_text(begun.read_text().replace('"mlp"', '"mine:net"'))
    assert "mine:net" in refused(f"train sinusoid --out run {QUICK}")
    assert "mine" not in sys.modules


def test_a_run_cannot_name_what_the_users_module_only_imports(run, refused):
    run(f"train sinusoid --model mine:plain --out run {QUICK}")
    record = Path("run/run.json")
    record.write_text(record.read_text().replace("mine:plain", "mine:nn.Identity"))
    for command in ("evaluate run", "train sinusoid --config run/run.json --out again"):
        assert "which mine does not define" in refused(f"{command} --import mine")


def test_a_report_diagnoses_an_own_model(run, monkeypatch):
    monkeypatch.setitem(fs.analysis.pac_bayes.__kwdefaults__, "draws", 2)
    run(f"train digits --method maml --model mine:net --out run {QUICK}")
    assert "Bound on the error" in Path(run("report run --import mine")["report"]).read_text(encoding="utf-8")


def test_an_own_part_gets_typed_settings_and_the_run_names_its_import(run, refused, forget):
    command = (
        f"train sinusoid --method damped --set damping=1e-1 --set repeats=2 --set is-signed=true --out run {QUICK}"
    )
    trained = run(f"{command} --import mine")
    assert fs.load("run").method.inner == sys.modules["mine"].Damped(0.1, 2, True)
    assert run("evaluate run --import mine --set damping=0.5")["mse"] != trained["mse"]
    assert "damped" in [row["name"] for row in run("methods --import mine")]
    assert "--import mine" in refused(command)
    forget()
    assert "--import mine" in refused("train sinusoid --config run/run.json --out again")
    assert run("train sinusoid --config run/run.json --import mine --out again")["mse"] == trained["mse"]
    assert run(f"{command} --import mine --steps 3")["resumed_from"] == 2


@pytest.mark.parametrize("own", ["damping = 0.25", "set = { damping = 0.25 }", 'set = ["damping=0.25"]'])
def test_a_config_file_names_own_code(own, run):
    Path("config.toml").write_text(f'import = ["mine"]\nmethod = "damped"\nmodel = "mine:plain"\n{own}')
    run(f"train sinusoid --config config.toml --out run {QUICK}")
    assert described("run")["method"]["inner"]["damping"] == 0.25 and described("run")["model"]["name"] == "mine:plain"


def test_own_methods_settings_and_models_are_compared_and_swept(run):
    sweeps = "--sweep damping=0.1,0.2 --sweep model=mlp,mine:plain"
    command = f"compare sinusoid --import mine --methods maml,damped {sweeps} --seeds 1 --out out {QUICK}"
    rows = run(command)["methods"]
    assert [row["name"] for row in rows[:3]] == [
        "maml model=mlp",
        "maml model=mine:plain",
        "damped model=mlp damping=0.1",
    ]
    last = described(Path("out", rows[-1]["runs"][0]))
    assert (last["model"]["name"], last["method"]["inner"]["damping"]) == ("mine:plain", 0.2)
    assert len({row["mean"] for row in rows}) == 6
    shutil.rmtree(Path("out", rows[-1]["runs"][0]))
    assert run(command)["methods"] == rows


def test_tuning_searches_an_own_parts_settings_and_its_config_repeats_the_best_trial(run, forget):
    own = "--import mine --method damped --model mine:plain --inner-lr 0.05"
    result = run(f"tune sinusoid {own} --trials 5 --validate-every 1 {QUICK}")
    assert set(result["best"]) == {"outer_lr", "damping"} and result["best"]["damping"] != 0.5
    assert result["pruned"]  # Some of the range is more than the part allows.
    forget()
    run("train sinusoid --config tuning/config.toml --out run")
    assert run("evaluate run --import mine --split val --episodes 2")["mse"] == result["validation"]["mse"]


@pytest.mark.parametrize(
    ("role", "part", "setting"),
    [("head", "cosine", "sharpness"), ("rates", "fading", "fade"), ("solver", "heavy-ball", "momentum")],
)
def test_an_own_part_is_trained_resumed_tuned_compared_and_predicts(
    role, part, setting, run, refused, pictures, forget
):
    source = Path(__file__).with_name("own_parts") / f"{role}.py"
    assert len(source.read_text().splitlines()) < 50
    shutil.copy(source, "mine.py")
    common = f"digits --import mine --width 8 --schedule constant {QUICK} --validate-every 2 --validation-episodes 8"
    own = f"{common} --method maml --{role} {part}"

    whole = run(f"train {own} --steps 4 --out whole")
    run(f"train {own} --out run")
    forget()
    assert run(f"train {own} --steps 4 --out run")["resumed_from"] == 2
    assert described("run")["weights_sha256"] == described("whole")["weights_sha256"]
    assert fs.load("run").meta_model.parts[role].learned.std() > 0  # Its entries start equal.

    forget()
    assert "--import mine" in refused("evaluate run")
    assert run("evaluate run --import mine")["accuracy"] == whole["accuracy"]
    rows = run("predict run pictures --support pictures --save predictor --import mine")
    forget()
    assert "--import mine" in refused("predict predictor pictures")
    assert run("predict predictor pictures --import mine") == rows

    assert setting in run(f"tune {own} --trials 2")["best"]
    forget()
    run("train digits --config tuning/config.toml --out tuned")
    assert described("tuned")["method"][role]["kind"] == part

    compared = run(f"compare {common} --methods maml,{part}-method --seeds 1 --out compared")["methods"]
    kinds = [described(Path("compared", row["runs"][0]))["method"][role]["kind"] for row in compared]
    assert kinds == [getattr(fs.method("maml"), role).kind, part]


def test_a_table_of_ones_own_reproduces_own_code(run):
    rows = 'damped = { method = "damped", damping = 0.1, model = "mine:plain", predict_with = "head" }'
    Path("own.toml").write_text(f'[columns]\nsine = {{ data = "sinusoid" }}\n[rows]\n{rows}')
    (cell,) = run(f"reproduce own.toml --import mine {QUICK}")["cells"]
    assert cell["command"].endswith("--import mine") and cell["changed"] == {"meta_batch": 2}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--import absent", "No module named 'absent'"),
        ("--import mine.py", "such as mine for mine.py"),
        ("--import raises", "raises.py, line 2)"),
        ("--import garbled", "garbled.py, line 1)"),
        ("--model mine:absent", "mine has no function 'absent'"),
        ("--model mine:needy", "'depth'); it may take any of inputs=1, outputs=1, shape=[1]"),
        ("--model mine:broken", f"mine.py, line {MINE[: MINE.index('undefined')].count(chr(10)) + 1})"),
        ("--model mine:nothing", "must return an nn.Module"),
        ("--model mine:misfit", "layer 'model.first' (Linear) fails on a support set"),
        ("--model mine:Faulty", f"mine.py, line {MINE[: MINE.index('x.absent')].count(chr(10)) + 1})"),
        ("--model mine:net --method cml", "--head-layer"),
        ("--model mine:plain --width 3", "no argument width"),
        ("--model mine:net --head-layer lats", "did you mean 'last'"),
        ("--set steps", "KEY=VALUE"),
        ("--set steps=1.5", "steps must be a whole number"),
        ("--set damping=0.1", "unknown setting 'damping'"),
        ("--import mine --method maml --set damping=0.1", "maml has no use for damping"),
        ("--import mine --method damped --set repeats=x", "repeats must be a whole number"),
    ],
)
def test_mistakes_get_one_line_that_shows_where(options, message, refused):
    Path("raises.py").write_text("import json\njson.loads('')\n")
    Path("garbled.py").write_text("def (")
    assert message in refused(f"train sinusoid {options} --out run")
    assert not Path("run").exists()


def test_an_own_model_of_a_tables_values_opens_in_python(run):
    write_visits()
    run(f"train visits.csv --target level --group who --features a,b --model mine:plain --out run {QUICK}")
    learner = fs.load("run", model=fs.models.Difference(sys.modules["mine"].plain(2, 1)))
    rows = pd.read_csv("visits.csv")[:20]
    assert torch.tensor(learner.adapt(rows[:10]).predict(rows[10:])).isfinite().all()
