"""A trace computes its function on any values, or is refused."""

import gc
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import fx
from zoo import assert_close

from flatshot.core.episodes import tensors_in
from flatshot.engine.tracing.fx import batch, trace
from flatshot.engine.tracing.rewriting import mutates

OUTSIDE = torch.ones(3, 4)


def traced(function, x=None):
    return trace(lambda x: [function(x)], [torch.randn(3, 4) if x is None else x])


def written_through_a_view(x):
    y = x * 2
    y[:, 1:].relu_()
    y[0] = 3
    return y.t_().unsqueeze_(0) + torch.tensor([1.0, 2.0, 3.0])


def slope_of_a_kink(x):
    x = x.detach().requires_grad_()
    (first,) = torch.autograd.grad(x.abs().sum() + x.pow(3).sum(), x, create_graph=True)
    return torch.autograd.grad(first.sum(), x)[0]


OF_FIXED_SIZE = {
    "mutation": written_through_a_view,
    "second derivative": slope_of_a_kink,
    "one-hot": lambda x: F.one_hot(x.argmax(1), 4) * x,
    "several results": lambda x: torch.cat(x.sort(1).values.split(2, 1)[::-1]),
    "channels last": lambda x: x.view(1, 2, 3, 2).contiguous(memory_format=torch.channels_last).sin(),
    "index": lambda x: x[x.argmax(0)],
}
FOR_FAKE_TENSORS = {
    "mask": lambda x: x[x > 0].sum(),
    "nonzero": lambda x: (x > 0).nonzero().sum(0),
    "conjugate": lambda x: torch.complex(x, x.sin()).conj().imag + 1,
}


@pytest.mark.parametrize("name", OF_FIXED_SIZE)
def test_a_trace_holds_for_other_values_and_for_many_tasks(name):
    function, tasks = OF_FIXED_SIZE[name], torch.randn(2, 3, 4)
    graph, expected = traced(function), torch.stack([function(x) for x in tasks])
    assert not any(map(mutates, graph.graph.nodes))
    assert_close(graph(tasks[1])[0], expected[1], 1e-6)
    assert_close(batch(graph, [torch.randn(2, 3, 4)], 1)(tasks)[0], expected, 1e-6)


@pytest.mark.parametrize("name", FOR_FAKE_TENSORS)
def test_what_one_run_cannot_show_is_not_frozen(name):
    function, x = FOR_FAKE_TENSORS[name], torch.randn(3, 4)
    assert_close(traced(function, torch.ones(3, 4))(x)[0], function(x), 1e-6)


REFUSED = {
    "item": lambda x: x * x.sum().item(),
    "bool": lambda x: x if x.sum() > 0 else -x,
    "tolist": lambda x: x * x.tolist()[0][0],
    "numpy": lambda x: x * float(x.numpy().sum()),
    "array": lambda x: x * float(np.asarray(x).sum()),
    "equal": lambda x: x * torch.equal(x, x.abs()),
    "a count": lambda x: x / len(x[x > 0]),
    "places to split at": lambda x: x.tensor_split(x.argmax(1), 1)[0],
    "a tensor from outside": lambda x: x * OUTSIDE,
    "writing outside": lambda x: OUTSIDE.add_(x),
    "writing to an argument": lambda x: x.mul_(2),
    "a draw": lambda x: x + torch.randn(4),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_function_of_more_than_its_arguments_is_refused_and_disturbs_nothing(name):
    x = torch.randn(3, 4)
    before = x.clone(), OUTSIDE.clone(), torch.get_rng_state()
    with pytest.raises((RuntimeError, TypeError)):
        traced(REFUSED[name], x)
    assert all(map(torch.equal, before, (x, OUTSIDE, torch.get_rng_state())))


def test_one_tensor_given_twice_is_two_arguments():
    x = torch.ones(2)
    assert trace(lambda first, second: [first - second], [x, x])(3 * x, x)[0].tolist() == [2, 2]


def test_each_node_describes_its_result_and_holds_no_memory():
    def layout(nested):
        return [(each.shape, each.stride(), each.dtype, each.device) for each in tensors_in(nested)]

    def function(x):
        made.append(weakref.ref(hidden := x.permute(0, 3, 1, 2).double().sin()))
        return F.max_pool2d(hidden, 2)

    made, x = [], torch.randn(2, 4, 4, 3)
    graph = traced(function, x)
    (interpreter := fx.Interpreter(graph, garbage_collect_values=False)).run(x)
    for node, value in interpreter.env.items():
        if node.op != "output":
            assert layout(node.meta["val"]) == layout(value)
            assert not any(each.data_ptr() for each in tensors_in(node.meta["val"]))
    gc.collect()
    assert made[0]() is None


def test_a_tensor_that_the_function_kept_can_still_be_computed_with():
    kept, x = [], torch.randn(3, 4)
    traced(lambda x: kept.append(x.sin()) or x.cos(), x)
    assert_close(kept[0] + 1, x.sin() + 1)
