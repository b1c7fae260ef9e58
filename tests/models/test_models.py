import copy

import pytest
import torch
from torch.func import functional_call

import flatshot as fs
from flatshot.models import blueprint_of, build, conv4, gcn, mlp, resnet12


def size_of(module):
    return sum(parameter.numel() for parameter in module.parameters())


def test_parameter_counts_are_the_cml_papers():
    assert size_of(conv4()) == 121_093
    assert size_of(fs.Learner(conv4(), "cml")) == 203_210
    assert size_of(conv4(extra_blocks=3)) == 232_261


def test_resnet12_has_twelve_convolutions_and_four_shortcuts():
    stages = [(3, 64), (64, 128), (128, 256), (256, 512)]
    body = sum(9 * (a * b + 2 * b * b) + a * b + 4 * 2 * b for a, b in stages)
    assert size_of(resnet12()) == body + 512 * 5 + 5


@pytest.mark.parametrize(("model", "width", "outputs"), [(mlp(), 40, 1), (gcn(7, 2), 16, 2)])
def test_vector_co_learners_have_one_hidden_layer(model, width, outputs):
    shapes = [tuple(each.shape) for each in fs.Learner(model, "cml").co_learner.parameters()]
    assert shapes == [(width, width), (width,), (outputs, width), (outputs,)]


@pytest.mark.parametrize("builder", [conv4, resnet12])
@pytest.mark.parametrize("size", [(84, 84), (28, 28), (8, 16), (1, 5)])
def test_image_models_and_their_co_learners_fit_any_size(builder, size):
    outputs = fs.Learner(builder(1, size, 3, width=2), "cml").meta_model(torch.rand(4, 1, *size), None)
    assert outputs.prediction.shape == outputs.co_prediction.shape == (4, 3)


def test_resnet12_has_the_exact_meta_gradient():
    model, y = resnet12(1, 16, 2, width=1).double(), torch.arange(4) % 2
    support, query = torch.rand(2, 4, 1, 16, 16, dtype=torch.float64)
    start = dict(copy.deepcopy(model).named_parameters())

    def loss(weights, x):
        return torch.nn.functional.cross_entropy(functional_call(model, weights, x), y)

    slopes = torch.autograd.grad(loss(start, support), list(start.values()), create_graph=True)
    loss({name: w - 0.1 * slope for (name, w), slope in zip(start.items(), slopes, strict=True)}, query).backward()
    learner = fs.Learner(model, fs.method("maml", inner_steps=1), norm="transductive", engine=fs.Engine("plain"))
    learner.backward(fs.Episodes(support[None], y[None], query[None], y[None]))
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(parameter.grad, start[name].grad, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("model", [resnet12(1, 28, 3, width=2), gcn(7, 2, width=4, dropout=0.1)])
def test_a_blueprint_builds_the_same_model(model):
    rebuilt = build(blueprint_of(model))
    rebuilt.load_state_dict(model.state_dict())
    assert blueprint_of(rebuilt) == blueprint_of(model)


@pytest.mark.parametrize(
    ("make", "cause"),
    [(lambda: resnet12(size=0), "size"), (lambda: gcn(3, 0), "outputs"), (lambda: gcn(3, 2, dropout=1), "dropout")],
)
def test_bad_sizes_are_refused(make, cause):
    with pytest.raises(fs.FlatshotError, match=cause):
        make()
