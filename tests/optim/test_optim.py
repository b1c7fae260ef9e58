import copy
import io
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from flatshot import FlatshotError, optim

OPTIMISERS = {
    "sam": lambda base: optim.SAM(base, alpha=0.3),
    "asam": lambda base: optim.ASAM(base, alpha=0.3),
    "gsam": lambda base: optim.GSAM(base, alpha=0.3, kappa=0.4),
    "sagm": lambda base: optim.SAGM(base, alpha=0.3, delta=0.1),
}
BASES = {
    "sgd": lambda groups: torch.optim.SGD(groups, 0.1, momentum=0.9, weight_decay=0.01),
    "adamw": lambda groups: torch.optim.AdamW(groups, 0.01),
}
X = torch.linspace(-2, 2, 48, dtype=torch.float64).sin().mul(40).cos().reshape(12, 4)
Y = torch.arange(12) % 3


def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, 3)).double()


def groups_of(model):
    return [{"params": model[0].parameters()}, {"params": model[-1].parameters(), "lr": 0.03}]


def backward(model):
    loss = F.cross_entropy(model(X), Y)
    loss.backward()
    return loss


def take_steps(optimizer, model, steps=1):
    return [optimizer.step(lambda: backward(model)) for _ in range(steps)]


def assert_same_state(ours, theirs, tolerance=0.0):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=tolerance)


def direction_by_hand(kind, model):
    def gradients(offsets):
        moved = copy.deepcopy(model)
        for parameter, offset in zip(moved.parameters(), offsets, strict=True):
            parameter.data += offset
        return torch.autograd.grad(F.cross_entropy(moved(X), Y), list(moved.parameters()))

    def dot(left, right):
        return sum((a * b).sum() for a, b in zip(left, right, strict=True))

    clean = gradients([0] * 4)
    if kind == "asam":
        scales = [1 if name.endswith("bias") else w.detach().abs() + 0.01 for name, w in model.named_parameters()]
        scaled = [t * g for t, g in zip(scales, clean, strict=True)]
        return gradients([0.3 * t * tg / dot(scaled, scaled).sqrt() for t, tg in zip(scales, scaled, strict=True)])
    length = 0.3 / dot(clean, clean).sqrt() - (0.1 if kind == "sagm" else 0)
    perturbed = gradients([length * g for g in clean])
    along = dot(clean, perturbed) / dot(perturbed, perturbed)
    rules = {"sam": lambda g, p: p, "gsam": lambda g, p: p - 0.4 * (g - along * p), "sagm": lambda g, p: (g + p) / 2}
    return list(map(rules[kind], clean, perturbed))


@pytest.mark.parametrize("base", BASES)
@pytest.mark.parametrize("kind", OPTIMISERS)
def test_steps_match_a_reference_with_groups_and_a_scheduler(kind, base):
    ours, theirs = network(), network()
    optimizer, plain = OPTIMISERS[kind](BASES[base](groups_of(ours))), BASES[base](groups_of(theirs))
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(each, [0.1, 0.02], total_steps=9) for each in (optimizer, plain)]
    for _ in range(4):
        (loss,) = take_steps(optimizer, ours)
        assert loss.item() == pytest.approx(F.cross_entropy(theirs(X), Y).item(), abs=1e-10)
        for parameter, direction in zip(theirs.parameters(), direction_by_hand(kind, theirs), strict=True):
            parameter.grad = direction
        plain.step()
        with warnings.catch_warnings(action="error"):
            for scheduler in schedulers:
                scheduler.step()
    assert_same_state(ours, theirs, 1e-10)


@pytest.mark.parametrize("kind", OPTIMISERS)
def test_training_resumes_from_a_state_dict_and_from_a_deep_copy(kind):
    model = network()
    optimizer = OPTIMISERS[kind](BASES["adamw"](groups_of(model)))
    take_steps(optimizer, model, 2)
    copied_model, copied = copy.deepcopy((model, optimizer))
    loaded_model = copy.deepcopy(model)
    loaded = OPTIMISERS[kind](BASES["adamw"](groups_of(loaded_model)))
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())))

    for pair in ((optimizer, model), (copied, copied_model), (loaded, loaded_model)):
        pair[0].param_groups[0]["lr"] = 0.2
        take_steps(*pair, 2)
    assert_same_state(copied_model, model)
    assert_same_state(loaded_model, model)


def test_a_deep_copy_is_free_of_the_originals_scheduler():
    model = network()
    optimizer = optim.SAM(BASES["sgd"](model.parameters()))
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    copied_model, copied = copy.deepcopy((model, optimizer))
    take_steps(copied, copied_model)
    assert_same_state(model, network())
    assert not torch.equal(copied_model[0].weight, model[0].weight)


def test_a_group_added_later_is_trained():
    model = network()
    optimizer = optim.SAM(BASES["sgd"](model[0].parameters()))
    optimizer.add_param_group({"params": model[-1].parameters()})
    whole = network()
    take_steps(optimizer, model)
    take_steps(optim.SAM(BASES["sgd"](whole.parameters())), whole)
    assert_same_state(model, whole)


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("kind", OPTIMISERS)
def test_weights_return_exactly_and_statistics_move_once(kind, momentum):
    ours, theirs = (network(nn.BatchNorm1d(8, momentum=momentum)) for _ in range(2))
    take_steps(OPTIMISERS[kind](torch.optim.SGD(ours.parameters(), lr=0)), ours)
    theirs(X)
    assert_same_state(ours, theirs)


def test_both_passes_drop_the_same_units_and_the_next_step_others():
    model, masks = network(nn.Dropout()), []
    model[1].register_forward_hook(lambda layer, x, y: masks.append(y == 0))
    take_steps(optim.SAM(BASES["sgd"](model.parameters())), model, 2)
    assert [torch.equal(masks[0], mask) for mask in masks] == [True, True, False, False]
    assert torch.equal(masks[2], masks[3])


@pytest.mark.parametrize("kind", OPTIMISERS)
def test_parameters_with_no_gradient_change_nothing(kind):
    ours, theirs = network(), network()
    unused, frozen = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(3), requires_grad=False)
    take_steps(OPTIMISERS[kind](BASES["sgd"]([unused, *ours.parameters(), frozen])), ours, 2)
    take_steps(OPTIMISERS[kind](BASES["sgd"](theirs.parameters())), theirs, 2)
    assert_same_state(ours, theirs)
    assert unused.tolist() == frozen.tolist() == [1, 1, 1]


@pytest.mark.parametrize("kind", OPTIMISERS)
def test_a_zero_gradient_stays_put(kind):
    weight = nn.Parameter(torch.zeros(2, 2))
    OPTIMISERS[kind](torch.optim.SGD([weight], 0.1)).step(lambda: weight.square().sum().backward())
    assert not weight.any()


def test_half_precision_weights_are_offset_too():
    weight, seen = nn.Parameter(torch.zeros(1, dtype=torch.float16)), []

    def closure():
        seen.append(weight.item())
        (weight * 1e-3).sum().backward()

    optim.SAM(torch.optim.SGD([weight], 0.1), alpha=0.5).step(closure)
    assert seen == [0, 0.5]


def test_a_failure_in_the_second_pass_leaves_the_weights():
    model = network()
    passes = iter([lambda: backward(model), lambda: 1 / 0])
    with pytest.raises(ZeroDivisionError):
        optim.SAM(BASES["sgd"](model.parameters())).step(lambda: next(passes)())
    assert_same_state(model, network())


def test_misuse_is_refused():
    model, table = network(), nn.Embedding(3, 2, sparse=True)
    with pytest.raises(FlatshotError, match="closure"):
        optim.SAM(BASES["sgd"](model.parameters())).step()
    with pytest.raises(FlatshotError, match="optimiser to wrap"):
        optim.SAM(model.parameters())
    with pytest.raises(FlatshotError, match="LBFGS"):
        optim.SAM(torch.optim.LBFGS(model.parameters()))
    with pytest.raises(FlatshotError, match="alpha"):
        optim.GSAM(BASES["sgd"](model.parameters()), alpha=-1)
    with pytest.raises(FlatshotError, match="sparse"):
        optim.SAM(torch.optim.SGD(table.parameters())).step(lambda: table(Y).sum().backward())
