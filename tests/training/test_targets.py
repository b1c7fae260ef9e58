"""What a target means is decided once, and the loss, the score and the predictor agree on it."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from zoo import WAYS, WIDTH, Apply, assert_close, episodes_of, gradient_of, linear, vectors

import flatshot as fs

STILL = fs.method("maml", inner_steps=0)


def echo(**options):
    """A learner whose outputs are its inputs."""
    model = Apply(lambda x: x * model.gain)
    model.gain = nn.Parameter(torch.ones((), dtype=torch.float64))
    return fs.Learner(model, STILL, engine=fs.Engine("plain"), **options)


def both(x, y, mask=None):
    return fs.Episodes(x, y, x, y, mask, mask)


def logits(y, classes):
    return 40.0 * F.one_hot(y.clamp(0, classes - 1), classes).double()


def tags_last(outputs, y):
    return F.cross_entropy(outputs.flatten(0, -2), y.flatten())


def own_binary(outputs, y):
    return F.binary_cross_entropy_with_logits(outputs.reshape(y.shape), y.double())


def gaussian(outputs, y):
    return ((outputs[:, :1] - y).square() * outputs[:, 1:].exp() - outputs[:, 1:]).mean()


def signs(y, _):
    return 80.0 * y - 40


# A loss, and the perfect outputs for labels among so many classes.
FORMS = {
    "default": (None, logits),
    "default, classes second": (None, lambda y, classes: logits(y, classes).movedim(-1, 2)),
    "cross-entropy": (F.cross_entropy, lambda y, classes: logits(y, classes).movedim(-1, 2)),
    "nll": (nn.NLLLoss(), lambda y, classes: logits(y, classes).log_softmax(-1).movedim(-1, 2)),
    "own, classes last": (tags_last, logits),
    "own, classes second": (lambda o, y: F.cross_entropy(o, y), lambda y, classes: logits(y, classes).movedim(-1, 2)),
    "logit": (nn.BCEWithLogitsLoss(), signs),
    "logit in a column": (F.binary_cross_entropy_with_logits, lambda y, _: signs(y, _)[..., None]),
    "probability": (F.binary_cross_entropy, lambda y, _: 0.1 + 0.8 * y),
    "own logit": (own_binary, signs),
    "default logit": (None, lambda y, _: signs(y, _)[..., None]),
    "counts": (F.l1_loss, lambda y, _: y),
}


@settings(derandomize=True, database=None, deadline=None, max_examples=250)
@given(
    st.sampled_from(list(FORMS)),
    st.integers(2, 4),
    st.lists(st.integers(1, 4), max_size=2),
    st.integers(2, 5),
    st.sampled_from([None, "accuracy"]),
    st.booleans(),
    st.booleans(),
    st.integers(0, 99),
)
def test_a_perfect_model_gets_a_perfect_score_or_a_refusal(form, classes, shape, count, metric, ignores, masks, seed):
    torch.manual_seed(seed)
    loss, perfect = FORMS[form]
    has_classes = "logit" not in form and form not in ("probability", "counts")
    y = torch.randint(classes if has_classes or form == "counts" else 2, (2, count, *shape))
    x, mask = perfect(y, classes).double(), torch.arange(count).expand(2, -1) < count - 1 if masks else None
    if ignores and has_classes:
        y[:, 1::2] = -100
    if masks:
        x[:, -1] = torch.nan
    try:
        result = echo(loss=loss, metric=metric).evaluate(both(x, y, mask))
    except fs.FlatshotError:
        is_ambiguous = form.startswith("default") and bool(shape)
        assert is_ambiguous or form == "default logit" or (metric and form in ("own logit", "counts"))
    else:
        assert result.mean == pytest.approx(float(result.metric == "accuracy"), abs=1e-9)


@pytest.mark.parametrize(
    ("loss", "ignored"),
    [
        (None, -100),
        (nn.CrossEntropyLoss(ignore_index=255), 255),
        (functools.partial(F.cross_entropy, ignore_index=0), 0),
        (lambda outputs, y: F.cross_entropy(outputs, y, ignore_index=0), 0),
    ],
)
def test_ignored_labels_count_for_nothing(loss, ignored):
    y = torch.tensor([[1, ignored, 2, ignored, 1]])
    x = logits(torch.tensor([[1, 1, 2, 2, 2]]), 3)
    assert echo(loss=loss, metric="accuracy").evaluate(both(x, y)).accuracy == pytest.approx(2 / 3)


@pytest.mark.parametrize(
    "loss", [None, F.cross_entropy, nn.CrossEntropyLoss(torch.tensor([1.0, 2, 5]).double(), label_smoothing=0.1)]
)
def test_a_mask_changes_a_loss_with_ignored_labels_only_by_what_it_hides(loss):
    x, y = torch.randn(2, 6, 3).double(), torch.tensor([0, -100, 2, -100, 1, 1]).expand(2, -1)
    for real in (6, 4):
        expected = sum((loss or F.cross_entropy)(each[:real], y[0, :real]) for each in x) / 2
        assert_close(echo(loss=loss).outer_loss(both(x, y, torch.arange(6).expand(2, -1) < real)), expected)


def test_a_tagger_as_long_as_it_has_classes_is_read_as_its_loss_reads_it():
    y = torch.randint(3, (2, 6, 3))
    episodes = both(logits(y, 3), y)
    assert echo(loss=tags_last).evaluate(episodes).metric == "loss"
    assert echo(loss=tags_last).evaluate(episodes, metric="accuracy").accuracy == 1
    with pytest.raises(fs.FlatshotError, match="second or last"):
        echo().evaluate(episodes)


def test_under_an_unknown_loss_the_score_is_that_loss_or_the_users_function():
    y = torch.tensor([[0, 1, 1, 0]])
    learner, episodes = echo(loss=own_binary), both(torch.tensor([[-1.0, 1, 1, 1]]), y)
    result = learner.evaluate(episodes)
    assert (result.metric, result.mean) == ("loss", pytest.approx(float(own_binary(episodes.query_x.double(), y))))
    assert learner.evaluate(episodes, metric=lambda outputs, y: ((outputs > 0) == y).double().mean()).mean == 0.75
    with pytest.raises(fs.FlatshotError, match="function as its metric"):
        learner.evaluate(episodes, metric="accuracy")


def test_spare_outputs_are_left_out_for_tasks_and_episodes_alike():
    data = fs.datasets.from_arrays(torch.randn(90, 4), torch.arange(90) // 10, ways=3, queries=5)
    model = nn.Linear(4, 7)
    model.bias.data[3:] = 50
    learner = fs.Learner(model, STILL, engine=fs.Engine("plain"))
    episodes = data.test.sample(6)
    expected = (model(episodes.query_x)[..., :3].argmax(2) == episodes.query_y).double().mean(1)
    assert_close([learner.evaluate(data.test, 6).scores, learner.evaluate(episodes).scores], [expected, expected])


def test_outputs_are_spare_only_if_the_first_episodes_left_them_so():
    def accuracy(first_classes):
        learner, first = echo(), torch.arange(first_classes)[None]
        learner.backward(both(logits(first, 4), first))
        y = torch.tensor([[0, 1]])
        return learner.evaluate(both(logits(y, 4) + 2 * logits(y * 0 + 3, 4), y)).accuracy

    assert (accuracy(2), accuracy(4)) == (1, 0)


def test_a_learner_trained_on_more_ways_scores_fewer_alike_from_tasks_and_episodes():
    data = fs.datasets.from_arrays(torch.randn(120, 4), torch.arange(120) // 10, ways=4, queries=5)
    learner, fewer = fs.Learner(nn.Linear(4, 4), STILL, engine=fs.Engine("plain")), data.test.resized(1, 5, ways=2)
    learner.step(data.train.sample(2))
    drawn = fewer.sample(6)
    for episodes in (drawn, fs.Episodes(*drawn.support[:2], *drawn.query[:2])):
        assert_close(learner.evaluate(episodes).scores, learner.evaluate(fewer, 6).scores)


def test_the_label_that_is_ignored_is_the_one_that_the_loss_ignores_now():
    loss, y = nn.CrossEntropyLoss(ignore_index=2), torch.tensor([[0, 1, 2, 2]])
    learner, episodes = echo(loss=loss), both(logits(y.clamp(max=1), 3), y)
    assert learner.evaluate(episodes).accuracy == 1
    loss.ignore_index = -100
    assert learner.evaluate(episodes).accuracy == 0.5


def test_values_after_classes_are_refused_under_the_default_loss():
    learner, y = echo(), torch.tensor([[0, 1]])
    learner.backward(both(x := logits(y, 2), y))
    with pytest.raises(fs.FlatshotError, match="first targets were classes"):
        learner.backward(both(x, x))


@pytest.mark.parametrize(
    "loss",
    [
        lambda outputs, y: (outputs - y).square().mean(),
        lambda outputs, y: (outputs - y[:, None]).square().mean(),
        lambda outputs, y: (outputs[:, 0] - y).square().mean(),
        lambda outputs, y: ((outputs - y) * y.log().exp() / y).square().mean(),
        lambda outputs, y: F.mse_loss(outputs, y.double()),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float64, torch.int64])
@pytest.mark.parametrize("shots", [1, 6])
def test_the_users_own_loss_pairs_each_output_with_its_target_however_it_is_written(loss, dtype, shots):
    x, y = torch.randn(1, 6, 1).double(), torch.randint(1, 9, (1, 6)).to(dtype)
    learner, episodes = echo(loss=loss), fs.Episodes(x[:, :shots], y[:, :shots], x, y)
    assert_close(learner.outer_loss(episodes), (x[..., 0] - y).square().mean(), tolerance=1e-5)
    np.testing.assert_allclose(learner.adapt(x[0], y[0]).predict(x[0]), x[0, :, 0], strict=True)


def test_a_model_that_ends_in_a_softmax_does_not_get_a_second_one():
    chances = torch.tensor([[0.7, 0.2, 0.1], [0.1, 0.8, 0.1], [0.3, 0.1, 0.6]]).double()
    predictor = echo(loss=lambda outputs, y: F.nll_loss(outputs.log(), y)).adapt(chances, list("abc"))
    np.testing.assert_allclose(predictor.predict_proba(chances), chances, atol=1e-7)


def test_examples_may_have_distributions_over_the_classes():
    x = torch.randn(4, 3).double()
    predictor = echo(loss=F.cross_entropy).adapt(x, x.softmax(1))
    assert predictor.predict(x).tolist() == x.argmax(1).tolist()


def test_binary_targets_may_come_in_a_column():
    x = torch.tensor([[-2.0], [3.0]]).double()
    assert echo(loss=nn.BCEWithLogitsLoss()).adapt(x, (x > 0).double()).predict(x).tolist() == [0, 1]


def test_the_co_learner_goes_through_what_is_done_in_place_after_the_head():
    model, episodes = HeadFirst(lambda x: x / 0.3).double(), episodes_of(vectors)
    learner = fs.Learner(model, "cml", head="head", engine=fs.Engine("plain"))
    expected = gradient_of(learner, episodes)
    model.after = lambda x: x.div_(0.3)
    assert_close(gradient_of(learner, episodes), expected)


def test_classes_that_tasks_share_are_all_possible_though_a_task_lacks_some():
    learner = echo()
    learner.backward(both(logits(y := torch.tensor([[0, 2, 2], [1, 1, 0]]), 3), y))
    assert learner.evaluate(both(logits(torch.tensor([[0, 2]]), 3), torch.tensor([[0, 1]]))).accuracy == 0.5
    predictor = learner.adapt(logits(y[0], 3), y[0])
    assert predictor.predict(logits(torch.arange(3), 3)).tolist() == predictor.classes == [0, 1, 2]


def test_a_label_of_the_users_own_episodes_keeps_its_output():
    learner, y = echo(), torch.arange(3)
    learner.backward(both(logits(y, 3)[None], y[None]))
    assert learner.adapt(logits(y[1:], 3), y[1:]).predict(logits(y[1:], 3)).tolist() == [1, 2]


@pytest.mark.parametrize("trained", [False, True])
def test_a_gaussian_regressor_stays_one_in_its_predictor_and_its_run(trained, tmp_path):
    def build():
        return nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 2))

    waves = fs.datasets.load("sinusoid")
    learner, task = fs.Learner(build(), fs.method("maml", inner_lr=0.001), loss=gaussian), waves.test.sample(1)
    if trained:
        learner.fit(waves.train, 1)
    learner.save(tmp_path / "run")
    predictor = fs.load(tmp_path / "run", model=build(), loss=gaussian).adapt(
        task.support_x[0], task.support_y[0, :, 0 if trained else slice(1)]
    )
    assert predictor.classes is None
    np.testing.assert_allclose(predictor.predict(task.query_x[0]), learner(task)[0], atol=1e-5)


@pytest.mark.parametrize("labels", [[0, 1], [0.0, 1.0], [False, True], ["no", "yes"]])
def test_one_logit_predicts_two_classes(labels, tmp_path):
    x = torch.tensor([[-2.0], [3.0]]).double()
    echo(loss=nn.BCEWithLogitsLoss()).adapt(x, labels).save(tmp_path / "saved")
    predictor = fs.load_predictor(tmp_path / "saved", model=echo().model)
    assert predictor.predict(x).tolist() == labels
    np.testing.assert_allclose(predictor.predict_proba(x)[:, 1], x[:, 0].sigmoid())


def test_a_classifier_under_the_users_own_loss_still_predicts_classes():
    def focal(outputs, y):
        losses = F.cross_entropy(outputs, y, reduction="none")
        return ((1 - (-losses).exp()) ** 2 * losses).mean()

    x = logits(torch.arange(3), 3)
    assert echo(loss=focal).adapt(x, list("abc")).predict(x).tolist() == list("abc")


def test_the_kind_of_targets_is_kept_in_the_run_and_a_mistake_does_not_fix_it(tmp_path):
    learner, x = fs.Learner(fs.models.mlp(), "maml"), torch.randn(1, 4, 1)
    with pytest.raises(fs.FlatshotError, match="one logit needs"):
        learner.step(both(x, torch.tensor([[0, 1, 1, 0]])))
    learner.step(both(x, x))
    learner.save(tmp_path / "run")
    assert fs.load(tmp_path / "run").evaluate(both(x, torch.tensor([[0, 1, 1, 0]]))).metric == "mse"


def encoder(*last):
    return nn.Sequential(linear(), nn.Tanh(), nn.Linear(WIDTH, 6), *last).double()


@pytest.mark.parametrize(
    ("last", "head"), [(nn.LayerNorm(6), None), (nn.ReLU(), None), (Apply(F.normalize), None), (nn.Identity(), False)]
)
def test_protonet_compares_the_outputs_of_an_encoder(last, head, tmp_path):
    model, episodes = encoder(last), episodes_of(vectors, 1, shots=1)
    support = model(episodes.support_x[0])[episodes.support_y[0].argsort()]
    expected = -torch.cdist(model(episodes.query_x[0]), support).square()
    learner = fs.Learner(model, "protonet", head=head, engine=fs.Engine("plain"))
    assert_close(learner(episodes)[0], expected)
    learner.save(tmp_path / "run")
    assert_close(fs.load(tmp_path / "run", model=model)(episodes)[0], expected)


def test_a_last_linear_layer_that_may_be_an_embedding_or_a_classifier_is_asked_about():
    with pytest.raises(fs.FlatshotError, match=r"head=False.*head='2'"):
        fs.Learner(encoder(), "protonet").step(episodes_of(vectors))


@pytest.mark.parametrize("method", ["anil", "boil", "proto-maml", "cml"])
def test_a_method_that_needs_a_head_asks_for_one(method):
    with pytest.raises(fs.FlatshotError, match="head="):
        fs.Learner(encoder(nn.LayerNorm(6)), method).step(episodes_of(vectors))


class HeadFirst(nn.Module):
    def __init__(self, after):
        super().__init__()
        self.head, self.body, self.after = nn.Linear(WIDTH, WAYS), linear(), after

    def forward(self, x):
        return self.after(self.head(self.body(x).tanh()))


@pytest.mark.parametrize("after", [lambda x: x, lambda x: x.log_softmax(1), lambda x: x / 0.1, torch.tanh])
def test_the_head_is_found_wherever_it_was_declared(after):
    model, episodes = HeadFirst(after).double(), episodes_of(vectors)
    found, named = (fs.Learner(model, "anil", head=head, engine=fs.Engine("plain")) for head in (None, "head"))
    assert_close(gradient_of(found, episodes), gradient_of(named, episodes))


@pytest.mark.parametrize("loss", [None, lambda outputs, y: F.cross_entropy(outputs.logits, y)])
@pytest.mark.parametrize("method", ["maml", "cml"])
def test_a_hugging_face_classifier_trains_as_it_is(loss, method):
    from transformers import BertConfig, BertForSequenceClassification

    class Unwrapped(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, input_ids):
            return self.inner(input_ids).logits

    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4}
    model = BertForSequenceClassification(BertConfig(vocab_size=9, **sizes)).double()
    x, y, mask = torch.randint(1, 9, (1, 4, 3)), torch.tensor([[0, 1, 0, 1]]), torch.tensor([[True, True, True, False]])
    episodes, method = both({"input_ids": x}, y, mask), fs.method(method, inner_steps=1)
    whole, unwrapped = (
        fs.Learner(model, method, loss=loss),
        fs.Learner(Unwrapped(model), method, engine=fs.Engine("plain")),
    )
    assert_close(gradient_of(whole, episodes), gradient_of(unwrapped, episodes))
    assert_close(whole.evaluate(episodes, metric="loss").scores, unwrapped.evaluate(episodes, metric="loss").scores)
