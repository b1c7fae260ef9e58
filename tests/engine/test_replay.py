"""A recording repeats a function, or is refused."""

import pytest
import torch

from flatshot.engine import replay

OUTSIDE, FIXED = torch.ones(3), replay.constant(torch.arange(3.0))


def learned(function, *arguments):
    slot = replay.Replay()
    for _ in range(replay.CALLS_BEFORE_RECORDING):
        slot.learn(lambda given: function(*given), arguments, function(*arguments))
    return slot


def test_a_replay_repeats_autograd_writes_and_whole_programs_on_other_values():
    def in_numpy(x):
        return [torch.from_numpy(x.numpy() ** 2)]

    def function(x, y):
        x = x.detach().requires_grad_()
        (gradient,) = torch.autograd.grad((x * y).norm(), x)
        return {"scaled": gradient.clone().mul_(FIXED), "squared": replay.call_whole(in_numpy, gradient)[0]}

    same, others = torch.rand(3), torch.rand(2, 3).unbind()
    torch.testing.assert_close(learned(function, same, same)(others), function(*others), rtol=0, atol=0)


def written_under_a_view(x):
    view = (x := x.clone())[:2]
    x.add_(1)
    return view


UNREPEATABLE = {
    "reads a value": lambda x: x * float(x[0]),
    "has a shape that depends on values": lambda x: x[x > 0.5],
    "draws": lambda x: x + 0 * torch.rand(3),
    "reads another tensor": lambda x: x * OUTSIDE,
    "writes to its argument": lambda x: x.mul_(1),
    "reads a view of what it wrote to": written_under_a_view,
}


@pytest.mark.parametrize("function", UNREPEATABLE)
def test_what_a_replay_could_get_wrong_is_not_recorded(function):
    assert not learned(UNREPEATABLE[function], torch.rand(3)).is_ready
