import numpy as np
import torch
from sklearn.feature_extraction.text import HashingVectorizer

from flatshot.datasets.tables.ngrams import Ngrams


def test_the_features_are_scikit_learns():
    """Stored runs were trained on those."""
    random, letters = np.random.default_rng(0), [*"abcABC  \t\n\xa0\x00éßİΣ日本語😀\U00020000'"]
    texts = ["", " ", "a", *("".join(letters[n] for n in random.integers(22, size=size % 70)) for size in range(600))]
    hashing = HashingVectorizer(analyzer="char_wb", ngram_range=(2, 5), n_features=Ngrams.WIDTH, binary=True)
    numbers = torch.randperm(len(texts)).view(3, -1)
    assert Ngrams(texts)[numbers].equal(torch.tensor(hashing.transform(texts).toarray()).float()[numbers])
    assert not Ngrams([""])[torch.tensor([0])].any()
