"""When a CPU compiles, and that a learner's answers stay the same."""

import copy

import pytest
import torch
from zoo import assert_close, make

import flatshot as fs
from flatshot.engine import batch
from flatshot.engine.autotuning import policy
from flatshot.engine.native import machine
from flatshot.engine.native.compiled import Compiled

CPU = torch.device("cpu")


def meta_gradient(engine, module="batch-norm", tasks=3):
    torch.manual_seed(0)
    model, episodes = make(module, tasks=tasks)
    fs.Learner(model, fs.method("dgs-maml", inner_steps=3), engine=engine).backward(episodes)
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


@pytest.fixture
def compiled_calls(monkeypatch):
    calls, call = [], Compiled.__call__
    monkeypatch.setattr(Compiled, "__call__", lambda *given: calls.append(1) or call(*given))
    return calls


def test_activations_beyond_the_budget_are_computed_again_to_the_same_bits(compiled_calls, monkeypatch):
    monkeypatch.setattr("flatshot.engine.core._MOST_BYTES_REPLAYED", 0)
    meta_gradient(fs.Engine("compiled", chunk=3))
    counts, gradients = [], []
    for budget in (2**30, 0):
        monkeypatch.setattr(batch, "_MOST_BYTES_KEPT", budget)
        compiled_calls.clear()
        gradients.append(meta_gradient(fs.Engine("compiled", chunk=3)))
        counts.append(len(compiled_calls))
    support_gradients = 2 * 2 * 3
    assert torch.equal(*gradients) and counts == [2 * support_gradients + 2, 3 * support_gradients + 2]


def test_a_small_step_is_one_call_with_the_same_bits_from_the_first_on_any_threads(compiled_calls, two_threads):
    torch.manual_seed(0)
    x, labels = torch.randn(2, 9, 20, 30), torch.arange(20).repeat(9, 1) % 4
    episodes, model = fs.Episodes(x[0], labels, x[1], labels), fs.models.mlp(30, 4)
    learner, gradients = fs.Learner(model, "dgs-maml", engine=fs.Engine("compiled")), []
    for threads in (2, 1, 2):
        torch.set_num_threads(threads)
        compiled_calls.clear()
        learner.zero_grad()
        learner.backward(episodes)
        gradients.append([parameter.grad for parameter in model.parameters()])
    assert len(compiled_calls) == 1
    torch.testing.assert_close(gradients[1:], [gradients[0]] * 2, rtol=0, atol=0)
    with pytest.raises(IndexError, match="label"):
        learner.backward(fs.Episodes(x[0], labels, x[1], labels + 1))


@pytest.mark.parametrize("fault", ["fails", "is wrong"])
def test_a_program_that_cannot_be_trusted_runs_as_its_trace(fault, monkeypatch, tmp_path):
    monkeypatch.setattr("flatshot.engine.survey._shared_programs", fs.engine.survey._shared_programs.__wrapped__)
    monkeypatch.setenv("FLATSHOT_CACHE", str(tmp_path))
    if fault == "fails":
        monkeypatch.setattr(machine, "machine_code", lambda *_: 1 / 0)
    else:
        make_code = machine.machine_code
        monkeypatch.setattr(machine, "machine_code", lambda text, own: make_code(text.replace("fsub", "fadd"), own))
    assert_close(meta_gradient(fs.Engine("compiled")), meta_gradient(fs.Engine("plain")))


def test_a_long_fit_is_compiled_from_its_first_step_and_a_short_one_never(compiled_calls, monkeypatch):
    monkeypatch.setattr(policy, "_BYTES_THAT_PAY_ON_A_CPU", 4 * policy._LEAST_BYTES_ON_A_CPU)
    tasks, seen = fs.datasets.load("sinusoid").train, []
    for steps in (3, 4):
        learner = fs.Learner(fs.models.mlp(), "maml")
        learner.fit(tasks, steps, meta_batch=2, report=lambda _: seen.append(bool(compiled_calls)))
    assert seen == [False] * 3 + [True] * 4


@pytest.mark.parametrize("name", ["dgs-maml", "proto-maml"])
def test_a_predictor_compiles_a_long_adaptation_and_answers_the_same(name, compiled_calls, monkeypatch):
    model, episodes = make("conv-blocks")
    learner, answers = fs.Learner(model, fs.method(name, inner_steps=2)), []
    for threshold in (10**9, 0):
        assert not compiled_calls
        monkeypatch.setattr(policy, "_BYTES_THAT_PAY_ON_A_CPU", threshold)
        answers.append(learner.adapt(episodes.support_x[0], episodes.support_y[0]).predict_proba(episodes.query_x[0]))
    assert compiled_calls
    torch.testing.assert_close(*answers)


def test_the_members_of_a_compiled_population_end_with_the_bits_that_they_would_have_alone(monkeypatch):
    monkeypatch.setattr(policy, "_BYTES_THAT_PAY_ON_A_CPU", 4 * policy._LEAST_BYTES_ON_A_CPU)
    tasks, model = fs.datasets.load("sinusoid").train, fs.models.mlp()
    members, alone = ([fs.Learner(copy.deepcopy(model), "maml", seed=seed) for seed in (0, 1)] for _ in range(2))
    fs.Population(members).fit(tasks, 4, meta_batch=2)
    for member, twin in zip(members, alone, strict=True):
        torch.testing.assert_close(member.state_dict(), twin.fit(tasks, 4, meta_batch=2).state_dict(), rtol=0, atol=0)


def test_only_work_that_repays_it_is_compiled():
    step, default = policy._BYTES_THAT_PAY_ON_A_CPU / 100, policy.Policy(None, "full")

    def compiles(work, trains=True, own=default, device=CPU):
        return own.compiles(work, step, device, trains=trains)

    assert [compiles("own loop") for _ in range(101)].index(True) == 99
    with default.planning(99):
        assert not compiles("own loop")
    with default.planning(100):
        assert compiles("long") and not compiles("long", device=torch.device("cuda"))
        with default.planning(99, trains=False):
            assert not any(compiles("validation", trains=False) for _ in range(200))
    for other in (policy.Policy(False, "full"), policy.Policy(None, "bf16")):
        with other.planning(10**6):
            assert not compiles("long", own=other)
    assert compiles("short", own=policy.Policy(True, "full"))


def test_a_net_that_ends_in_a_global_mean_is_compiled(compiled_calls):
    torch.manual_seed(0)
    x, labels, gradients = torch.rand(2, 1, 4, 3, 6, 6).double(), torch.arange(4)[None] % 2, []
    layers = torch.nn.Conv2d(3, 8, 3), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(8, 2)
    for path in ("plain", "compiled"):
        learner = fs.Learner(model := torch.nn.Sequential(*layers).double(), "maml", engine=fs.Engine(path))
        learner.zero_grad()
        learner.backward(fs.Episodes(x[0], labels, x[1], labels))
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
    assert compiled_calls
    assert_close(*gradients)


def test_a_large_room_gives_the_same_bits(monkeypatch):
    expected = meta_gradient(fs.Engine("compiled"))
    monkeypatch.setattr("flatshot.engine.native.compiled._MOST_BYTES_FROM_PYTORCH", 0)
    assert torch.equal(meta_gradient(fs.Engine("compiled")), expected)
