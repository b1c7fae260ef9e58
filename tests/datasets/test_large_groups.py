import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from torch.utils._python_dispatch import TorchDispatchMode

import flatshot as fs
from flatshot.core import prng

RELEASED = [[16, 19, 6, 10], [1011, 1410, 4645, 5779]]
"""What the first release drew, and so what its stored runs were tested on."""


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("kind", ["groups", "timed groups", "classes"])
def test_an_episode_costs_its_own_size(kind):
    names = np.concatenate([np.repeat(np.arange(1, 15), 30), np.zeros(200_000, int)])
    x = np.arange(len(names), dtype=float)[:, None]
    if kind == "classes":
        data = fs.datasets.from_arrays(x, names)
    else:
        data = fs.datasets.from_arrays(x, x[:, 0], groups=names, times=x[:, 0] if kind == "timed groups" else None)
    tasks = next(tasks for tasks in (data.train, data.val, data.test) if "0" in tasks.classes)
    with LargestTensor() as largest:
        episodes = tasks.sample(50)
    assert largest.size <= 50 * 5 * 30
    rows = torch.cat([episodes.support_x, episodes.query_x], 1)[..., 0]
    assert rows.max() > 150_000
    for number in torch.where(rows.amax(1) > 1000)[0].tolist():
        assert torch.equal(tasks.sample(1, first=number).support_x[0], episodes.support_x[number])
        known = episodes.support_x[number]
        assert len(known.unique()) == len(known)


def test_ordinary_draws_stay_the_same_beside_a_large_one():
    keys, sizes = prng.derive(7, torch.arange(3)), torch.tensor([20, 10_000, 200_000])
    assert prng.choose(keys, 4, 200_000, sizes)[:2].tolist() == RELEASED
    assert prng.choose(keys[:2], 4, 10_000, sizes[:2]).tolist() == RELEASED


def test_draws_in_turn_are_distinct_and_every_order_is_as_likely(monkeypatch):
    monkeypatch.setattr(prng, "_MOST_RANKED", 2)
    orders, counts = prng.choose(prng.derive(0, torch.arange(6000)), 3, 5).unique(dim=0, return_counts=True)
    assert len(orders) == 5 * 4 * 3
    assert all(len(set(order) & set(range(5))) == 3 for order in orders.tolist())
    assert chisquare(counts).pvalue > 0.01
