"""Running an update as a CUDA graph: one launch, in place of one for each kernel."""

import gc
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from rlpolicy.garbage import gc_paused


def as_cuda_graph(step: Callable[..., Any], graph: torch.fx.GraphModule, device: torch.device) -> "CudaGraphExecutor":
    """An executor for `step`, which is Dynamo's `graph` or what was compiled from it."""
    return CudaGraphExecutor(step, device, capturable=not _has_cpu_values(graph))


def _has_cpu_values(graph: torch.fx.GraphModule) -> bool:
    """Whether the graph has a tensor on the CPU or a changing Python number, whose value a capture would freeze."""
    graphs = [module.graph for module in graph.modules() if isinstance(module, torch.fx.GraphModule)]
    values = tree_leaves([node.meta.get("example_value") for each in graphs for node in each.nodes])
    return any(not x.is_cuda if isinstance(x, Tensor) else isinstance(x, torch.SymInt) for x in values)


def as_new_leaf(value: Any) -> Any:
    """A weight's memory without its node in autograd.

    DDP keeps each weight's node alive. That belongs to the stream on which it was made, and so would spoil a capture.
    """
    return value.detach().requires_grad_() if isinstance(value, Tensor) and value.requires_grad else value


class CudaGraphExecutor:
    """Runs `step(*inputs)` as a CUDA graph if it can be one, and otherwise as it is, with a warning.

    A CUDA graph holds addresses, not tensors. `step` must therefore get all that it reads and writes as `inputs`, as
    Dynamo's graphs do, and it is captured again whenever one of those has moved. A capture runs nothing, and the
    warm-up calls count as real ones, so no state needs to be restored.

    Attributes:
        captures: How often it was captured.
    """

    def __init__(self, step: Callable[..., Any], device: torch.device, capturable: bool = True) -> None:
        self.captures = 0
        self._step, self._device, self._capturable = step, device, capturable
        self._calls = 0
        self._addresses: list[int] = []
        self._graph: torch.cuda.CUDAGraph | None = None
        self._stream = torch.cuda.Stream(device)
        self._pool_owner: torch.cuda.CUDAGraph | None = None

    def bind(self, inputs: Sequence[Tensor]) -> Callable[[int], None]:
        """A function that runs the step a given number of times on these inputs."""
        own = [as_new_leaf(value) for value in inputs]
        return lambda repeats: self._run(own, repeats)

    def _run(self, inputs: Sequence[Tensor], repeats: int) -> None:
        with torch.cuda.device(self._device):
            while repeats and (self._calls < 2 or not self._capturable):
                self._launch_each_kernel(inputs)
                repeats -= 1
            if repeats:
                graph = self._graph_for(inputs)
                for _ in range(repeats):
                    graph.replay()

    def _launch_each_kernel(self, inputs: Sequence[Tensor]) -> None:
        """The first call loads the kernels. The second shows whether the step waits for the GPU, as no graph can."""
        self._calls += 1
        if self._calls != 2:
            self._step(*inputs)
            return
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                self._step(*inputs)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        if not self._capturable or any("called a synchronizing" in str(each.message) for each in caught):
            self._capturable = False
            warnings.warn(
                "The update uses tensors on the CPU or waits for the GPU, so it is not captured as a CUDA graph, "
                "which is slower. The usual causes are a tensor that is not a buffer of the policy, a Python number "
                "that changes, and a replay buffer too large for the GPU.",
                stacklevel=1,
            )

    def _graph_for(self, inputs: Sequence[Tensor]) -> torch.cuda.CUDAGraph:
        addresses = [tensor.data_ptr() for tensor in inputs]
        if self._graph is None or addresses != self._addresses:
            if self._pool_owner is None:  # it keeps the memory of one capture for the next
                gc.collect()  # an earlier run's graph may have had this stream, and must end before ours begins
                self._pool_owner = self._capture(lambda: torch.zeros(1, device=self._device), None)
            # Destroying a graph frees cuBLAS's workspace for its stream, so that must come before the next capture.
            self._graph = None
            self._graph = self._capture(lambda: self._step(*inputs), self._pool_owner.pool())
            self._addresses = addresses
            self.captures += 1
        return self._graph

    def _capture(self, work: Callable[[], Any], pool: Any) -> torch.cuda.CUDAGraph:
        # `torch.cuda.graph` would also wait for the GPU and empty torch's cache, which is too slow to repeat.
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        self._stream.wait_stream(current)
        # Destroying some other graph in the middle of a capture would spoil it.
        with torch.cuda.stream(self._stream), gc_paused():
            graph.capture_begin(pool, capture_error_mode="thread_local")  # other threads may be acting
            try:
                work()
            finally:
                graph.capture_end()
        current.wait_stream(self._stream)
        return graph
