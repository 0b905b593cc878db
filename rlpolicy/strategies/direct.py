"""Calling a compiled graph again and again without torch's wrappers, which take a fifth of a small update."""

from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor


class DirectCalls:
    """A function of `(repeats, *inputs)` that runs a compiled graph so many times.

    The first call goes through the wrappers and watches them. They are left out from then on only if they did
    nothing: they passed on some of the inputs themselves, and got no result back to copy or to view.
    """

    def __init__(self, compiled: Callable[..., Any]) -> None:
        self._compiled = compiled
        self._has_watched = False
        self._inner: Callable[[list[Tensor]], Any] | None = None
        self._places: list[int] = []

    @property
    def is_direct(self) -> bool:
        return self._inner is not None

    def _watch(self, inputs: Sequence[Tensor]) -> None:
        from torch._inductor.output_code import CompiledFxGraph

        calls, call, places = [], CompiledFxGraph.__call__, {id(tensor): i for i, tensor in enumerate(inputs)}

        def noting(graph: Any, arguments: list[Any]) -> Any:
            taken = [places.get(id(argument), -1) for argument in arguments]  # the call empties the list
            results = call(graph, arguments)
            calls.append((graph.current_callable, taken, len(results)))
            return results

        with mock.patch.object(CompiledFxGraph, "__call__", noting):
            self._compiled(*inputs)
        self._has_watched = True
        if len(calls) == 1 and -1 not in calls[0][1] and not calls[0][2]:
            self._inner, self._places, _ = calls[0]

    def __call__(self, repeats: int, *inputs: Tensor) -> None:
        if not self._has_watched:
            self._watch(inputs)
            repeats -= 1
        if (inner := self._inner) is None:
            for _ in range(repeats):
                self._compiled(*inputs)
            return
        arguments = [inputs[place] for place in self._places]
        with torch.no_grad():
            for _ in range(repeats):
                inner(arguments.copy())
