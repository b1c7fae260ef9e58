"""Every method as a plain loop over tasks in ordinary autograd, straight from its equations.

It imports nothing of flatshot. It is given the user's model, and the first value of each meta-learned tensor by name.
"""

import copy
import hashlib
import itertools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

NORM_LAYERS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.InstanceNorm2d, nn.LayerNorm, nn.GroupNorm)
QUERY, START = -1, -2


@dataclass
class Recipe:
    inner: str = "plain"
    outer: str = "plain"
    rate: float = 0.1
    steps: int = 2
    alpha: float = 0.05
    delta: float = 0.01
    first_order: bool = False
    clip: float | None = None
    adapts: str = "all"
    rates: str = "fixed"
    plus_plus: bool = False
    head: str = "linear"
    temperature: float = 1.0
    inner_loss: str = "task"
    solver: str = "unrolled"
    gamma: float = 0.0
    co_mode: str = "fixed"


def key_named(name):
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), "little")


def splitmix(seed, index):
    """Output number `index` of SplitMix64."""
    z = (seed + (index + 1) * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def uniform(key, count):
    return torch.tensor([(splitmix(key, index) >> 40) / 2**24 for index in range(count)])


class Masks(TorchDispatchMode):
    """Draws each dropout mask of a pass from its own key."""

    def __init__(self, key):
        super().__init__()
        self.keys = (key + key_named(f"operator/{count}") for count in itertools.count())

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs or {})
        assert func is torch.ops.aten.bernoulli_.float
        mask, share = args
        return mask.copy_(uniform(next(self.keys), mask.numel()).view(mask.shape) < share)


def within(tensors, prefix):
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def affine(tensors, layer, x):
    return x @ tensors[f"{layer}.weight"].T + tensors[f"{layer}.bias"]


def standardised(values):
    return (values - values.mean()) / (values.var() + 1e-8).sqrt()


def ridge_scores(logarithms, support, labels, queries):
    """R2D2: α X′W with W = (XᵀX + λI)⁻¹XᵀY. This is the form before the paper applies Woodbury's identity."""
    (penalty, scale), y = logarithms.exp(), F.one_hot(labels).double()
    x, queries = (torch.cat([rows, rows.new_ones(len(rows), 1)], 1) for rows in (support, queries))
    return scale * queries @ (x.T @ x + penalty * torch.eye(x.shape[1]).double()).inverse() @ x.T @ y


def meta_curvature(matrices, gradient):
    """vec(MC(G)) = (Mₒ ⊗ Mᵢ ⊗ M_f) vec(G), with the whole matrix built."""
    if gradient.ndim == 1:
        return matrices["0"] * gradient
    whole = gradient.new_ones(1, 1)
    for axis in sorted(matrices):
        whole = torch.kron(whole, matrices[axis])
    return (whole @ gradient.flatten()).view(gradient.shape)


def alfa_step(learned, rate, w, d, step):
    """β ⊙ w − α ⊙ d, where a network of the layers' means gives α¹ and β¹, and α = α⁰α¹ and β = β⁰β¹."""
    state = torch.stack([d[name].mean() for name in w] + [w[name].mean() for name in w])
    hidden = affine(learned, "generator.2", affine(learned, "generator.0", state).relu()).relu()
    both = learned[f"factors.{step}"] * (1 + affine(learned, "generator.4", hidden))
    return {name: both[len(w) + layer] * w[name] - rate * both[layer] * d[name] for layer, name in enumerate(w)}


def metal_loss(learned, loss, w, outputs, labels):
    """The loss network at φ′ = γφ + β, where a second network of the task's state gives γ and β."""
    state = torch.stack([loss] + [tensor.mean() for tensor in w.values()])
    both = learned["gains"] * affine(learned, "adapter.2", affine(learned, "adapter.0", standardised(state)).relu())
    names = "hidden.weight", "hidden.bias", "last.weight"
    phi = {name: (1 + both[layer]) * learned[name] + both[3 + layer] for layer, name in enumerate(names)}
    targets = labels if labels.is_floating_point() else F.one_hot(labels, outputs.shape[1])
    rows = standardised(torch.stack([torch.cat([state, *pair]) for pair in zip(outputs, targets, strict=True)]))
    return sum(phi["last.weight"][0] @ affine(phi, "hidden", row).relu() for row in rows) / len(rows)


def norm_of(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors]).norm()


def dot(a, b):
    return sum((a[name] * b[name]).sum() for name in a)


def grad(loss, weights, create_graph=False):
    values = torch.autograd.grad(
        loss, list(weights.values()), create_graph=create_graph, retain_graph=True, materialize_grads=True
    )
    return dict(zip(weights, values, strict=True))


def direction(rule, recipe, gradient_at, w):
    g = gradient_at(w)
    if rule == "plain":
        return g
    moved = [name for name in w if not name.startswith("parts.rates.")]
    if rule == "asam":
        t = {name: 1 if "bias" in name.split(".")[-1] else w[name].abs() + 0.01 for name in moved}
        e = {name: recipe.alpha * t[name] ** 2 * g[name] / norm_of(t[n] * g[n] for n in moved) for name in moved}
    else:
        scale = recipe.alpha / norm_of(g[name] for name in moved) - (recipe.delta if rule == "sagm" else 0)
        e = {name: scale * g[name] for name in moved}
    p = gradient_at({name: w[name] + e.get(name, 0) for name in w})
    if rule == "sagm":
        return {name: (g[name] + p[name]) / 2 for name in g}
    if rule == "gsam":
        return {name: p[name] - 0.2 * (g[name] - dot(g, p) / dot(p, p) * p[name]) for name in g}
    return p


class Reference:
    def __init__(self, model, tensors, recipe, norm="support", loss=F.cross_entropy):
        self.net, self.recipe, self.norm, self.loss = copy.deepcopy(model), recipe, norm, loss
        self.theta = {name: tensor.detach().clone() for name, tensor in tensors.items()}
        own = {name: tensor for name, tensor in self.net.named_parameters("model") if tensor.requires_grad}
        names = {id(tensor): name for name, tensor in own.items()}
        self.slots = [
            (layer, slot, names[id(tensor)])
            for layer in self.net.modules()
            for slot, tensor in layer._parameters.items()
            if id(tensor) in names
        ]
        in_norms = {name for layer, _, name in self.slots if isinstance(layer, NORM_LAYERS)}
        self.norms = [name for name in own if name in in_norms]
        for layer in self.net.modules():
            if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
                layer.forward = lambda x, layer=layer: self.batch_norm(layer, x)
            if isinstance(layer, nn.InstanceNorm2d):
                layer.momentum = 0.0
            if hasattr(layer, "parametrizations"):
                layer.parametrizations.weight[0].forward = lambda g, v: g * v / v.norm(dim=1, keepdim=True)

    def batch_norm(self, layer, x):
        if self.norm == "running":
            return F.batch_norm(x, layer.running_mean, layer.running_var, layer.weight, layer.bias)
        if self.norm == "transductive":
            return F.batch_norm(x, None, None, layer.weight, layer.bias, training=True)
        last = x.movedim(1, -1)
        if self.on_support:
            self.statistics.append(torch.var_mean(last.flatten(0, -2), 0, correction=0))
        variance, mean = self.statistics[-1] if self.on_support else self.statistics.pop(0)
        return ((last - mean) / (variance + layer.eps).sqrt() * layer.weight + layer.bias).movedim(-1, 1)

    def run(self, weights, x, key, on_support):
        """The features, the head's outputs and the co-learner's."""
        for layer, slot, name in self.slots:
            layer._parameters[slot] = weights[name]
        self.on_support, features, model = on_support, [], self.net
        if on_support:
            self.statistics = []
        hooks = [model.head.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0]))]
        if self.recipe.adapts == "context":
            hooks.append(self.steered_layer().register_forward_hook(lambda *call: self.steer(weights, call[2])))
        with Masks(splitmix(key, 0 if on_support else 1)), sdpa_kernel(SDPBackend.MATH):
            outputs = model(**x) if isinstance(x, dict) else model(x)
        for hook in hooks:
            hook.remove()
        return features[0], outputs, affine(weights, "co_learner", features[0]) if self.recipe.gamma else None

    def steered_layer(self):
        """The last convolution, since none of these models has over three, or its norm. Or the first linear layer."""
        layers = list(self.net.modules())
        for layer, following in reversed(list(itertools.pairwise(layers))):
            if isinstance(layer, nn.Conv2d):
                return following if isinstance(following, NORM_LAYERS) else layer
        return next(layer for layer in layers if type(layer) is nn.Linear)

    def steer(self, weights, output):
        steering = weights["context.steer.weight"] @ weights["context"]
        if output.ndim < 4:
            return output + steering
        scale, shift = steering[:, None, None].chunk(2)
        return output * (1 + scale) + shift

    def adapted_names(self):
        recipe, names = self.recipe, [name for name in self.theta if name.startswith("model.")]
        if recipe.adapts == "context":
            return ["context"]
        if recipe.adapts in ("head", "body"):
            names = [name for name in names if name.startswith("model.head.") == (recipe.adapts == "head")]
        if recipe.adapts == "no-norm" or recipe.plus_plus:
            names = [name for name in names if name not in self.norms]
        return names + [name for name in self.theta if name.startswith("co_learner.") and recipe.co_mode == "adapts"]

    def at_step(self, theta, step):
        """θ with that step's own norm parameters."""
        if not (self.recipe.plus_plus and step and self.norms):
            return theta
        pieces = theta["step_norms"][step - 1].split([theta[name].numel() for name in self.norms])
        return theta | dict(zip(self.norms, pieces, strict=True))

    def rate(self, theta, w, step):
        if self.recipe.rates == "per-step":
            return dict(zip(w, theta["parts.rates.learned"][step], strict=True))
        if self.recipe.rates == "per-weight":
            pieces = theta["parts.rates.learned"].split([tensor.numel() for tensor in w.values()])
            return {name: piece.view_as(w[name]) for name, piece in zip(w, pieces, strict=True)}
        return dict.fromkeys(w, self.recipe.rate)

    def descend(self, theta, w, d, step):
        recipe, learned = self.recipe, within(theta, "parts.rates.learned.")
        if recipe.rates == "alfa":
            return alfa_step(learned, recipe.rate, w, d, step)
        if recipe.rates == "curvature":
            d = {name: meta_curvature(within(learned, f"{layer}."), d[name]) for layer, name in enumerate(w)}
        rate = self.rate(theta, w, step)
        return {name: w[name] - rate[name] * d[name] for name in w}

    def support_loss(self, weights, task, step):
        x, y, key = task["support_x"], task["support_y"], task["key"] + step
        if self.recipe.solver == "reptile":
            rows = uniform(splitmix(key, 2), len(y)).topk(4).indices
            x, y = {name: part[rows] for name, part in x.items()} if isinstance(x, dict) else x[rows], y[rows]
        _, outputs, co_outputs = self.run(weights, x, key, on_support=True)
        co_loss = self.recipe.gamma * self.loss(co_outputs, y) if self.recipe.co_mode == "adapts" else 0
        loss = self.loss(outputs, y)
        if self.recipe.inner_loss == "metal":
            w = {name: weights[name] for name in self.adapted_names()}
            loss = loss + metal_loss(within(weights, f"parts.inner_loss.learned.{step}."), loss, w, outputs, y)
        return loss + co_loss

    def class_means(self, features, labels):
        return torch.stack([features[labels == label].mean(0) for label in range(labels.max() + 1)])

    def adapt(self, theta, task):
        """All the weights after each step."""
        recipe = self.recipe
        if recipe.adapts == "context":
            theta = theta | {"context": torch.zeros_like(theta["context.steer.weight"][0])}
            theta["context"].requires_grad_()
        if recipe.head == "class-means":
            features = self.run(theta, task["support_x"], task["key"] + START, on_support=True)[0]
            means = self.class_means(features, task["support_y"])
            theta = theta | {"model.head.weight": 2 * means, "model.head.bias": -means.square().sum(1)}
        w = {name: theta[name] for name in self.adapted_names()}
        path, square = [], dict.fromkeys(w, 0)
        for step in range(recipe.steps):

            def gradient_at(point, step=step):
                # The copies make this a partial derivative, even where one weight was computed from another.
                point = {name: tensor.clone() for name, tensor in point.items()}
                loss = self.support_loss(self.at_step(theta, step) | point, task, step)
                if recipe.solver == "implicit":
                    loss = loss + sum((point[name] - theta[name]).square().sum() for name in point)
                return grad(loss, point, create_graph=True)

            d = direction(recipe.inner, recipe, gradient_at, w)
            if recipe.clip is not None:
                d = {name: tensor * (recipe.clip / norm_of(d.values())).clamp(max=1) for name, tensor in d.items()}
            if recipe.first_order or recipe.solver != "unrolled":
                d = {name: tensor.detach() for name, tensor in d.items()}
            if recipe.solver == "reptile":
                square = {name: 0.999 * square[name] + 0.001 * d[name] ** 2 for name in d}
                d = {name: d[name] / ((square[name] / (1 - 0.999 ** (step + 1))).sqrt() + 1e-8) for name in d}
            w = self.descend(theta, w, d, step)
            path.append(self.at_step(theta, step) | w)
        return path or [theta]

    def predict(self, weights, task):
        key, labels = task["key"] + QUERY, task["support_y"]
        support = self.run(weights, task["support_x"], key, on_support=True)[0]
        features, outputs, co_outputs = self.run(weights, task["query_x"], key, on_support=False)
        if self.recipe.head == "prototypes":
            outputs = -(features[:, None] - self.class_means(support, labels)).square().sum(2)
        if self.recipe.head == "matching":
            attention = F.cosine_similarity(features[:, None], support, dim=2, eps=1e-12)
            attention = (attention / self.recipe.temperature).softmax(1)
            outputs = (attention @ F.one_hot(labels).double()).log()
        if self.recipe.head == "ridge":
            outputs = ridge_scores(weights["parts.head.learned"], support, labels, features)
        return outputs, co_outputs

    def query_loss(self, weights, task, own, gamma):
        outputs, co_outputs = self.predict(weights, task)
        co_loss = gamma * self.loss(co_outputs, task["query_y"]) if gamma else 0
        return own * self.loss(outputs, task["query_y"]) + co_loss

    def task_gradient(self, theta, task, own, gamma):
        path = self.adapt(theta, task)
        if self.recipe.solver == "reptile":
            return {name: theta[name] - path[-1][name] for name in theta}
        if self.recipe.solver == "implicit":
            return self.implicit_gradient(path[-1], task, own, gamma)
        losses = [self.query_loss(weights, task, own, gamma) for weights in path[0 if self.recipe.plus_plus else -1 :]]
        return grad(sum(losses) / len(losses), theta)

    def implicit_gradient(self, weights, task, own, gamma):
        """Two steps of conjugate gradients at λ = 2."""
        weights = {name: tensor.detach().requires_grad_() for name, tensor in weights.items()}
        w = {name: weights[name] for name in self.adapted_names()}
        q = grad(self.query_loss(weights, task, own, gamma), weights)
        s = grad(self.support_loss(weights, task, self.recipe.steps - 1), w, create_graph=True)
        x = {name: 0 * q[name] for name in w}
        r = p = {name: q[name] for name in w}
        for step in range(2):
            image = {name: p[name] + tensor / 2 for name, tensor in grad(dot(s, p), w).items()}
            if dot(p, image) <= 0:
                x = x if step else p
                break
            length, error = dot(r, r) / dot(p, image), dot(r, r)
            x = {name: x[name] + length * p[name] for name in w}
            r = {name: r[name] - length * image[name] for name in w}
            p = {name: r[name] + dot(r, r) / error * p[name] for name in w}
        mixed = grad(dot(s, x), weights)
        return {name: x[name] if name in w else q[name] - mixed[name] / 2 for name in weights}

    def mean_gradient(self, theta, tasks, own, gamma):
        theta = {name: tensor.detach().requires_grad_() for name, tensor in theta.items()}
        gradients = [self.task_gradient(theta, task, own, gamma) for task in tasks]
        return {name: sum(gradient[name] for gradient in gradients).detach() / len(tasks) for name in theta}

    def outer_direction(self, episodes):
        tasks = split(episodes)

        def gradient_at(theta):
            return self.mean_gradient(theta, tasks, 1, self.recipe.gamma)

        return direction(self.recipe.outer, self.recipe, gradient_at, self.theta)

    def predictions(self, episodes):
        """The head's and the co-learner's, without dropout."""
        self.net.eval()
        theta = {name: tensor.detach().requires_grad_() for name, tensor in self.theta.items()}
        results = [self.predict(self.adapt(theta, task)[-1], task) for task in split(episodes)]
        return [None if rows[0] is None else torch.stack(rows).detach() for rows in zip(*results, strict=True)]


def split(episodes):
    def row(value, task):
        return {name: part[task] for name, part in value.items()} if isinstance(value, dict) else value[task]

    keys = [splitmix(key_named("0/dropout/0"), task) for task in range(len(episodes))]
    fields = ("support_x", "support_y", "query_x", "query_y")
    return [
        {field: row(getattr(episodes, field), task) for field in fields} | {"key": key} for task, key in enumerate(keys)
    ]
