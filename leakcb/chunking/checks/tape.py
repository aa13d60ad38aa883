"""Records which of torch's functions made each tensor from a chunk, and can run some of them again."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from leakcb.chunking.checks.watcher import Runner, Watcher, is_in_place, run_plainly
from leakcb.support import torch_private

#: For each loss over class indices, the position of its target.
CLASS_LOSSES = {"cross_entropy": 1, "nll_loss": 1, "linear_cross_entropy": 2}
_LAZY = (torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer)
_TO_NUMBERS = frozenset({"item", "tolist", "numpy", "__array__", "__int__", "__float__", "__index__"})
_TO_TRUTH = frozenset({"__bool__", "equal", "allclose", "is_nonzero", "__contains__"})
_SELECTIONS = ("masked_select", "nonzero", "argwhere", "unique", "repeat_interleave", "_pack_padded")
_RANDOM = ("rand", "normal_", "bernoulli", "multinomial", "dropout", "uniform", "poisson", "exponential", "gumbel")


class TapeNode:
    """One tensor. Those among its arguments are nodes too."""

    func: Any = None
    name = ""
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = {}
    parents: Sequence[TapeNode] = ()
    #: Which of the function's results this is, if it has several.
    index: int | None = None
    #: One bit for each of the chunk's tensors that this was made from.
    sources = 0
    #: Whether it was made without weights or chance, and so can be made again for other rows at little cost.
    is_cheap = True
    #: Whether its shape depends on the chunk's values, as after selecting by a mask.
    is_ragged = False
    #: The tensor itself, where it is a single number, a loss's target, or was made outside the tape.
    value: Any = None
    #: The autograd node of a loss over class indices.
    origin: Any = None

    def __init__(self, tensor: Tensor) -> None:
        self.shape = tensor.shape

    def argument(self, position: int, keyword: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(keyword, default)


class Tape(Watcher):
    """Keeps no tensor of the block alive, apart from single numbers and targets."""

    def __init__(self, chunk: Sequence[Tensor], run: Runner = run_plainly) -> None:
        super().__init__(run)
        self._nodes: dict[int, tuple[Callable[[], Any], int | None, TapeNode]] = {}
        #: The bits of the inputs whose values Python has read, to branch on them or to compute with them.
        self.branched_on = self.computed_with = 0
        #: The single numbers among those values.
        self.numbers: list[float] = []
        for index, tensor in enumerate(chunk):
            node = TapeNode(tensor)
            node.sources, node.index, node.name = 1 << index, index, "input"
            self._remember(tensor, node)

    def node_of(self, tensor: Tensor) -> TapeNode:
        entry = self._nodes.get(id(tensor))
        if entry is None or entry[0]() is not tensor:
            is_weight = issubclass(type(tensor), torch.nn.Parameter)
            node = TapeNode(torch.empty(0) if type(tensor) in _LAZY else tensor)
            node.value, node.is_cheap = tensor, not (is_weight or tensor.requires_grad)
            return node
        _, writes, node = entry
        if writes is None or writes == torch_private.write_count(tensor):
            return node
        # It was written through a view, by a call that the node knows nothing of.
        changed = TapeNode(tensor)
        changed.name, changed.parents, changed.sources, changed.is_cheap = "changed", [node], node.sources, False
        changed.value = tensor if tensor.numel() == 1 else None
        return changed

    def see(self, func: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        parents: list[TapeNode] = []
        noted_args = self._noted(args, parents)
        noted_kwargs = dict(zip(kwargs, self._noted(kwargs.values(), parents), strict=True)) if kwargs else kwargs
        in_place = is_in_place(name)
        if in_place and parents and parents[0].func and parents[0].value is not None:
            parents[0].value = parents[0].value.clone()
        result = self.run(func, name, args, kwargs)
        made = args[0] if name == "__setitem__" else result
        if isinstance(made, Tensor):
            outputs: Iterable[tuple[int | None, Any]] = ((None, made),)
        else:
            self._note_reading(name, parents, result)
            outputs = enumerate(made) if isinstance(made, tuple | list) and name != "tolist" else ()
        for index, tensor in outputs:
            # A cast that changes nothing returns its argument, which may be a weight.
            is_passed_on = args and tensor is args[0] and not in_place
            if isinstance(tensor, Tensor) and not is_passed_on and not tensor.is_nested:
                node = _made(tensor, name, parents, args)
                node.func, node.args, node.kwargs, node.index = func, noted_args, noted_kwargs, index
                self._remember(tensor, node)
                if node.value is not None and args:
                    self.on_number(node, args[0])
                if name in CLASS_LOSSES:
                    _keep_target(node, tensor, args, kwargs)
        return result

    def on_number(self, node: TapeNode, operand: Any) -> None:
        """Is called with each single number that is made, and its function's first argument."""

    def _noted(self, values: Iterable[Any], parents: list[TapeNode]) -> list[Any]:
        noted = []
        for value in values:
            if isinstance(value, Tensor):
                if not value.is_nested:
                    value = self.node_of(value)
                    parents.append(value)
            elif type(value) in (list, tuple):
                value = type(value)(self._noted(value, parents))
            noted.append(value)
        return noted

    def _remember(self, tensor: Tensor, node: TapeNode) -> None:
        # A write through a view matters only to what may be made again, or taken apart into terms.
        writes = torch_private.write_count(tensor) if node.is_cheap or node.value is not None else None
        self._nodes[id(tensor)] = (weakref.ref(tensor), writes, node)

    def _note_reading(self, name: str, parents: list[TapeNode], result: Any) -> None:
        for parent in parents:
            if parent.is_cheap and name in _TO_NUMBERS:
                self.computed_with |= parent.sources
                if parent.sources and isinstance(result, int | float):
                    self.numbers.append(result)
            elif parent.is_cheap and name in _TO_TRUTH:
                self.branched_on |= parent.sources


def _made(tensor: Tensor, name: str, parents: list[TapeNode], args: Sequence[Any]) -> TapeNode:
    node = TapeNode(tensor)
    node.name, node.parents = name, parents
    is_random, selects = _traits(name)
    sources, is_cheap = 0, not is_random
    for parent in parents:
        sources |= parent.sources
        is_cheap = is_cheap and parent.is_cheap
    node.sources, node.is_cheap = sources, is_cheap
    if name == "__getitem__":
        indices = args[1] if type(args[1]) is tuple else args[1:]
        masks = [index for index in indices if isinstance(index, Tensor) and index.dtype == torch.bool]
        selects = any(parent.is_ragged or (bool(masks) and not _is_fixed(parent)) for parent in parents[1:])
    elif name == "index_select":
        selects = parents[-1].is_ragged
    elif name == "where":
        selects = len(args) == 1
    node.is_ragged = selects or (bool(parents) and parents[0].is_ragged)
    if tensor.numel() == 1:
        node.value = tensor
    return node


def _is_fixed(node: TapeNode) -> bool:
    return not node.sources and node.is_cheap


def _keep_target(node: TapeNode, loss: Tensor, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    position = CLASS_LOSSES[node.name]
    node.origin = loss.grad_fn
    node.args[position].value = args[position]
    if isinstance(weight := node.kwargs.get("weight"), TapeNode):
        weight.value = kwargs["weight"]


@functools.cache
def _traits(name: str) -> tuple[bool, bool]:
    """Whether a function draws random numbers, and whether its result's shape depends on values."""
    return name == "normal" or any(part in name for part in _RANDOM), name.startswith(_SELECTIONS)


def ancestors(nodes: Iterable[TapeNode]) -> Iterator[TapeNode]:
    """These nodes and all that they were made from, each once."""
    pending, seen = list(nodes), set()
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            pending += node.parents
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
        return chunk[node.index or 0] if node.name == "input" else node.value
    args = replay(node.args, chunk, known)
    kwargs = {key: replay(value, chunk, known) for key, value in node.kwargs.items() if key != "out"}
    if is_in_place(node.name) or kwargs.get("inplace"):
        args[0] = args[0].clone()
    result = node.func(*args, **kwargs)
    if node.name == "__setitem__":
        return args[0]
    return result if node.index is None else result[node.index]
