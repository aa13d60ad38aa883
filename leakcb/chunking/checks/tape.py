"""Records which of torch's functions made each tensor from a chunk, and can run some of them again."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from leakcb.chunking.checks.watcher import TorchCall, Watcher, is_in_place, tensors_in
from leakcb.chunking.nesting import LAZY_TENSORS
from leakcb.support import torch_private

#: For each loss over class indices, the position of its target.
CLASS_LOSSES = {"cross_entropy": 1, "nll_loss": 1, "linear_cross_entropy": 2}
_TO_NUMBERS = frozenset({"item", "tolist", "numpy", "__array__", "__int__", "__float__", "__index__"})
_TO_TRUTH = frozenset({"__bool__", "equal", "allclose", "is_nonzero", "__contains__"})
_SELECTIONS = ("masked_select", "nonzero", "argwhere", "unique", "repeat_interleave", "_pack_padded")
_RANDOM = ("rand", "normal_", "bernoulli", "multinomial", "dropout", "uniform", "poisson", "exponential", "gumbel")


@dataclasses.dataclass(eq=False, repr=False)
class TapeNode(TorchCall):
    """One tensor, and the call that made it, with nodes in the place of tensors. `func` is None if none was seen."""

    shape: Sequence[int]
    parents: Sequence[TapeNode] = ()
    #: Which of the function's results this is, if it has several, or which of the chunk's tensors.
    index: int | None = None
    #: One bit for each of the chunk's tensors that this was made from.
    sources: int = 0
    #: Whether it was made without weights or chance, and so can be made again for other rows at little cost.
    is_cheap: bool = True
    #: Whether its shape depends on the chunk's values, as after selecting by a mask.
    is_ragged: bool = False
    #: The tensor itself, where it is a single number, a loss's target, or was made outside the tape.
    value: Any = None
    #: The autograd node of a loss over class indices.
    grad_fn: Any = None


def leaf(name: str, shape: Sequence[int], **fields: Any) -> TapeNode:
    """A node that no recorded call has made."""
    return TapeNode(None, name, (), {}, shape, **fields)


class Tape(Watcher):
    """Keeps no tensor that was made under it alive, apart from single numbers and targets."""

    def __init__(self, chunk: Sequence[Tensor]) -> None:
        super().__init__()
        self._nodes: dict[int, tuple[Callable[[], Any], int | None, TapeNode]] = {}
        #: The bits of the inputs whose values Python has read, to branch on them or to compute with them.
        self.branched_on = self.computed_with = 0
        #: The single numbers among those values.
        self.numbers: list[float] = []
        for index, tensor in enumerate(chunk):
            self._remember(tensor, leaf("input", tensor.shape, index=index, sources=1 << index))

    def node_of(self, tensor: Tensor) -> TapeNode:
        entry = self._nodes.get(id(tensor))
        if entry is None or entry[0]() is not tensor:
            is_weight = issubclass(type(tensor), torch.nn.Parameter) or tensor.requires_grad
            shape = (0,) if type(tensor) in LAZY_TENSORS else tensor.shape
            return leaf("", shape, value=tensor, is_cheap=not is_weight)
        _, writes, node = entry
        if writes is None or writes == torch_private.write_count(tensor):
            return node
        # It was written through a view, by a call that the node knows nothing of.
        value = tensor if tensor.numel() == 1 else None
        return leaf("changed", tensor.shape, parents=[node], sources=node.sources, is_cheap=False, value=value)

    def see(self, call: TorchCall) -> Any:
        name = call.name
        parents: list[TapeNode] = []
        args = self._as_nodes(call.args, parents)
        kwargs = call.kwargs and dict(zip(call.kwargs, self._as_nodes(call.kwargs.values(), parents), strict=True))
        in_place = is_in_place(name)
        if in_place and parents and parents[0].func and parents[0].value is not None:
            parents[0].value = parents[0].value.clone()  # The call is about to overwrite it.
        result = self.run(call)
        first = call.args[0] if args else None
        outputs: Iterable[tuple[int | None, Any]] = ()
        if name in _TO_NUMBERS or name in _TO_TRUTH:
            self._note_reading(name, parents, result)
        elif isinstance(result, (tuple, list)):
            outputs = enumerate(result)
        else:
            outputs = [(None, first if name == "__setitem__" else result)]
        for index, tensor in outputs:
            # A cast that changes nothing returns its argument, which may be a weight.
            if isinstance(tensor, Tensor) and not tensor.is_nested and (in_place or tensor is not first):
                node = TapeNode(call.func, name, args, kwargs, tensor.shape, parents, index)
                self.record(node, tensor, call)
        return result

    def record(self, node: TapeNode, tensor: Tensor, call: TorchCall) -> None:
        """Complete the node of a tensor that `call` has just made."""
        node.is_cheap = not _is_random(node.name)
        for parent in node.parents:
            node.sources |= parent.sources
            node.is_cheap &= parent.is_cheap
        node.is_ragged = _is_ragged(call, node.parents)
        if tensor.numel() == 1:
            node.value = tensor
        self._remember(tensor, node)
        if node.name in CLASS_LOSSES:
            node.grad_fn = tensor.grad_fn
            position = CLASS_LOSSES[node.name]
            node.args[position].value = call.args[position]
            if weight := node.kwargs.get("weight"):
                weight.value = call.kwargs["weight"]

    def _as_nodes(self, values: Iterable[Any], parents: list[TapeNode]) -> list[Any]:
        """The values, with a node for each tensor. Those nodes are also added to `parents`."""
        replaced = []
        for value in values:
            if isinstance(value, Tensor) and not value.is_nested:
                value = self.node_of(value)
                parents.append(value)
            elif type(value) in (list, tuple):
                value = type(value)(self._as_nodes(value, parents))
            replaced.append(value)
        return replaced

    def _remember(self, tensor: Tensor, node: TapeNode) -> None:
        # A write through a view matters only to what may be made again, or taken apart into terms.
        writes = torch_private.write_count(tensor) if node.is_cheap or node.value is not None else None
        self._nodes[id(tensor)] = (weakref.ref(tensor), writes, node)

    def _note_reading(self, name: str, parents: list[TapeNode], result: Any) -> None:
        for parent in parents:
            if not parent.is_cheap or not parent.sources:
                continue
            if name in _TO_TRUTH:
                self.branched_on |= parent.sources
                continue
            self.computed_with |= parent.sources
            if isinstance(result, int | float):
                self.numbers.append(result)


@functools.cache
def _is_random(name: str) -> bool:
    return name == "normal" or any(part in name for part in _RANDOM)


def _is_ragged(call: TorchCall, parents: Sequence[TapeNode]) -> bool:
    if parents and parents[0].is_ragged:
        return True
    if call.name in ("__getitem__", "index_select"):
        by_mask = any(each.dtype == torch.bool for each in tensors_in(call.args[1:]))
        return any(each.is_ragged or (by_mask and (each.sources or not each.is_cheap)) for each in parents[1:])
    return call.name.startswith(_SELECTIONS) or (call.name == "where" and len(call.args) == 1)


def ancestors(nodes: Iterable[TapeNode], through: Callable[[TapeNode], bool] | None = None) -> Iterator[TapeNode]:
    """These nodes and all that they were made from, each once. Only parents that `through` accepts are followed."""
    pending = list(nodes)
    seen = set()
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            pending += filter(through, node.parents)
            yield node


def replay(value: Any, chunk: Sequence[Tensor], known: dict[TapeNode, Tensor]) -> Any:
    """What `value`, a node or an argument that holds some, would be for another chunk. `known` is filled in."""
    if type(value) in (list, tuple):
        return type(value)(replay(item, chunk, known) for item in value)
    if not isinstance(value, TapeNode):
        return value
    if value not in known:
        known[value] = _remake(value, chunk, known)
    return known[value]


def _remake(node: TapeNode, chunk: Sequence[Tensor], known: dict[TapeNode, Tensor]) -> Any:
    if node.func is None:
        return node.value if node.index is None else chunk[node.index]
    args = replay(node.args, chunk, known)
    kwargs = {key: replay(value, chunk, known) for key, value in node.kwargs.items() if key != "out"}
    if is_in_place(node.name) or kwargs.get("inplace"):
        args[0] = args[0].clone()
    result = node.func(*args, **kwargs)
    if node.name == "__setitem__":
        return args[0]
    return result if node.index is None else result[node.index]
