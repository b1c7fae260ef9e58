"""What the engine refuses, what it must notice, and what it must leave alone."""

import copy
import logging
import pickle
import random
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from zoo import MODULES, WIDTH, Apply, Net, assert_close, episodes_of, gradient_of, linear, make, vectors

import flatshot as fs
from flatshot.core import prng
from flatshot.engine import Batch


class OnceDifferentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()


class StashedSlope(torch.autograd.Function):
    """Right to first order, and silently wrong to second."""

    @staticmethod
    def forward(ctx, x):
        ctx.slope = x.cos()
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.slope


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.inner, self.reentrant = nn.Sequential(linear(), nn.Tanh()), reentrant

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=self.reentrant)


class Aliased(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.eye(WIDTH))
        self.weights = [self.weight]

    def forward(self, x):
        return x @ self.weights[0]


def around(layer):
    return Net(linear(), layer, nn.Tanh()).double()


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (Apply(OnceDifferentiable.apply), "second derivative|twice"),
        (Apply(StashedSlope.apply), "wrong second derivative"),
        (Apply(lambda x: torch.cdist(x, torch.eye(WIDTH).to(x), p=3)), "cannot be differentiated twice"),
        (Checkpointed(reentrant=True), "checkpointing"),
        (Checkpointed(reentrant=False), "checkpointing"),
        (Aliased(), "list or closure"),
        (Apply(lambda x: x * random.random()), "Python or NumPy"),
        (Apply(lambda x: x * np.random.rand()), "Python or NumPy"),
    ],
)
def test_a_layer_that_would_be_wrong_is_refused_by_name(layer, reason):
    with pytest.raises(fs.UnsupportedModuleError, match=rf"'model.body.1' \({type(layer).__name__}\).*({reason})"):
        fs.Learner(around(layer), "maml").backward(episodes_of(vectors))


@pytest.mark.parametrize("path", ["tuned", "plain"])
def test_a_model_with_a_generator_of_its_own_is_refused(path):
    generator = np.random.default_rng(0)
    with pytest.raises(fs.UnsupportedModuleError, match="another result each time"):
        fs.Learner(around(Apply(lambda x: x * generator.random())), engine=fs.Engine(path)).step(episodes_of(vectors))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_is_refused_when_it_is_turned_on_later(reentrant):
    inner, is_on = nn.Sequential(linear(), nn.Tanh()), False
    layer = Apply(lambda x: checkpoint(inner, x, use_reentrant=reentrant) if is_on else inner(x))
    layer.inner = inner
    learner, episodes = fs.Learner(around(layer), "maml", engine=fs.Engine("plain")), episodes_of(vectors)
    learner.step(episodes)
    is_on = True
    with pytest.raises(fs.UnsupportedModuleError, match="checkpointing"):
        learner.step(episodes)


def test_a_loss_with_a_wrong_second_derivative_is_refused():
    learner = fs.Learner(around(nn.Identity()), loss=lambda outputs, y: F.cross_entropy(StashedSlope.apply(outputs), y))
    with pytest.raises(fs.UnsupportedModuleError, match="the loss has a wrong second derivative"):
        learner.backward(episodes_of(vectors))


def test_first_order_methods_need_no_second_derivative():
    model, episodes = around(Apply(StashedSlope.apply)), episodes_of(vectors)
    stashed = gradient_of(fs.Learner(model, "fomaml"), episodes)
    model.body[1] = Apply(torch.sin)
    assert_close(stashed, gradient_of(fs.Learner(model, "fomaml"), episodes))


def test_a_reversed_gradient_survives_tracing():
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.view_as(x))
        backward = staticmethod(lambda ctx, gradient: -gradient)

    model, episodes = around(Apply(Reverse.apply)), episodes_of(vectors)
    plain = fs.Learner(model, "maml", engine=fs.Engine("plain"))
    assert_close(gradient_of(fs.Learner(model, "maml"), episodes), gradient_of(plain, episodes))


@pytest.mark.parametrize("layer", [Apply(lambda x: x - x.mean(0)), Apply(lambda x: x.cumsum(0))])
def test_a_model_that_mixes_queries_needs_the_transductive_norm(layer):
    model, episodes = around(layer), episodes_of(vectors)
    with pytest.raises(fs.UnsupportedModuleError, match="depends on the others"):
        fs.Learner(model).evaluate(episodes)
    assert fs.Learner(model, norm="transductive", engine=fs.Engine("plain")).evaluate(episodes).norm == "transductive"


def test_batch_norm_refuses_one_value_per_channel_and_missing_statistics():
    model, episodes = make("batch-norm")
    single = fs.Episodes(episodes.support_x[:, :1], episodes.support_y[:, :1], *episodes.query[:2])
    with pytest.raises(fs.UnsupportedModuleError, match=r"'model.body.1' \(BatchNorm1d\) sees one value per channel"):
        fs.Learner(model).backward(single)
    with pytest.raises(fs.UnsupportedModuleError, match=r"'model.body.1'.*stores no statistics"):
        fs.Learner(around(nn.BatchNorm1d(WIDTH, track_running_stats=False)), norm="running").backward(episodes)


def test_functional_batch_norm_follows_the_mode():
    model, episodes = around(nn.BatchNorm1d(WIDTH, affine=False)), episodes_of(vectors)
    expected = gradient_of(fs.Learner(model, "maml"), episodes)
    model.body[1] = Apply(lambda x: F.batch_norm(x, None, None, training=True))
    assert_close(gradient_of(fs.Learner(model, "maml"), episodes), expected)


def test_instance_norm_evaluates_as_it_trained():
    model, episodes = make("instance-norm")
    learner = fs.Learner(model, "maml", engine=fs.Engine("plain"))
    assert_close(
        F.cross_entropy(learner(episodes).flatten(0, 1), episodes.query_y.flatten()), learner.outer_loss(episodes)
    )


@pytest.mark.parametrize("module", sorted(MODULES.keys() - {"unbatchable"}))
def test_ordinary_modules_are_traced_and_batched(module, caplog, recwarn):
    model, _ = make(module)
    with caplog.at_level(logging.DEBUG, "flatshot"):
        fs.Learner(model, fs.method("maml", inner_steps=1)).backward(episodes_of(MODULES[module][1], tasks=2))
    assert not [record.message for record in caplog.records if record.name == "flatshot"]
    assert not [warning for warning in recwarn if "batching rule" in str(warning.message)]


@pytest.mark.parametrize("module", ["conv-blocks", "used-twice", "tied", "lstm", "instance-norm"])
def test_the_model_the_data_and_the_random_state_are_left_alone(module):
    model, episodes = make(module)
    before, parameters = copy.deepcopy((model.state_dict(), episodes.support_x)), list(model.parameters())
    state = torch.get_rng_state()
    learner = fs.Learner(model, fs.method("dgs-maml", inner_steps=2, co_learner=0.5))
    learner.outer_loss(episodes), learner.evaluate(episodes)
    assert_close((model.state_dict(), episodes.support_x), before, tolerance=0)
    learner.backward(episodes)
    named = dict(model.named_parameters())
    assert_close((named, episodes.support_x), ({name: before[0][name] for name in named}, before[1]), tolerance=0)
    assert all(ours is theirs for ours, theirs in zip(model.parameters(), parameters, strict=True))
    assert all(layer.training for layer in model.modules())
    assert torch.equal(torch.get_rng_state(), state)
    assert type(model(episodes.support_x[0])) is torch.Tensor
    assert_close(pickle.loads(pickle.dumps(learner))(episodes), learner(episodes))


def test_one_tensor_as_both_support_and_query_does_not_stick():
    model, _ = make("mlp", tasks=1)
    same, other = episodes_of(vectors, 1, queries=6), episodes_of(vectors, 1, queries=6)
    learner = fs.Learner(model, "maml")
    learner.backward(fs.Episodes(*same.support[:2], *same.support[:2]))
    assert_close(gradient_of(learner, other), gradient_of(fs.Learner(model, "maml", engine=fs.Engine("plain")), other))


def test_ever_new_shapes_stop_being_traced(monkeypatch):
    traces = []
    monkeypatch.setattr("flatshot.engine.tracing.fx.trace", lambda *arguments: traces.append(arguments))
    learner = fs.Learner(around(Apply(torch.sinc)), "maml")  # Unlike any other test's, which would share these traces.
    for queries in range(1, 20):
        learner(episodes_of(vectors, tasks=1, queries=queries))
    assert len(traces) == 6 * 2


@pytest.mark.parametrize("layer", [nn.Dropout(0.5), Apply(lambda x: x + torch.randn_like(x))])
def test_randomness_differs_by_seed_step_and_task_and_by_nothing_else(layer):
    model, one = around(layer), episodes_of(vectors, tasks=1)
    twice = fs.Episodes(*(tensor.expand(2, *tensor.shape[1:]) for tensor in (*one.support[:2], *one.query[:2])))
    learner = fs.Learner(model, "maml")
    assert learner.outer_loss(one) == learner.outer_loss(one) != learner.outer_loss(twice)
    assert learner.outer_loss(one) != fs.Learner(model, "maml", seed=1).outer_loss(one)
    assert learner.backward(one) != learner.backward(one)


def test_keyed_numbers_are_splitmix64_and_uniform():
    # The generator's published first outputs from the state 0.
    assert [value % 2**64 for value in prng.derive(0, torch.arange(2)).tolist()] == [
        0xE220A8397B1DCDAF,
        0x6E789E6AA1B965F4,
    ]
    draws = prng.uniform(prng.derive(1, torch.arange(100)), 1000)
    assert draws.min() >= 0 and draws.max() < 1
    assert draws.histc(10, 0, 1).sub(10_000).abs().max() < 400
    assert (draws.corrcoef() - torch.eye(100)).abs().max() < 0.15


def test_running_out_of_memory_halves_the_chunks(monkeypatch):
    model, episodes = make("mlp", tasks=5)
    expected, gradient = gradient_of(fs.Learner(model), episodes), Batch.gradient

    def at_most_two(batch, *arguments):
        if len(batch) > 2:
            raise torch.OutOfMemoryError
        return gradient(batch, *arguments)

    monkeypatch.setattr(Batch, "gradient", at_most_two)
    assert_close(gradient_of(fs.Learner(model), episodes), expected)


@pytest.mark.parametrize("module", ["conv-blocks", "attention"])
def test_bf16_stays_near_full_precision(module):
    model, episodes = make(module, tasks=1)
    method = fs.method("maml", inner_steps=1, inner_lr=0.01)
    full, half = (
        gradient_of(fs.Learner(model.float(), method, engine=fs.Engine(precision=precision)), episodes)
        for precision in ("full", "bf16")
    )
    assert half.dtype == torch.float32
    assert F.cosine_similarity(full, half, dim=0) > 0.98 and not torch.equal(full, half)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_inductors_dropout_mask_that_ends_within_a_vector_stays_in_its_buffer():
    """In a process of its own, which the fault would abort."""
    program = """
import torch, flatshot as fs
from torch import nn
from flatshot.engine.autotuning import chooser, policy
policy.has_machine_code = lambda *_: False
chooser.Chooser.choose = lambda self, work, candidates, *_: candidates["compiled"]
model = nn.Sequential(nn.Linear(3, 6), nn.ReLU(), nn.Dropout(0.2), nn.Linear(6, 2))
labels, method = torch.arange(12).view(2, 6) % 2, fs.method("fomaml", inner_steps=0)
episodes = fs.Episodes(torch.randn(2, 6, 3), labels, torch.randn(2, 6, 3), labels)
learners = [fs.Learner(model, method, engine=engine) for engine in (fs.Engine(autotune=True), fs.Engine("plain"))]
for _ in range(50):
    torch.testing.assert_close(*(learner.backward(episodes) for learner in learners))
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("name", ["dgs-maml", "maml++", "proto-maml", "cavia"])
def test_a_long_inner_loop_recomputes_its_offsets_and_gets_the_same_answer(name, monkeypatch):
    model, episodes = make("batch-norm", tasks=2)
    learner = fs.Learner(model, fs.method(name, inner="sagm", inner_steps=3, multi_step=0), engine=fs.Engine("plain"))
    kept_whole = gradient_of(learner, episodes)
    monkeypatch.setattr("flatshot.methods.adaptation._STEPS_KEPT_WHOLE", 2)
    assert_close(gradient_of(learner, episodes), kept_whole)


def test_a_first_call_has_the_threads_of_the_later_ones_and_computes_each_chunk_once(two_threads, monkeypatch):
    model, episodes = make("mlp")
    learner = fs.Learner(model, fs.method("maml", inner_steps=0), engine=fs.Engine(chunk=1))
    value, threads = Batch.value, []
    monkeypatch.setattr(Batch, "value", lambda *given: threads.append(torch.get_num_threads()) or value(*given))
    assert torch.equal(learner(episodes), learner(episodes))
    assert threads == [1] * 6 and torch.get_num_threads() == 2
