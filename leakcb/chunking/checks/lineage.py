"""Notices a derivative, taken inside the function, that needs a path between two arguments which splitting has cut."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from leakcb.heap import graphs


class Lineage:
    """Which of `tensors` were computed from which. Only the first `cut` lose their descendants in a chunk."""

    def __init__(self, tensors: Sequence[Tensor], names: Sequence[str], cut: int) -> None:
        self._names = names
        self._cut = cut
        self._ancestors: dict[int, list[int]] = {}
        tracked = {index: tensor for index, tensor in enumerate(tensors) if tensor.requires_grad}
        if len(tracked) < 2:
            return
        for index, found in graphs.ancestry(tracked).items():
            if cut_off := [other for other in found if other < cut]:
                self._ancestors[index] = cut_off

    @property
    def has_paths(self) -> bool:
        return bool(self._ancestors)

    @contextlib.contextmanager
    def guarding(self, chunk: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """Yield `chunk`, wired so that a derivative along a path that was cut raises, for as long as the block runs."""
        tensors = list(chunk)
        armed = [True]
        # Autograd runs every node that leads to the one it is asked for, so no two tensors may share a node.
        for index, tensor in enumerate(chunk[: self._cut]):
            if self._ancestors and tensor.grad_fn:
                tensors[index] = _CutPath.apply([], "", tensor)
        # A tensor has more ancestors than any of its ancestors has, so in this order they are wired before it.
        for index in sorted(self._ancestors, key=lambda index: len(self._ancestors[index])):
            ancestors = self._ancestors[index]
            problem = (
                f"{self._names[index]} was computed from {self._names[ancestors[0]]}, and the function differentiates "
                "along that path, which a chunk does not have; compute it inside the function"
            )
            tensors[index] = _CutPath.apply(armed, problem, tensors[index], *(tensors[other] for other in ancestors))
        try:
            yield tensors
        finally:
            armed.clear()


class _CutPath(torch.autograd.Function):
    """Makes a tensor seem to depend on others, so that autograd comes here if it would have taken the real path."""

    @staticmethod
    def forward(ctx: Any, armed: list[bool], problem: str, tensor: Tensor, *ancestors: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.armed = armed
        ctx.problem = problem
        ctx.count = len(ancestors)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if ctx.armed:
            raise RuntimeError(ctx.problem)
        return None, None, grad, *[None] * ctx.count
