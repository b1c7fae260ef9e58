"""Properties that hold for any episode size, config or small model. The examples are the same in every run."""

import json
import typing

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from zoo import WIDTH, Net, assert_close, episodes_of, gradient_of, linear, vectors

import flatshot as fs
from flatshot.experiments.config import SETTINGS, to_json
from flatshot.experiments.settings import gather, to_toml

repeatable = settings(derandomize=True, database=None, deadline=None, max_examples=30)
seeds = st.integers(0, 2**40)


@repeatable
@given(
    st.integers(2, 4),
    st.integers(1, 3),
    st.integers(1, 3),
    st.lists(st.integers(6, 12), min_size=12, max_size=20),
    seeds,
)
def test_support_and_queries_are_disjoint_and_so_are_the_splits(ways, shots, queries, sizes, seed):
    classes = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    numbers = torch.arange(len(classes))[:, None]
    data, seen = fs.datasets.from_arrays(numbers, classes, ways=ways, shots=shots, queries=queries, split_seed=seed), []
    for tasks in (data.train, data.val, data.test):
        episodes = tasks.sample(5, seed=seed)
        drawn = torch.cat([episodes.support_x, episodes.query_x], dim=1)[..., 0].long()
        labels = torch.cat([episodes.support_y, episodes.query_y], dim=1)
        for own, own_labels in zip(drawn, labels, strict=True):
            assert len(own.unique()) == ways * (shots + queries)
            assert (
                len(set(zip(classes[own].tolist(), own_labels.tolist(), strict=True)))
                == len(classes[own].unique())
                == ways
            )
        assert torch.equal(tasks.sample(1, seed=seed, first=3).query_x[0], episodes.query_x[3])
        seen.append(set(classes[drawn].flatten().tolist()))
    assert len(set().union(*seen)) == sum(map(len, seen))


def values_of(annotation):
    kinds = {int: st.integers(0, 2**40), float: st.floats(0, 1e9), bool: st.booleans()}
    return next((kinds[kind] for kind in (annotation, *typing.get_args(annotation)) if kind in kinds), st.text())


VALUES = {name: values_of(each.annotation) for name, each in SETTINGS.items() if name not in ("imports", "model")}


@repeatable
@given(st.fixed_dictionaries({}, optional=VALUES))
def test_a_config_comes_back_as_it_was_written(tmp_path_factory, values):
    written, folder = gather(values), tmp_path_factory.mktemp("config")
    (folder / "config.toml").write_bytes(to_toml(written).encode())
    (folder / "run.json").write_text(json.dumps({"settings": to_json(written)}))
    assert gather({}, folder / "config.toml") == gather({}, folder / "run.json") == written == values


LAYERS = [linear, nn.Tanh, nn.GELU, nn.Dropout, lambda: nn.BatchNorm1d(WIDTH), lambda: nn.LayerNorm(WIDTH), nn.PReLU]


@settings(repeatable, max_examples=6)
@given(
    st.lists(st.sampled_from(LAYERS), min_size=2, max_size=4),
    st.sampled_from(["dgs-maml", "cml", "boil", "fomaml"]),
    st.sampled_from(["support", "transductive", "running"]),
    st.integers(3, 5),
)
def test_chunked_batched_and_looped_agree(layers, name, norm, tasks):
    model, episodes = Net(linear(), *(layer() for layer in layers)).double(), episodes_of(vectors, tasks)
    looped, *others = (
        gradient_of(fs.Learner(model, fs.method(name, inner_steps=2), norm=norm, engine=engine), episodes)
        for engine in (fs.Engine("plain"), fs.Engine(), fs.Engine(chunk=tasks - 1))
    )
    assert_close(others, [looped, looped])
