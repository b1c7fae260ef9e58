"""Episodes that a source vouches for are not checked again, until their labels or masks change."""

import dataclasses

import pytest
import torch

import flatshot as fs


def test_the_ways_are_counted_again_once_the_labels_change():
    episodes = fs.datasets.from_arrays(
        torch.rand(90, 2), torch.arange(90) % 9, ways=3, shots=2, queries=2
    ).train.sample(2)
    assert episodes[:1].count_ways() == 3
    assert dataclasses.replace(episodes, support_y=episodes.support_y % 2).count_ways() == 2
    first = episodes[:1]
    episodes.support_y.add_(1)
    assert first.count_ways() == episodes.to("cpu").count_ways() == 4


def test_a_mask_that_is_emptied_is_refused():
    episodes = fs.datasets.from_arrays(torch.rand(90, 3), torch.rand(90), groups=torch.arange(90) % 6).train.sample(2)
    episodes.query_mask[1] = False
    with pytest.raises(fs.FlatshotError, match="query_mask is false on every example of task 1"):
        episodes.require_real_examples()
