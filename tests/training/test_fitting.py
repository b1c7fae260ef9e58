"""The weights that training began with compete in validation."""

import copy
import json
from pathlib import Path

import pytest
import torch
from zoo import assert_close

import flatshot as fs
from flatshot.core.errors import NoImprovementWarning

pytestmark = pytest.mark.usefixtures("in_a_scratch_folder")
PLAN = {"validate_every": 2, "validation_episodes": 20, "schedule": "constant"}
WAVES = fs.datasets.load("sinusoid")


def learner(*, climbs):
    def optimizer(parameters):
        return torch.optim.SGD(parameters, 0.005, maximize=climbs)

    model = fs.models.mlp(width=4)
    torch.nn.init.constant_(model.head.bias, 3)
    return fs.Learner(model, fs.method("maml", inner_lr=0.01), optimizer=optimizer, engine=fs.Engine("plain"))


@pytest.mark.parametrize("average", [None, 2])
def test_training_that_only_harms_ends_on_its_start_even_when_resumed(average):
    first = learner(climbs=True)
    start, score = copy.deepcopy(first.state_dict()), first.evaluate(WAVES.val, 20).mse
    for each, steps in ((first, 2), (learner(climbs=True), 4)):
        with pytest.warns(NoImprovementWarning, match="began with"):
            each.fit(WAVES.train, steps, validate=WAVES.val, average=average, checkpoints="checkpoints", **PLAN)
        assert_close(each.state_dict(), start, tolerance=0)
    assert [(row["step"], row["best_step"]) for row in each.history] == [(2, 0), (4, 0)]
    assert each.history[0]["start_validation"]["mse"] == score < each.history[0]["validation"]["mse"]


def test_each_member_of_a_population_competes_with_its_own_start():
    members = [learner(climbs=True), learner(climbs=False)]
    before = [member.evaluate(WAVES.val, 20).mse for member in members]
    fits = fs.Population(members).fit(WAVES.train, 4, validate=WAVES.val, **PLAN)
    after = [member.evaluate(WAVES.val, 20).mse for member in members]
    assert [fit.best_step for fit in fits] == [0, 4]
    assert after == [-fit.best_merit for fit in fits] and after[0] == before[0] and after[1] < before[1]


def test_the_commands_say_when_the_start_won(run, capsys):
    options = "sinusoid --method maml --width 4 --episodes 4 --validation-episodes 20 --path plain --inner-steps 0"
    harmful = f"{options} --steps 1 --outer-lr 3 --schedule constant"
    result = run(f"train {harmful} --out run")
    assert (result["best_step"], result["mse"]) == (0, run(f"train {options} --steps 0 --out untrained")["mse"])
    assert fs.cli.main(f"train {harmful} --out run".split()) == 0
    assert "began with, so those were kept" in capsys.readouterr().out

    tuned = run(f"tune {harmful} --trials 1")
    assert tuned["best_step"] == 0
    assert tuned["validation"] == json.loads(Path("run/metrics.jsonl").read_text())["start_validation"]
