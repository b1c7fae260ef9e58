"""Replays a fixed sequence of GPU kernels with one launch."""

from collections.abc import Callable

import torch

from flatshot.core.episodes import Nested, map_tensors, tensors_in


class CudaGraph:
    """`function` of nested tensors, captured at the shapes of `inputs`. It must not read any other changing tensor."""

    def __init__(self, function: Callable[[Nested], Nested], inputs: Nested) -> None:
        inputs = map_tensors(lambda tensor: tensor.detach().clone(), inputs)
        self._inputs = tensors_in(inputs)
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self._inputs[0].device):
            # Libraries allocate their workspaces on a stream's first use, which a capture does not allow.
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                function(inputs)
            with torch.cuda.graph(self._graph, stream=stream):
                self._outputs = function(inputs)

    @torch.no_grad()
    def __call__(self, inputs: Nested) -> Nested:
        torch._foreach_copy_(self._inputs, tensors_in(inputs))
        self._graph.replay()
        return map_tensors(torch.clone, self._outputs)
