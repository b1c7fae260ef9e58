"""What the engine can compute from one task's objective, in ordinary autograd."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from flatshot.engine.weights import Weights

Derivative = Callable[..., Sequence[Tensor]]
"""`(result, weights, *cotangent)` to the tensors wanted."""


def value(result: Tensor, weights: Weights) -> Sequence[Tensor]:
    return (result,)


def gradient(result: Tensor, weights: Weights) -> Sequence[Tensor]:
    return differentiate(result, [weights.adapted])


def value_and_gradients(result: Tensor, weights: Weights) -> Sequence[Tensor]:
    return result, *differentiate(result, weights)


def vector_jacobian(result: Tensor, weights: Weights, vector: Tensor) -> Sequence[Tensor]:
    return differentiate(result, weights, vector)


def hessian_vector(result: Tensor, weights: Weights, vector: Tensor) -> Sequence[Tensor]:
    return gradient_and_hessian_vector(result, weights, vector)[1:]


def gradient_and_hessian_vector(result: Tensor, weights: Weights, vector: Tensor) -> Sequence[Tensor]:
    (first,) = differentiate(result, [weights.adapted], create_graph=True)
    return first, *differentiate(first, weights, vector)


def differentiate(
    output: Tensor, inputs: Sequence[Tensor], vector: Tensor | None = None, *, create_graph: bool = False
) -> Sequence[Tensor]:
    """`torch.autograd.grad`, with zeros for inputs that the output does not depend on."""
    if not output.requires_grad:
        return [torch.zeros_like(tensor) for tensor in inputs]
    return torch.autograd.grad(output, inputs, vector, create_graph=create_graph, materialize_grads=True)
