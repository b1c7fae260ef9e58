"""What a user's own part can do in each role, and what it is told when it goes wrong."""

import dataclasses
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import pytest
import torch
from torch import nn
from zoo import WAYS, assert_close, episodes_of, gradient_of, make, vectors

import flatshot as fs
from flatshot import methods

pytestmark = pytest.mark.usefixtures("forget_parts")
TASKS, STEPS = 3, 2


class Learns:
    """A factor near 1, which a small network gives."""

    def build(self, setup):
        return nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(1, 2)), nn.Dropout(), nn.Linear(2, 1))

    def factor(self, seen):
        return 1 + 0.2 * self.learned(seen.square().mean(-1, keepdim=True)).tanh()


class Carries:
    """A factor that depends on the calls so far, and on the mean square of what they saw."""

    def initial_state(self, setup):
        return {"calls": torch.zeros(1), "size": torch.ones(1)}

    def factor(self, seen):
        factor = 1 + 0.1 * (self.state["calls"] + self.state["size"]).sin()
        self.state["calls"] = self.state["calls"] + 1
        self.state["size"] = (self.state["size"] + seen.detach().square().mean(-1, keepdim=True)) / 2
        return factor


class OwnDirection(methods.Direction, abstract=True):
    def offset(self, gradient, weights, is_bias):
        return 0.1 * self.factor(gradient) * gradient


class OwnSolver(methods.Solver, abstract=True):
    def adapt(self, loop):
        weights = loop.start
        for step in range(loop.steps):
            direction = loop.direction(partial(loop.gradient, step=step), weights)
            weights = loop.descend(weights, self.factor(direction) * direction, step)
            yield weights


class OwnRates(methods.Rates, abstract=True):
    def descend(self, loop, weights, direction, step):
        return weights - loop.inner_lr * self.factor(direction) * direction


class OwnHead(methods.Head, abstract=True):
    def scores(self, queries, support):
        return self.factor(support.features.mean(0)) * queries @ support.class_means.T


class OwnStart(methods.LinearStart, abstract=True):
    def start(self, support):
        return self.factor(support.features.mean(0)) * support.class_means, support.one_hot.mean(0)


class OwnLayer(methods.Head, abstract=True):
    start = OwnStart.start


class OwnLoss(methods.InnerLoss, abstract=True):
    def value(self, support):
        return self.factor(support.outputs.mean(0))[0] * support.loss


class OwnCooperation(methods.Cooperation, abstract=True):
    def combine(self, own, co, in_model, key):
        return own + self.factor(co) * co


class OwnAdapts(methods.Adapts, abstract=True):
    def select(self, parameters):
        return [name for name in parameters.all if name.endswith("weight")]


DIFFERENTIATED = [
    ("inner", OwnDirection),
    ("solver", OwnSolver),
    ("rates", OwnRates),
    ("head", OwnHead),
    ("head", OwnStart),
    ("head", OwnLayer),
    ("inner_loss", OwnLoss),
]
OUTSIDE = [("outer", OwnDirection), ("co_mode", OwnCooperation)]


def part_of(*bases, **members):
    return type("Mine", bases, {"__module__": __name__} | members)()


def learner_with(role, part, path="plain", norm="support", **settings):
    settings |= {"co_learner": 0.5} if role == "co_mode" else {}
    settings |= {} if role == "head" and part.is_metric else {"inner_steps": STEPS}
    method = fs.method("maml", **{role: part}, **settings)
    return fs.Learner(make("mlp")[0], method, norm=norm, engine=fs.Engine(path), outer_lr=0.05)


def tensors_of(learner, role):
    return {name: tensor.clone() for name, tensor in learner.meta_model.parts[role].state_dict().items()}


@pytest.fixture
def episodes():
    return episodes_of(vectors, TASKS)


@pytest.mark.parametrize(("role", "kind"), DIFFERENTIATED)
def test_what_a_part_learns_gets_the_slope_of_the_outer_loss_on_both_paths(role, kind, episodes):
    part = part_of(Learns, kind)
    learner, tuned, moved = (learner_with(role, part, path) for path in ("plain", "tuned", "plain"))
    assert_close(gradient_of(tuned, episodes), gradient_of(learner, episodes))
    own, ends = list(learner.meta_model.parts.parameters()), []
    line = [torch.randn_like(tensor) for tensor in own]
    for distance in (1e-6, -1e-6):
        for tensor, start, along in zip(moved.meta_model.parts.parameters(), own, line, strict=True):
            tensor.data = start.data + distance * along
        ends.append(moved.outer_loss(episodes))
    slope = sum((tensor.grad * along).sum() for tensor, along in zip(own, line, strict=True))
    assert slope.abs() > 1e-6
    assert_close(slope, (ends[0] - ends[1]) / 2e-6)


@pytest.mark.parametrize(("role", "kind"), DIFFERENTIATED + OUTSIDE)
def test_state_moves_on_in_training_alone(role, kind, episodes):
    learner = learner_with(role, part_of(Carries, kind), "tuned")
    learner.step(episodes)
    learner.step(episodes)
    state = tensors_of(learner, role)
    assert state["calls"] == 2 * (STEPS if role in ("inner", "solver", "rates") else 1)
    learner.evaluate(episodes)
    learner.outer_loss(episodes)
    learner.adapt(episodes.support_x[0], episodes.support_y[0]).predict(episodes.query_x[0])
    assert_close(tensors_of(learner, role), state, tolerance=0)


@pytest.mark.parametrize(("role", "kind"), DIFFERENTIATED)
def test_state_is_the_mean_of_what_each_task_alone_would_leave(role, kind, episodes):
    part, sizes = part_of(Carries, kind), []
    for tasks in (episodes, *(episodes[task : task + 1] for task in range(TASKS))):
        (learner := learner_with(role, part)).step(tasks)
        sizes.append(tensors_of(learner, role)["size"])
    assert sizes[1] != sizes[2]
    assert_close(sizes[0], sum(sizes[1:]) / TASKS)


@pytest.mark.parametrize(
    ("owns", "role", "kind"),
    [(Learns, *case) for case in DIFFERENTIATED] + [(Carries, *case) for case in DIFFERENTIATED + OUTSIDE],
)
def test_a_parts_tensors_are_resumed_saved_and_kept_by_a_predictor(owns, role, kind, episodes, tmp_path):
    data = fs.datasets.from_arrays(vectors(60), torch.arange(60) % 15, ways=WAYS, shots=2, queries=2)
    part, plan = part_of(owns, kind), {"meta_batch": 2, "schedule": "constant"}
    fresh = partial(learner_with, role, part)
    whole = fresh().fit(data.train, 4, **plan)
    assert not all(map(torch.equal, tensors_of(whole, role).values(), tensors_of(fresh(), role).values()))

    fresh().fit(data.train, 2, checkpoints=tmp_path / "checkpoints", **plan)
    steps = []
    resumed = fresh().fit(
        data.train, 4, checkpoints=tmp_path / "checkpoints", report=lambda fit: steps.append(fit.step), **plan
    )
    assert steps == [3, 4]
    resumed.save(tmp_path / "run")
    loaded = fs.load(tmp_path / "run", model=make("mlp")[0])
    assert_close(loaded.state_dict(), whole.state_dict(), tolerance=0)

    loaded.adapt(episodes.support_x[0], episodes.support_y[0]).save(tmp_path / "predictor")
    predictor = fs.load_predictor(tmp_path / "predictor", model=make("mlp")[0])
    assert_close(torch.tensor(predictor.predict_proba(episodes.query_x[0])), whole(episodes)[0].softmax(1))


@pytest.mark.parametrize(
    ("bases", "role", "settings", "message"),
    [
        *(((Learns, kind), role, {}, "never be learned") for role, kind in [*OUTSIDE, ("adapts", OwnAdapts)]),
        ((Carries, OwnAdapts), "adapts", {}, "can carry no state"),
        ((Learns, OwnDirection), "inner", {"first_order": True}, "first_order holds it constant"),
        ((Learns, OwnLoss), "inner_loss", {"first_order": True}, "first_order holds constant"),
        ((Learns, OwnRates), "rates", {"solver": "implicit"}, "does not differentiate the inner steps"),
    ],
)
def test_tensors_that_would_never_change_are_refused(bases, role, settings, message):
    with pytest.raises(fs.FlatshotError, match=message):
        learner_with(role, part_of(*bases), **settings)


@pytest.mark.parametrize(("role", "kind"), DIFFERENTIATED + OUTSIDE)
def test_a_trainable_tensor_from_elsewhere_is_refused(role, kind, episodes):
    stray = nn.Parameter(torch.ones(1, dtype=torch.float64))
    with pytest.raises(fs.FlatshotError, match="gradient"):
        learner_with(role, part_of(kind, factor=lambda *_: stray), "tuned").backward(episodes)


def test_a_part_cannot_take_anothers_name_but_may_be_defined_again():
    with pytest.raises(fs.FlatshotError, match=r"'ridge' is already the name of flatshot\..*name='my-ridge'"):

        class Ridge(methods.Head): ...

    for _ in range(2):  # As when a notebook's cell runs again.

        class Ridge(methods.Head, name="my-ridge"): ...

    assert methods.Head.kinds["ridge"] is methods.Ridge and methods.Head.kinds["my-ridge"] is Ridge


def test_a_method_takes_anothers_name_only_when_told_to():
    methods.register("anil", "The same again", adapts="head")
    with pytest.raises(fs.FlatshotError, match=r"already a method 'anil'.*replace=True"):
        methods.register("anil", "Another", adapts="body")
    assert fs.method("anil").adapts == methods.HeadOnly()
    methods.register("anil", "Another", adapts="body", replace=True)
    assert fs.method("anil").adapts == methods.BodyOnly()


@pytest.mark.parametrize("path", ["plain", "tuned"])
def test_a_head_that_mixes_queries_must_be_called_transductive(path, episodes):
    head = part_of(methods.Head, scores=lambda _, queries, support: (queries - queries.mean(0)) @ support.class_means.T)
    with pytest.raises(fs.FlatshotError, match="a head that mixes queries"):
        learner_with("head", head, path).backward(episodes)
    learner = learner_with("head", head, path, norm="transductive")
    assert_close(learner(episodes).sum(1), torch.zeros(TASKS, WAYS, dtype=torch.float64))
    with pytest.raises(fs.FlatshotError, match="a head that mixes queries"):  # A predictor answers each alone.
        learner.adapt(episodes.support_x[0], episodes.support_y[0])


def padded(episodes):
    """Each task loses another number of examples to padding, which holds NaN. Also each task without its padding."""
    support, query = (torch.arange(size) < size - torch.arange(TASKS)[:, None] for size in (6, 5))
    filled = [
        x.where(mask[..., None], torch.nan) for x, mask in ((episodes.support_x, support), (episodes.query_x, query))
    ]
    whole = dataclasses.replace(
        episodes, support_x=filled[0], query_x=filled[1], support_mask=support, query_mask=query
    )
    tensors = (*episodes.support[:2], *episodes.query[:2])
    alone = [fs.Episodes(*(each[task : task + 1, : each.shape[1] - task] for each in tensors)) for task in range(TASKS)]
    return whole, alone


@pytest.mark.parametrize(
    ("role", "kind"),
    [*DIFFERENTIATED[3:], ("head", methods.Ridge), ("inner_loss", methods.MeTAL), ("rates", methods.ALFA)],
)
def test_no_part_sees_padding(role, kind, episodes):
    part, (whole, alone) = kind() if kind.__module__ != __name__ else part_of(Learns, kind), padded(episodes)
    expected = sum(gradient_of(learner_with(role, part), task) for task in alone) / TASKS
    assert_close(gradient_of(learner_with(role, part, "tuned"), whole), expected)


PUBLISHED = [
    ("head", methods.Ridge),
    ("rates", methods.Curvature),
    ("rates", methods.ALFA),
    ("inner_loss", methods.MeTAL),
]


@pytest.mark.parametrize(("role", "kind"), DIFFERENTIATED + PUBLISHED)
def test_a_predictor_takes_more_classes_than_were_trained(role, kind, episodes, tmp_path):
    learner = learner_with(role, kind() if (role, kind) in PUBLISHED else part_of(Learns, kind))
    learner.step(episodes)
    x, y = vectors(7).repeat(2, 1), torch.arange(7).repeat(2)
    learner.adapt(x, y).save(tmp_path / "predictor")
    for tensor in learner.meta_model.parts.parameters():
        tensor.data += 0.1
    chances = fs.load_predictor(tmp_path / "predictor", model=make("mlp")[0]).predict_proba(x)
    assert chances.shape == (14, 7) and chances[range(14), y].mean() > 1 / 7
    # MeTAL's network reads the trained outputs, so the task's own loss takes its place.
    assert (learner.adapt(x, y).predict_proba(x) == chances).all() == (kind is methods.MeTAL)


class HeadAnywhere(torch.nn.Module):
    def __init__(self, order):
        super().__init__()
        torch.manual_seed(0)
        layers = {"body": torch.nn.Linear(4, 6), "norm": torch.nn.LayerNorm(6), "out": torch.nn.Linear(6, 3)}
        for name in order.split():
            self.add_module(name, layers[name])

    def forward(self, x):
        return self.out(self.norm(self.body(x)).tanh())


@pytest.mark.parametrize("rates", ["per-weight", "per-step"])
def test_more_classes_keep_the_learned_rates_wherever_the_head_was_assigned(rates):
    x, chances = torch.randn(5, 4), []
    for order in ("body norm out", "body out norm", "out norm body"):
        learner = fs.Learner(HeadAnywhere(order), fs.method("maml", rates=rates))
        (learned,) = learner.meta_model.parts.parameters()
        sizes = {name: each.numel() if rates == "per-weight" else 1 for name, each in learner.model.named_parameters()}
        learned.data[...] = torch.cat(
            [len(name) * torch.linspace(0, 0.01, size + 1)[1:] for name, size in sizes.items()]
        )
        chances.append(learner.adapt(x, torch.arange(5)).predict_proba(x))
    fixed = fs.Learner(HeadAnywhere("body norm out"), "maml").adapt(x, torch.arange(5)).predict_proba(x)
    assert abs(chances[0] - fixed).max() > 1e-3 and max(abs(each - chances[0]).max() for each in chances) < 1e-5


def test_a_head_that_was_not_assigned_last_is_asked_for_only_by_what_was_built_on_it():
    episodes = fs.Episodes(*[torch.randn(2, 3, 4), torch.arange(3).repeat(2, 1)] * 2)
    assert fs.Learner(HeadAnywhere("out norm body"), "r2d2").backward(episodes).isfinite()
    with pytest.raises(fs.FlatshotError, match="pass head='out'"):
        fs.Learner(HeadAnywhere("out norm body"), "metal").backward(episodes)


@pytest.mark.parametrize("head", ["linear", "class-means"])
@pytest.mark.parametrize("fault", [None, "has a wrong second derivative", "cannot be differentiated twice"])
def test_an_inner_loss_must_have_a_second_derivative(fault, head):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, cotangent):
            (x,) = ctx.saved_tensors
            return 2 * (x.detach() if fault else x) * cotangent

    class Squares(methods.InnerLoss, abstract=True):
        def value(self, support):
            if fault == "cannot be differentiated twice":
                return torch.cdist(support.outputs, support.targets, p=1).mean()
            return Square.apply(support.outputs - support.targets).mean()

    episodes = fs.Episodes(*[torch.randn(2, 3, 4), torch.arange(3).repeat(2, 1)] * 2)
    method = fs.method("maml", inner_loss=Squares(), head=head, inner_steps=1)
    learner = fs.Learner(HeadAnywhere("body norm out"), method, engine=fs.Engine("plain"))
    if fault is None:
        assert learner.backward(episodes).isfinite()
    else:
        with pytest.raises(fs.FlatshotError, match=f"the inner loss {fault}"):
            learner.backward(episodes)


def test_a_part_that_is_made_for_the_trained_classes_refuses_to_train_on_more():
    y = torch.arange(5)[None]
    learner = learner_with("inner_loss", methods.MeTAL(), head="class-means")
    with pytest.raises(fs.FlatshotError, match="each of the 3 outputs of the model's head, and these tasks have 5"):
        learner.backward(fs.Episodes(vectors(1, 5), y, vectors(1, 5), y))


def yields(function):
    def adapt(self, loop):
        yield function(loop)

    return {"adapt": adapt}


def assigns(name, value):
    def factor(self, seen):
        self.state[name] = value
        return 1

    return {"initial_state": Carries.initial_state, "factor": factor}


@pytest.mark.parametrize(
    ("role", "kind", "members", "message"),
    [
        ("head", OwnHead, {"scores": lambda _, queries, support: queries}, r"mine.scores must .* \[\d, 3\], not .*4\]"),
        ("head", OwnHead, {"scores": lambda *_: None}, "mine.scores must .* not a NoneType"),
        ("head", OwnStart, {"start": lambda _, s: (s.class_means.T, s.one_hot[0])}, r"as the weight, .* \[3, 4\]"),
        ("head", OwnStart, {"start": lambda _, s: (s.class_means, s.features[0])}, r"as the bias, .* \[3\], not"),
        ("head", OwnStart, {"start": lambda _, s: s.class_means}, "mine.start must give a weight and a bias"),
        ("inner_loss", OwnLoss, {"value": lambda _, s: s.outputs.sum(1)}, r"mine.value must .* \[\], not shape \[6\]"),
        ("inner_loss", OwnLoss, {"value": lambda _, s: s.features.sum()}, "must set reads_features"),
        ("inner_loss", OwnLoss, {"value": lambda _, s: s.loss * s.step}, "must set reads_step"),
        ("rates", OwnRates, {"descend": lambda _, loop, w, d, step: w[0]}, r"mine.descend, .* not shape \[35\]"),
        ("solver", OwnSolver, yields(lambda loop: loop.start[:, 1:]), r"mine.adapt, .* not shape \[\d, 34\]"),
        ("solver", OwnSolver, yields(lambda loop: loop.gradient(loop.start[0], 0)), r"a gradient .* not shape \[35\]"),
        ("solver", OwnSolver, {"adapt": lambda _, loop: loop.start}, "must yield the weights"),
        (
            "solver",
            OwnSolver,
            {"factor": lambda *_: 1, "outer_loss": lambda _, loop, adapted: adapted},
            r"mine.outer_loss must .* not shape \[\d, 35\]",
        ),
        ("inner", OwnDirection, {"offset": lambda _, g, *rest: g[..., 1:]}, r"mine.offset must .* 35\], not .* 34\]"),
        ("outer", OwnDirection, {"offset": lambda _, g, *rest: g[None]}, r"mine.offset must .* \[35\], not .*1, 35\]"),
        ("inner", methods.SAM, {"combine": lambda _, g, p: g.sum(-1, keepdim=True)}, r"mine.combine must .* not .*1\]"),
        ("co_mode", OwnCooperation, {"combine": lambda _, own, *rest: own.sum()}, r"mine.combine must .* shape \[\]"),
        ("adapts", OwnAdapts, {"select": lambda *_: ["head.weigth"]}, "did you mean 'head.weight'"),
        ("rates", OwnRates, {"build": lambda *_: torch.ones(1)}, "must return an nn.Parameter or a module"),
        ("rates", OwnRates, {"factor": lambda self, _: self.learned}, "only if it defines build"),
        ("rates", OwnRates, assigns("calls", torch.ones(1)), r"self.state\['calls'\] .* a row for each task"),
        ("head", OwnHead, assigns("calls", torch.ones(2)), r"self.state\['calls'\] a tensor of shape \[1\]"),
        ("outer", OwnDirection, assigns("other", torch.ones(1)), "which its initial_state does not give"),
    ],
)
def test_a_wrong_result_is_named(role, kind, members, message, episodes):
    with pytest.raises(fs.FlatshotError, match=message):
        learner_with(role, part_of(kind, **members), "tuned").backward(episodes)


def test_settings_are_checked_and_must_suit_json():
    @dataclass(frozen=True)
    class Checked(methods.Fixed):
        count: methods.Count = 1
        sizes: tuple[int, ...] = ()
        constant: ClassVar[int] = 0

    class Undecorated(methods.Fixed):
        rate: float = 1.0

    assert fs.method("maml", rates="checked", sizes=[1, 2]).rates == Checked(sizes=(1, 2))
    for make_part, message in (
        (partial(Checked, count=0), "count must be a whole number"),
        (partial(Checked, sizes=torch.ones(1)), "make tensors and modules in build"),
        (Undecorated, "needs @dataclass"),
    ):
        with pytest.raises(fs.FlatshotError, match=message):
            make_part()
