import json
import math

import pytest
import torch

from flatshot import datasets
from flatshot.core.errors import FlatshotError


def tensors(episodes):
    return [episodes.support_x, episodes.support_y, episodes.query_x, episodes.query_y]


def same(first, second):
    return all(map(torch.equal, tensors(first), tensors(second)))


@pytest.mark.parametrize("name", ["digits", "sinusoid"])
def test_an_episode_depends_only_on_the_seed_and_its_number(name):
    tasks = datasets.load(name).train
    batch = tasks.sample(6, seed=3)
    torch.manual_seed(1)
    assert same(batch[4:5], tasks.sample(1, seed=3, first=4))
    assert not same(batch, tasks.sample(6, seed=4))


@pytest.mark.parametrize("name", ["digits", "sinusoid"])
@pytest.mark.parametrize("options", [{}, {"shots": 3, "queries": 2}, {"test_queries": 7}])
def test_the_origin_rebuilds_the_splits_after_a_trip_through_json(name, options):
    data = datasets.load(name, **options)
    again = datasets.load(data.test.origin.source, **json.loads(json.dumps(data.test.origin.options)))
    for split in ("train", "val", "test"):
        assert getattr(again, split).origin == data.train.origin
        assert same(getattr(data, split).sample(2), getattr(again, split).sample(2))


@pytest.mark.parametrize("name", ["digits", "sinusoid"])
def test_drawing_never_reads_a_value_back_from_the_device(name):
    # Meta tensors have no values, so any read of one raises.
    episodes = datasets.load(name).train.to("meta").sample(3)
    assert all(tensor.is_meta for tensor in tensors(episodes))


@pytest.mark.parametrize("name", ["digits", "sinusoid"])
def test_the_catalogue_gives_the_defaults_that_load_uses(name):
    origin = datasets.load(name).train.origin
    assert origin.options == datasets.BENCHMARKS[name].defaults | {"split_seed": 0}
    assert origin.inputs["kind"] == datasets.BENCHMARKS[name].kind


def test_sinusoid_tasks_are_sine_waves_in_the_published_ranges():
    episodes = datasets.load("sinusoid").test.sample(2000)
    x = torch.cat([episodes.support_x, episodes.query_x], 1).double()
    y = torch.cat([episodes.support_y, episodes.query_y], 1).double()
    basis = torch.cat([x.sin(), -x.cos()], 2)
    fit = torch.linalg.lstsq(basis, y).solution
    amplitude, phase = fit.norm(dim=1), torch.atan2(fit[:, 1], fit[:, 0])
    assert torch.allclose(basis @ fit, y, atol=1e-4)
    for values, low, high in [(x, -5, 5), (amplitude, 0.1, 5), (phase, 0, math.pi)]:
        assert [values.min(), values.max()] == pytest.approx([low, high], abs=0.02)


@pytest.mark.parametrize(("options", "queries"), [({}, [10, 100, 100]), ({"queries": 4}, [4, 4, 4])])
def test_sinusoid_is_tested_on_more_queries_unless_told(options, queries):
    data = datasets.load("sinusoid", **options)
    episodes = [tasks.sample(1) for tasks in (data.train, data.val, data.test)]
    assert [each.query_x.shape for each in episodes] == [(1, count, 1) for count in queries]
    assert not torch.equal(episodes[1].support_x, episodes[2].support_x)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("omniglott", {}, "unknown data set 'omniglott'; did you mean 'omniglot'"),
        ("no/such/folder", {}, "no/such/folder is not a folder"),
        (__file__, {}, "is not a folder"),
        ("", {}, "unknown data set ''"),
        ("digits", {"ways": 17}, "17 ways need 17 classes, but the val split has 16"),
        ("digits", {"ways": 1}, "ways must be a whole number of at least 2"),
        ("digits", {"shots": 20}, r"class '\d\d' has 28 examples but needs 35"),
        ("digits", {"queries": 2.5}, "queries must be a whole number"),
        ("digits", {"image_size": 32}, "image_size is an option for a folder"),
        ("sinusoid", {"ways": 5}, "regression"),
        ("sinusoid", {"shots": 0}, "shots must be a whole number of at least 1"),
    ],
)
def test_bad_input_is_refused_with_its_cause(source, options, message):
    with pytest.raises(FlatshotError, match=message):
        datasets.load(source, **options)
