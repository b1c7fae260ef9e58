"""Small models of every kind that the engine must get exactly right, and episodes for them."""

import torch
import torch.nn.functional as F
from torch import nn

import flatshot as fs

WAYS, WIDTH = 3, 4


class Net(nn.Module):
    def __init__(self, *body, features=WIDTH):
        super().__init__()
        self.body = nn.Sequential(*body)
        self.head = nn.Linear(features, WAYS)

    def forward(self, x):
        return self.head(self.body(x))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(7, WIDTH)
        self.project = nn.Linear(WIDTH, WIDTH)
        self.encoder = nn.TransformerEncoderLayer(WIDTH, 2, 6, dropout=0.2, batch_first=True)
        self.head = nn.Linear(WIDTH, WAYS)

    def forward(self, ids, padding):
        return self.head(self.encoder(self.project(self.embed(ids)), src_key_padding_mask=padding)[:, 0])


class LastState(nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.rnn = kind(WIDTH, WIDTH, batch_first=True, **options)

    def forward(self, x):
        return self.rnn(x)[0][:, -1]


class Branching(nn.Module):
    """Its path depends on its weights' values, so it cannot be traced or batched."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.linear(x).tanh() if self.linear.weight.sum() > 0 else self.linear(x).sin()


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(2, 2, 3, padding=1, groups=2), nn.BatchNorm2d(2)
        self.down = nn.Conv2d(2, WIDTH, 2, stride=2, dilation=2)

    def forward(self, x):
        out = self.norm(self.conv(x))
        out += x
        out = self.down(F.relu(out, inplace=True))
        return out.view(len(x), -1)


def linear():
    return nn.Linear(WIDTH, WIDTH)


def conv_blocks():
    """Wide enough for the first block to fold, with a negative scale for the pooling to respect."""
    first = nn.Sequential(nn.Conv2d(2, 8, 2, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2))
    second = nn.Sequential(nn.Conv2d(8, WIDTH, 3, padding=1), nn.BatchNorm2d(WIDTH), nn.MaxPool2d(2), nn.ReLU())
    for norm in (first[1], second[1]):
        norm.weight.data[0] = -0.7
        norm.bias.data.fill_(0.3)
        norm.running_mean.normal_(std=0.2)
        norm.running_var.uniform_(0.5, 1.5)
    return Net(first, second, nn.Flatten())


def tied():
    first, second = linear(), linear()
    second.weight = first.weight
    return Net(first, nn.Tanh(), second, nn.Tanh())


def used_twice():
    shared, norm = linear(), nn.BatchNorm1d(WIDTH)
    return Net(shared, norm, nn.Tanh(), shared, norm, nn.Tanh())


def frozen_and_unused():
    model = Net(linear(), nn.Tanh(), linear(), nn.Tanh())
    model.body[2].weight.requires_grad_(False)
    model.spare = nn.Parameter(torch.ones(2))
    return model


def weight_norm():
    return Net(nn.utils.parametrizations.weight_norm(linear()), nn.Tanh(), linear())


def _normal(*shape):
    return lambda *leading: torch.randn(*leading, *shape, dtype=torch.float64)


def _tokens(*leading):
    return {"ids": torch.randint(7, (*leading, 3)), "padding": torch.arange(3) > torch.randint(1, 3, (*leading, 1))}


vectors, sequences, images = _normal(WIDTH), _normal(3, WIDTH), _normal(2, 5, 5)


def _normed_conv(norm):
    return Net(nn.Conv2d(2, WIDTH, 3), norm, nn.Tanh(), nn.AvgPool2d(3), nn.Flatten())


MODULES = {
    "mlp": (lambda: Net(linear(), nn.Tanh()), vectors),
    "batch-norm": (lambda: Net(linear(), nn.BatchNorm1d(WIDTH), nn.Tanh()), vectors),
    "conv-blocks": (conv_blocks, images),
    "residual": (lambda: Net(Residual(), features=4 * WIDTH), images),
    "layer-norm": (lambda: Net(linear(), nn.LayerNorm(WIDTH), nn.Tanh()), vectors),
    "group-norm": (lambda: _normed_conv(nn.GroupNorm(2, WIDTH)), images),
    "instance-norm": (lambda: _normed_conv(nn.InstanceNorm2d(WIDTH, affine=True, track_running_stats=True)), images),
    "dropout": (lambda: Net(linear(), nn.Dropout(0.3), nn.Tanh(), linear()), vectors),
    "attention": (Attention, _tokens),
    "lstm": (lambda: Net(linear(), LastState(nn.LSTM, num_layers=2, dropout=0.2)), sequences),
    "gru": (lambda: Net(linear(), LastState(nn.GRU)), sequences),
    "tied": (tied, vectors),
    "used-twice": (used_twice, vectors),
    "frozen-and-unused": (frozen_and_unused, vectors),
    "weight-norm": (weight_norm, vectors),
    "custom-backward": (lambda: Net(linear(), nn.Tanh(), Apply(Cube.apply)), vectors),
    "unbatchable": (lambda: Net(Branching()), vectors),
}
WITH_BATCH_NORM = ("batch-norm", "conv-blocks", "residual", "used-twice")


def make(name, tasks=3):
    """A float64 model and episodes for it."""
    torch.manual_seed(1)
    build, inputs = MODULES[name]
    return build().double(), episodes_of(inputs, tasks)


def episodes_of(inputs, tasks=3, shots=2, queries=5):
    labels = torch.stack([torch.randperm(WAYS).repeat(shots) for _ in range(tasks)])
    return fs.Episodes(
        inputs(tasks, WAYS * shots), labels, inputs(tasks, queries), torch.randint(WAYS, (tasks, queries))
    )


def gradient_of(learner, episodes):
    """The outer direction as one vector."""
    learner.zero_grad()
    learner.backward(episodes)
    return torch.cat([gradient.flatten() for gradient in gradients_by_name(learner).values()])


def gradients_by_name(learner):
    trainable = {name: each for name, each in learner.meta_model.named_parameters() if each.requires_grad}
    return {name: torch.zeros_like(each) if each.grad is None else each.grad for name, each in trainable.items()}


def assert_close(actual, expected, tolerance=1e-8):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
