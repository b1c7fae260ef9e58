import shutil
from types import SimpleNamespace

import pytest
import torch

from flatshot.core.errors import FlatshotError
from flatshot.datasets.cache import cache_folder
from flatshot.datasets.feature_store import FeatureStore

FEATURES, ORDER = torch.arange(24.0).view(4, 3, 2), torch.tensor([2, 0, 3, 1])


def stored(features, key="key"):
    return FeatureStore(key, ORDER, (3, 2), features)[torch.arange(4)]


def test_features_are_computed_once_and_found_by_number():
    assert torch.equal(stored(FEATURES[ORDER]), FEATURES)
    assert torch.equal(stored(-FEATURES[ORDER]), FEATURES)
    assert torch.equal(stored(-FEATURES[ORDER], "another"), -FEATURES)


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda kept: kept[:-16], lambda kept: kept[:-4] + bytes(4), lambda kept: kept.replace(b"}", b" ")],
    ids=["emptied", "cut short", "altered", "header altered"],
)
def test_a_damaged_file_is_computed_again(damage):
    stored(FEATURES[ORDER])
    [path] = cache_folder().rglob("*.npy")
    path.write_bytes(damage(path.read_bytes()))
    assert torch.equal(stored(-FEATURES[ORDER]), -FEATURES)
    assert len(list(cache_folder().rglob("*.npy"))) == 1


def test_an_interruption_leaves_nothing_half_written():
    def interrupted():
        yield FEATURES[0]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        stored(interrupted())
    assert not list(cache_folder().rglob("key.*"))


def test_features_that_cannot_fit_are_refused_as_features(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=FEATURES.nbytes - 1))
    with pytest.raises(FlatshotError, match=r"the features need .* set FLATSHOT_CACHE"):
        stored(FEATURES)


def test_a_cache_that_cannot_be_written_names_the_setting():
    cache_folder().touch()
    with pytest.raises(FlatshotError, match=r"cannot write the features .* set FLATSHOT_CACHE"):
        stored(FEATURES)
