"""Data is known by its content."""

import numpy as np
import torch

from flatshot.datasets.identity import digest_of, without_copies


def test_a_digest_depends_on_content_alone():
    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    same = [values, np.asfortranarray(values), torch.from_numpy(values), torch.tensor(values.T.copy()).T]
    assert len({digest_of(each) for each in same}) == 1
    assert digest_of({"a": 1, "b": [values]}) == digest_of({"b": [same[2]], "a": np.int64(1)})

    others = [
        *((each,) for each in (values, values.reshape(3, 2), values.view(np.int32), values + 1, values[:0])),
        *((each,) for each in (torch.tensor(1.0), torch.tensor(1.0).bfloat16(), torch.tensor([True]), b"ab", 1, "1")),
        *(("ab", "c"), ("a", "bc"), (np.array(["ab", "c"], object),)),
    ]
    assert len({digest_of(*parts) for parts in others}) == len(others)


def test_only_the_first_of_equal_examples_is_kept():
    members = {"a": torch.tensor([0, 1, 2]), "b": torch.tensor([3, 4]), "c": torch.tensor([5])}
    kept, left_out = without_copies(members, ["x", "y", "x", "y", "z", "z"])
    assert {name: numbers.tolist() for name, numbers in kept.items()} == {"a": [0, 1], "b": [4]}
    assert left_out == 3
