"""Training, evaluating, saving and loading from Python."""

import json
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from zoo import assert_close, gradient_of, make

import flatshot as fs
from flatshot.training.evaluation import half_interval


@pytest.fixture(scope="module")
def waves():
    return fs.datasets.load("sinusoid")


def wave_learner(name="maml", **options):
    torch.manual_seed(0)
    return fs.Learner(fs.models.mlp(), fs.method(name, inner_lr=0.01, inner_steps=1), **options)


def test_backward_adds_to_the_users_own_parameters():
    model, episodes = make("frozen-and-unused")
    learner = fs.Learner(model, "maml")
    once = gradient_of(learner, episodes)
    learner.backward(episodes)
    assert_close(torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad]), 2 * once)
    assert model.body[2].weight.grad is None


@pytest.mark.parametrize("named", [False, True])
def test_the_users_optimiser_also_moves_the_co_learner(named):
    model, episodes = make("mlp")
    optimizer = torch.optim.SGD(model.named_parameters() if named else model.parameters(), lr=0.5)
    learner = fs.Learner(model, "cml", optimizer=optimizer)
    expected = nn.utils.parameters_to_vector(learner.parameters()) - 0.5 * gradient_of(learner, episodes)
    learner.step(episodes)
    assert_close(nn.utils.parameters_to_vector(learner.parameters()), expected)


def test_fit_learns_and_repeats_exactly(waves):
    learners = [wave_learner("dgs-maml", outer_lr=0.01) for _ in range(2)]
    untrained = learners[0].evaluate(waves.test, 200).mse
    for learner in learners:
        learner.fit(waves.train, 400, validate=waves.val, meta_batch=25)
    assert learners[0].evaluate(waves.test, 200).mse < untrained / 2
    assert_close(learners[0].state_dict(), learners[1].state_dict(), tolerance=0)


def test_fit_ends_on_the_weights_that_validated_best(waves):
    learner = wave_learner(outer_lr=0.003)

    def spoil_after_the_first_validation(fit):
        if fit.step == 10:
            learner.model.head.bias.data += 5

    learner.fit(waves.train, 20, validate=waves.val, validate_every=10, report=spoil_after_the_first_validation)
    first, second = (row["validation"]["mse"] for row in learner.history)
    assert learner.evaluate(waves.val, 200).mse == first < second


def test_a_second_fit_sees_fresh_episodes_and_the_users_rate_is_left_to_their_scheduler(waves):
    whole, halves = (wave_learner(optimizer=lambda parameters: torch.optim.SGD(parameters, 0.01)) for _ in range(2))
    whole.fit(waves.train, 4)
    halves.fit(waves.train, 2).fit(waves.train, 2)
    assert_close(whole.state_dict(), halves.state_dict(), tolerance=0)
    whole.fit(waves.train, 3, schedule=torch.optim.lr_scheduler.StepLR(whole.optimizer, 1, 0.5))
    assert whole.optimizer.param_groups[0]["lr"] == 0.01 / 8


def test_a_gradient_that_is_not_finite_never_reaches_the_weights(waves):
    learner, episodes = wave_learner(), waves.train.sample(4)
    learner.step(episodes)
    before = nn.utils.parameters_to_vector(learner.parameters())
    episodes.query_y[0, 0] = torch.nan
    with pytest.raises(fs.FlatshotError, match=r"not finite at step 2.*inner_lr"):
        learner.step(episodes)
    assert torch.equal(nn.utils.parameters_to_vector(learner.parameters()), before)


def test_an_evaluation_is_the_mean_over_its_episodes_with_their_interval(waves):
    learner, episodes = wave_learner(), waves.test.sample(7)
    errors = (learner(episodes) - episodes.query_y).square().mean((1, 2)).double()
    result = learner.evaluate(waves.test, 7)
    assert (result.episodes, result.norm) == (7, "support")
    assert result.mse == pytest.approx(float(errors.mean()))
    assert result.ci95 == pytest.approx(2.446912 * float(errors.std()) / math.sqrt(7))
    assert "7 episodes, support norm" in str(result)
    assert not hasattr(result, "accuracy")


def test_the_interval_covers_the_true_mean_95_times_in_100():
    covered = [abs(sample.mean()) < half_interval(sample) for sample in torch.randn(4000, 5)]
    assert sum(covered) / 4000 == pytest.approx(0.95, abs=0.012)


def test_evaluation_does_not_depend_on_how_it_is_batched(waves, monkeypatch):
    learner = wave_learner(engine=fs.Engine("plain"))
    whole = learner.evaluate(waves.test, 7).scores
    monkeypatch.setattr("flatshot.training.evaluation._BATCH_EPISODES", 3)
    assert_close(learner.evaluate(waves.test, 7).scores, whole, tolerance=1e-6)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("path", ["tuned", "plain"])
def test_evaluation_adapts_even_where_gradients_are_off(waves, mode, path):
    learner = wave_learner(engine=fs.Engine(path))
    with mode():
        inside = learner.evaluate(waves.test, 7).mse
    assert inside == learner.evaluate(waves.test, 7).mse != learner.evaluate(waves.test, 7, inner_steps=0).mse


@pytest.mark.parametrize("name", ["cml", "meta-sgd", "cavia"])
def test_a_saved_run_opens_whole_and_is_never_overwritten(name, waves, tmp_path):
    learner = wave_learner(name, loss=F.l1_loss, norm="transductive", seed=3, engine=fs.Engine("plain")).double()
    learner.fit(waves.train, 2).save(tmp_path / "run")
    loaded = fs.load(tmp_path / "run")
    assert_close(loaded.state_dict(), learner.state_dict(), tolerance=0)
    assert loaded.describe() == learner.describe()
    assert loaded.evaluate(waves.test, 5).mse == learner.evaluate(waves.test, 5).mse
    with pytest.raises(fs.FlatshotError, match="never overwritten"):
        learner.save(tmp_path / "run")


def test_a_run_holds_no_code_so_the_users_own_model_is_passed_in(tmp_path):
    model, episodes = make("tied")
    learner = fs.Learner(model, "maml")
    learner.step(episodes)
    learner.save(tmp_path / "run")
    with pytest.raises(fs.FlatshotError, match=r"model=\.\.\."):
        fs.load(tmp_path / "run")
    with pytest.raises(fs.FlatshotError, match="do not fit the model"):
        fs.load(tmp_path / "run", model=make("mlp")[0])
    assert_close(fs.load(tmp_path / "run", model=make("tied")[0])(episodes), learner(episodes))


def test_an_edited_built_in_model_is_not_rebuilt_as_the_original(tmp_path):
    learner = wave_learner()
    learner.model.relu1 = nn.GELU()
    learner.save(tmp_path / "run")
    with pytest.raises(fs.FlatshotError, match="your own model"):
        fs.load(tmp_path / "run")


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("weights.safetensors", lambda old: old[:-4] + b"1234", "cut short or altered"),
        ("run.json", lambda old: old[:50], "damaged"),
        ("run.json", lambda old: json.dumps(json.loads(old) | {"format": 99}).encode(), "upgrade flatshot"),
    ],
)
def test_a_damaged_or_newer_run_is_refused(file, damage, message, tmp_path):
    wave_learner().save(tmp_path)
    (tmp_path / file).write_bytes(damage((tmp_path / file).read_bytes()))
    with pytest.raises(fs.FlatshotError, match=message):
        fs.load(tmp_path)


X, Y = torch.zeros(2, 3, 1), torch.zeros(2, 3, dtype=torch.long)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: fs.Episodes(X, Y[:, :2], X, Y), r"support_x has shape \[2, 3, 1\]"),
        (lambda: fs.Episodes(X, Y, X[:1], Y[:1]), "2 tasks and the queries 1"),
        (lambda: fs.Episodes(X.numpy(), Y, X, Y), "must be tensors"),
        (lambda: wave_learner().backward(fs.Episodes(X, Y, X, Y, Y.bool())), "false on every example of task 0"),
        (lambda: wave_learner().backward(fs.Episodes(X, Y + 4, X, Y)), "1 outputs, too few for label 4"),
        (lambda: wave_learner().backward(fs.Episodes(X, X.repeat(1, 1, 2), X, X)), r"outputs are \[3, 1\]"),
        (lambda: wave_learner()(fs.Episodes(X, X, X, X), predict_with="co-learner"), "no co-learner"),
        (lambda: wave_learner(norm="suport"), "did you mean 'support'"),
        (lambda: wave_learner(outer_lr=-1), "outer_lr must be"),
        (lambda: wave_learner().fit(fs.datasets.load("sinusoid")), "such as data.train"),
        (lambda: fs.Learner(nn.LazyLinear(3)), "lazy"),
        (lambda: fs.Learner(nn.Linear), "an instance of nn.Module"),
        (lambda: wave_learner(loss="mse"), "loss must be a function"),
        (lambda: wave_learner(optimizer="adam"), "optimizer must be one"),
        (lambda: wave_learner(loss=nn.MSELoss(reduction="none")).backward(fs.Episodes(X, X, X, X)), "a task's mean"),
        (lambda: wave_learner().backward(fs.Episodes(X.repeat(1, 1, 2), X, X, X)), r"'model.hidden1'.*\[3, 2\]"),
        (lambda: fs.method("maml", lr=0.1), "did you mean 'inner_lr'"),
        (lambda: fs.Learner(nn.ReLU()), "no trainable parameter"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(fs.FlatshotError, match=message):
        mistake()


@pytest.mark.parametrize(
    ("loss", "metric", "expected"),
    [
        (F.binary_cross_entropy_with_logits, "accuracy", 2 / 3),
        (nn.BCEWithLogitsLoss(), "accuracy", 2 / 3),
        (lambda logits, y: (logits.sigmoid() - y).abs().mean(), "loss", 1 / 3),
    ],
)
def test_logits_are_not_scored_as_estimates_of_their_targets(loss, metric, expected):
    model, x, y = nn.Linear(1, 1, bias=False), torch.tensor([[[-50.0], [50], [50]]]), torch.tensor([[0.0, 1, 0]])
    nn.init.ones_(model.weight)
    result = fs.Learner(model, fs.method("maml", inner_steps=0), loss=loss).evaluate(fs.Episodes(x, y, x, y))
    assert (result.metric, result.mean) == (metric, pytest.approx(expected))
    assert str(result).startswith(metric)


def test_a_distributions_parameters_are_scored_by_their_loss_and_soft_labels_by_accuracy():
    def gaussian(outputs, y):
        return ((outputs[:, :1] - y).square() * outputs[:, 1:].exp() - outputs[:, 1:]).mean()

    x, plain = torch.randn(2, 5, 2), {"method": fs.method("maml", inner_steps=0), "engine": fs.Engine("plain")}
    model = nn.Linear(2, 2, bias=False)
    nn.init.eye_(model.weight)
    result = fs.Learner(model, loss=gaussian, **plain).evaluate(fs.Episodes(x, x[..., :1], x, x[..., :1]))
    assert (result.metric, result.mean) == ("loss", pytest.approx(-float(x[..., 1].mean())))
    soft = fs.Episodes(x, x.softmax(2), x, x.softmax(2))
    assert fs.Learner(model, loss=F.cross_entropy, **plain).evaluate(soft).accuracy == 1
