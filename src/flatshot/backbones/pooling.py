"""From a network's last tokens to one vector for each input. Each takes the tokens and a text's attention mask."""

from collections.abc import Iterable

from torch import Tensor, nn


class ClassToken(nn.Module):
    def forward(self, tokens: Tensor, mask: Tensor | None = None) -> Tensor:
        return tokens[:, 0]


class Mean(nn.Module):
    """Of a text's own tokens, an image's patches, or the places of a convolutional map."""

    def forward(self, tokens: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is not None:
            return (tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return tokens.mean(1 if tokens.ndim == 3 else (2, 3))


class Pooler(nn.Module):
    """A transformers model's own `pooler`, and a two-tower model's `projection` after it."""

    def __init__(self, pooler: nn.Module, projection: nn.Module) -> None:
        super().__init__()
        self.pooler, self.projection = pooler, projection

    def forward(self, tokens: Tensor, mask: Tensor | None = None) -> Tensor:
        vectors: Tensor = self.projection(self.pooler(tokens))
        return vectors


class SentenceModules(nn.Module):
    """What follows the transformer in a sentence-transformers model."""

    def __init__(self, steps: Iterable[nn.Module], width: int | None) -> None:
        super().__init__()
        self.steps, self.width = nn.Sequential(*steps), width

    def forward(self, tokens: Tensor, mask: Tensor | None = None) -> Tensor:
        features = {"token_embeddings": tokens} | ({} if mask is None else {"attention_mask": mask})
        vectors: Tensor = self.steps(features)["sentence_embedding"]
        return vectors[:, : self.width]
