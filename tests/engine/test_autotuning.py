"""The chooser, on the CPU's own candidates: PyTorch's grouped convolution and a matrix product."""

import copy
import time
import warnings

import pytest
import torch
from torch import nn
from zoo import assert_close

import flatshot as fs
from flatshot.core.errors import FlatshotWarning
from flatshot.engine.autotuning import chooser, policy
from flatshot.engine.autotuning.chooser import Chooser
from flatshot.engine.examination import examine_convolution
from flatshot.engine.kernels import first_block, matrix_products
from flatshot.engine.kernels.convolution import Geometry
from flatshot.engine.tracing import inductor, rewriting

GEOMETRY = Geometry((3, 8, 6, 5), (6, 4, 3, 2), [1, 1], [1, 0], [1, 1], 2)
FLOAT32 = torch.zeros(())


@pytest.fixture(autouse=True)
def _a_new_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("FLATSHOT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(
        inductor, "compile", lambda graph, _: rewriting.lower(graph)
    )  # Inductor takes minutes on a CPU.
    monkeypatch.setattr(policy, "has_machine_code", lambda *_: False)
    policy._shared_chooser.cache_clear()


def let_win(place, monkeypatch):
    """The clock says that the first candidate is fastest, or the last."""
    times = iter(range(10**6) if place == "first" else range(0, -(10**6), -1))
    monkeypatch.setattr(chooser, "seconds_for", lambda *_: next(times))


def forbid_timing(monkeypatch):
    monkeypatch.setattr(chooser, "seconds_for", lambda *_: pytest.fail("it timed a candidate"))


def examined(examiner=None):
    examine_convolution(examiner := examiner or Chooser("full"), GEOMETRY, FLOAT32)
    return examiner


def learner_and_episodes(engine, *, masked=False, **options):
    torch.manual_seed(0)
    first = nn.Conv2d(1, 9, 3, padding=1), nn.BatchNorm2d(9), nn.ReLU(), nn.MaxPool2d(2)
    model = nn.Sequential(*first, nn.Conv2d(9, 4, 2, stride=2, padding=1), nn.Flatten(), nn.Linear(24, 2)).double()
    labels, mask = torch.arange(2).repeat(2, 2), torch.tensor([[True] * 4, [True] * 3 + [False]])
    episodes = fs.Episodes(
        5 + torch.rand(2, 4, 1, 9, 7), labels, torch.rand(2, 4, 1, 9, 7), labels, mask if masked else None
    )
    return fs.Learner(model, fs.method("maml", inner_steps=2, inner_lr=0.1), engine=engine, **options), episodes


def meta_gradient(engine, **options):
    learner, episodes = learner_and_episodes(engine, **options)
    learner.backward(episodes)
    return torch.cat([parameter.grad.flatten() for parameter in learner.parameters()])


def test_the_fastest_candidate_that_is_right_is_taken():
    def slow(x):
        time.sleep(0.05)
        return 2 * x

    def require_right(result):
        assert result == 2, "it is wrong"

    candidates, examiner = {"plain": slow, "wrong": lambda x: x, "fast": lambda x: x + x}, Chooser("full")
    with pytest.warns(FlatshotWarning, match="without the wrong form of doubling: it is wrong"):
        assert examiner.choose("doubling", candidates, [torch.ones(())], require_right) is candidates["fast"]


def test_both_forms_of_a_convolution_are_checked_and_timed():
    examiner = examined()
    assert len(examiner.made) == 3 and not examiner.dropped
    for question, times in examiner.seconds.items():
        assert set(times) == {"grouped", "matrix product"} and examiner.made[question] == min(times, key=times.get)


@pytest.mark.parametrize(
    ("winner", "options"),
    [("first", {"masked": True}), ("last", {"norm": "transductive"}), ("last", {"norm": "running"})],
)
def test_the_meta_gradient_is_the_plain_one_whatever_is_chosen(winner, options, monkeypatch):
    let_win(winner, monkeypatch)
    assert_close(
        meta_gradient(engine := fs.Engine(autotune=True), **options), meta_gradient(fs.Engine("plain"), **options)
    )
    assert set(engine.choices.values()) == (
        {"grouped", "traced"} if winner == "first" else {"matrix product", "compiled"}
    )


@pytest.mark.parametrize("tasks", [1, 2])
def test_a_chosen_kernel_keeps_the_layout_that_later_operators_were_traced_for(tasks, monkeypatch):
    let_win("last", monkeypatch)
    blocks = [
        each for size in (2, 4) for each in (nn.Conv2d(size, 4, 3, padding="same", bias=False), nn.GroupNorm(2, 4))
    ]
    model, gradients = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(48, 2)).double(), []
    x, labels = torch.randn(2, tasks, 2, 2, 4, 3), torch.arange(2).repeat(tasks, 1)
    for engine in (fs.Engine("plain"), fs.Engine(autotune=True)):
        model.zero_grad()
        fs.Learner(model, "fomaml", engine=engine).backward(fs.Episodes(x[0], labels, x[1], labels))
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
    assert_close(*gradients)
    assert set(engine.choices.values()) == {"matrix product", "compiled"}


def test_an_engine_lists_only_its_own_choices_and_refuses_damaged_ones():
    meta_gradient(used := fs.Engine(autotune=True))
    assert used.choices and not fs.Engine(autotune=True).choices
    for damaged in ([1], "abc", {"a": ["b"]}):
        with pytest.raises(fs.FlatshotError, match="choices must be"):
            fs.Engine(choices=damaged)


def one_pixel_off(y):
    y[-1, -1, -1, -1] += 0.01
    return y


@pytest.mark.parametrize(
    "fault", [one_pixel_off, lambda y: y * 1.001, lambda y: y * torch.nan, lambda y: y[:1], len, abs]
)
@pytest.mark.parametrize("is_cached", [False, True])
def test_a_wrong_kernel_is_dropped_and_that_is_said_once(fault, is_cached, monkeypatch):
    let_win("last", monkeypatch)
    if is_cached:
        assert set(examined().made.values()) == {"matrix product"}
    for name in ("forward", "input_gradient", "weight_gradient"):
        right = getattr(matrix_products, name)
        monkeypatch.setattr(matrix_products, name, lambda *given, right=right: fault(right(*given)))
    with pytest.warns(FlatshotWarning, match="without the matrix product form") as said:
        assert set(examined().made.values()) == {"grouped"}
    assert len(said) == 1


def test_a_wrong_compiled_program_is_dropped(monkeypatch):
    let_win("last", monkeypatch)
    monkeypatch.setattr(inductor, "compile", lambda graph, _: lambda *given: [1.01 * each for each in graph(*given)])
    with pytest.warns(FlatshotWarning, match="without the compiled form .* disagrees"):
        assert_close(meta_gradient(fs.Engine(autotune=True)), meta_gradient(fs.Engine("plain")))


def test_a_choice_is_cached_by_device_and_shape(monkeypatch, tmp_path):
    let_win("last", monkeypatch)
    first = examined()
    assert not examined().seconds and examined().made == first.made
    for file in (tmp_path / "cache" / "choices").iterdir():
        file.write_bytes(b"\xff")
    assert len(examined().seconds) == 3
    monkeypatch.setattr(chooser, "name_of", lambda _: "another card")
    assert len(examined().seconds) == 3


def test_a_cache_that_cannot_be_written_does_no_harm(tmp_path):
    (tmp_path / "cache").touch()
    with warnings.catch_warnings(action="error"):
        assert len(examined().made) == 3


def test_a_resumed_run_takes_its_own_choices_and_repeats_exactly(tmp_path, monkeypatch):
    images, labels = torch.rand(24, 1, 9, 7), torch.arange(24) % 6
    tasks = fs.datasets.from_arrays(images, labels, ways=2, shots=1, queries=1).train

    def train(steps, checkpoints):
        learner = learner_and_episodes(fs.Engine(autotune=True))[0].float()
        return learner.fit(tasks, steps, meta_batch=2, schedule="constant", checkpoints=checkpoints)

    let_win("last", monkeypatch)
    whole, _ = train(3, None), train(1, tmp_path / "checkpoints")
    policy._shared_chooser.cache_clear()
    monkeypatch.setenv("FLATSHOT_CACHE", str(tmp_path / "empty"))
    forbid_timing(monkeypatch)
    resumed = train(3, tmp_path / "checkpoints")
    assert all(map(torch.equal, resumed.parameters(), whole.parameters()))
    resumed.save(tmp_path / "run")
    loaded = fs.load(tmp_path / "run", model=copy.deepcopy(resumed.model))
    assert loaded.engine.choices == copy.deepcopy(resumed).engine.choices == whole.engine.choices != {}
    assert loaded.engine.autotune is None


def test_a_gpu_autotunes_only_work_that_repays_it():
    gpu, step = torch.device("cuda"), policy._BYTES_THAT_PAY / 100
    default = policy.Policy(None, "full")
    with default.planning(99):
        assert not default.begins_to_pay("short", step, gpu, trains=True)
    with default.planning(100):
        assert not default.begins_to_pay("validation", step, gpu, trains=False)
        assert not default.begins_to_pay("on a CPU", step, torch.device("cpu"), trains=True)
        assert default.begins_to_pay("long", step, gpu, trains=True) and default.applies_to("long")
    assert [default.begins_to_pay("own loop", step, gpu, trains=True) for _ in range(101)].index(True) == 99
    assert not policy.Policy(False, "full").begins_to_pay("long", 1000 * step, gpu, trains=True)


@pytest.mark.parametrize("size", [(6, 4), (7, 5)])
def test_unpooling_is_pytorchs_gradient(size):
    x = torch.randn(2, 3, *size, requires_grad=True)
    pooled, places = nn.functional.max_pool2d(x, 2, return_indices=True)
    y = torch.randn_like(pooled)
    assert first_block.unpool(y, places, size).equal(torch.autograd.grad(pooled, x, y)[0])
