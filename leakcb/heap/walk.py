"""Walks forward from the roots and adds up memory by path. Large containers are sampled, so its cost is bounded."""

from __future__ import annotations

import contextlib
import gc
import sys
import time
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from leakcb.heap import objects, tensors, tree
from leakcb.heap.objects import Kind, Reader, Shape, is_a
from leakcb.heap.pages import Pages
from leakcb.heap.roots import Name, Roots
from leakcb.heap.tree import Node
from leakcb.support import torch_private, user_code

_SMALL, _NAMED_KEYS = 8, 24
_MAX_DEPTH = 14
_MAX_LIBRARY_HOPS = 6
_BIG_BUFFER = 256
_GOLDEN = 0.6180339887

# An object, its shape and node, the node's label and depth, the hops since the user's last object, and its role.
_Task = tuple[Any, Shape, Node, Any, int, int, str]


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """While objects are read, no collection runs a finaliser and no tensor subclass or mode sees a call."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        with torch_private.no_torch_function():
            yield
    finally:
        if collecting:
            gc.enable()


class Walk:
    """Use under `paused()`. `samples` is the most elements read of one container, `effort` of objects in all.

    With `pages`, large host tensors and arrays also count their bytes that are not resident, as `tree.UNTOUCHED`.
    """

    def __init__(
        self, roots: Roots, *, samples: int = 32, effort: int = 60_000, seconds: float = 0.8, pages: bool = False
    ) -> None:
        self._pages = Pages() if pages else None
        self.top = Node()
        self.files = roots.files
        self.reader = Reader()
        self.sampled_tensors = self.cut_short = False
        self.storages: dict[int, tuple[Node, Any, int]] = {}
        self._samples, self._effort = samples, effort
        self._deadline = time.thread_time() + seconds
        # Objects stay referenced here so that their ids cannot be reused.
        self._seen: dict[int, tuple[Any, Node | None]] = dict.fromkeys(user_code.loaded_modules()[0], (None, None))
        self._weight = 1.0
        deferred: list[_Task] = []
        for wave in (roots.first, roots.later):
            queue: deque[_Task] = deque()
            for name, value in wave:
                self._follow(queue, (None, None, self.top, None, 0, int(name.library), ""), name, value)
            deferred += self._drain(queue)
        self._sample_all(deferred)
        self.top.sum_up()

    def reached(self, obj: object) -> bool:
        return id(obj) in self._seen

    def _follow(self, queue: deque[_Task], source: Any, label: Any, value: Any) -> None:
        owner, _, parent, parent_label, depth, hops, role = source
        shape = self.reader.shapes.get(id(type(value))) or self.reader.shape(value)
        kind = shape.kind
        if kind is Kind.CONTAINER:
            if not shape.container.__len__(value) and not shape.user:
                return
        elif kind is Kind.ATOM or (kind is Kind.BUFFER and objects.own_size(value, shape) < _BIG_BUFFER):
            if parent is not self.top:
                shared = value is None or type(value) is bool or (type(value) is int and -6 < value < 257)
                parent.add(tree.PYTHON, 0 if shared else objects.own_size(value, shape))
            return
        elif kind is Kind.STOP or (kind is Kind.CLASS and not tree.is_users(value)):
            return
        if earlier := self._seen.get(id(value)):
            if earlier[1] is not None and label and label != tree.EVERY and kind in (Kind.CONTAINER, Kind.TENSOR):
                if len(earlier[1].aliases) < 8:
                    earlier[1].aliases.append((label, owner))
                if label not in parent.children:
                    parent.children[label] = Node()
            return
        # A linked list is one holder, not a path for each link.
        if (
            not label
            or depth >= _MAX_DEPTH
            or (label == parent_label and type(value) is type(owner) and _links(source))
        ):
            node, label = parent, parent_label
        else:
            node = parent.children.get(label) or parent.children.setdefault(label, Node())
            if not node.count:
                node.example, node.owner = value, owner
            node.count += 1
            depth += 1
        self._seen[id(value)] = (value, node)
        queue.append((value, shape, node, label, depth, hops, tree.GRADIENTS if label == ".grad" else role))

    def _drain(self, queue: deque[_Task]) -> list[_Task]:
        """Follow the structure; return the large containers, which come last so that shared objects count once."""
        deferred = []
        while queue and self._may_go_on():
            task = queue.popleft()
            obj, shape, node, label, depth, hops, role = task
            kind = shape.kind
            node.add(tree.PYTHON, tensors.OVERHEAD_BYTES if kind is Kind.TENSOR else _size(obj, shape))
            edges = self.reader.edges(obj, shape) if kind is not Kind.CONTAINER or shape.dict_slot else []
            if kind is Kind.TENSOR:
                role = tree.PARAMETERS if is_a(obj, torch.nn.Parameter) else role
                edges += self._count_tensor(obj, node, role)
            elif kind is Kind.ARRAY:
                edges += self._count_array(obj, node)
            elif kind is Kind.CONTAINER:
                node.items += (size := objects.length(obj, shape))
                if (small := _small_edges(obj, shape, size)) is None:
                    deferred.append(task)
                else:
                    edges += small
            elif kind is Kind.FUNCTION:
                if user_code.is_user_file(obj.__code__.co_filename):
                    self.files.add(obj.__code__.co_filename)
                    hops = 0
                else:
                    hops += 1
            elif kind is Kind.INSTANCE:
                role = self._count_instance(obj, shape, node, edges) or role
                hops = 0 if shape.user or shape.module else hops + (not shape.native)
                if shape.user:
                    self._follow_class(queue, shape.cls)
            if hops <= _MAX_LIBRARY_HOPS:
                source = (obj, shape, node, label, depth, hops, role)
                for edge, value in edges:
                    self._follow(queue, source, edge, value)
        return deferred

    def _follow_class(self, queue: deque[_Task], cls: type) -> None:
        """A class made inside a function has no global name, and may still have attributes that grow."""
        if id(cls) not in self._seen and self._weight == 1:
            self._follow(queue, (None, None, self.top, None, 0, 0, ""), Name(tree.class_name(cls)), cls)

    def _sample_all(self, deferred: list[_Task]) -> None:
        for task in deferred:
            self._sample(task, min(self._samples * 100, self._effort // 2))

    def _sample(self, task: _Task, allowance: int) -> None:
        obj, shape, node, _, depth, hops, role = task
        size, outer = objects.length(obj, shape), self._weight
        chosen = objects.elements(obj, shape, max(3, int(self._samples / outer**0.5)))
        if len(chosen) < size or len(chosen) > 64:
            # In an order of which any beginning is spread evenly.
            chosen = [chosen[i] for i in sorted(range(len(chosen)), key=lambda i: i * _GOLDEN % 1)]
        # The first element takes what all of them share, so it stands only for itself.
        first, rest, stop, done = Node(), Node(), self._effort - allowance, 0
        self._weight = outer * size / max(1, len(chosen))
        for key, value in chosen:
            if (done >= 3 and self._effort < stop) or not self._may_go_on():
                break
            queue: deque[_Task] = deque()
            source = (obj, shape, rest if done else first, None, depth, hops, role)
            self._follow(queue, source, tree.EVERY, value)
            if shape.container is dict:
                self._follow(queue, source, tree.EVERY, key)
            for inner in self._drain(queue):
                self._sample(inner, allowance // 4)
            done += 1
        self._weight = outer
        self.sampled_tensors |= done < size and (tree.TENSORS in rest.sum_up() or tree.TENSORS in first.sum_up())
        node.absorb(first, 1)
        node.absorb(rest, (size - 1) / max(1, done - 1))

    def _may_go_on(self) -> bool:
        self._effort -= 1
        if self._effort <= 0 or (not self._effort & 255 and time.thread_time() > self._deadline):
            self.cut_short, self._effort = True, 0
        return not self.cut_short

    def _count_instance(self, obj: Any, shape: Shape, node: Node, edges: list[objects.Edge]) -> str:
        """Return the role that the tensors inside it have, if any."""
        node.add(tree.PYTHON, 16 * len(edges))
        if shape.handle:
            node.add(tree.HANDLES, 1)
        elif shape.foreign and not edges:
            node.add(tree.OPAQUE, 1)
        elif shape.cls is types.TracebackType:
            node.add(tree.ERRORS, 1)
        return tree.OPTIMIZER if not shape.module and is_a(obj, torch.optim.Optimizer) else ""

    def _count_tensor(self, tensor: torch.Tensor, node: Node, role: str) -> list[objects.Edge]:
        node.add(tree.TENSORS, 1)
        self._effort -= 1
        for block in tensors.blocks(tensor):
            self.count_block(block, node, role or tree.TENSORS)
        try:
            if tensors.has_graph(tensor):
                node.add(tree.GRAPHS, 1)
                node.graph = tensor
            return tensors.hidden_edges(tensor)
        except RuntimeError:
            return []

    def _count_array(self, array: Any, node: Node) -> list[objects.Edge]:
        (block,), owner = tensors.array_blocks(array)
        if not block.sharers:  # a view: each refers to the owner, as do this function and the call
            block = block._replace(sharers=max(1, sys.getrefcount(owner) - 2))
        node.add(tree.ARRAYS, 1)
        self.count_block(block, node, tree.ARRAYS)
        if np.ndarray.dtype.__get__(array).kind == "O":  # type: ignore[attr-defined]
            flat = np.ndarray.view(array, np.ndarray).flat
            return [("", flat[:100_000].tolist())]
        return [] if is_a(owner, np.ndarray) else [("", owner)]

    def count_block(self, block: tensors.Block, node: Node, role: str) -> None:
        key, earlier = (block.device, role), self.storages.get(block.key)
        node.add(tree.VIEWED, block.viewed)
        if earlier and role == tree.PARAMETERS and earlier[1][1] == tree.TENSORS:
            # An alias, such as a state dict's, came first.
            earlier[0].add(earlier[1], -earlier[2])
            earlier[0].add((*earlier[1], tree.TENSORS), -1)
        elif earlier:
            return
        if self._weight == 1:
            self.storages[block.key] = (node, key, block.size)
        # In a sample, each view stands for its share of a storage.
        share = 1 if self._weight == 1 else 1 / block.sharers
        node.add(key, block.size * share)
        node.add((*key, tree.TENSORS), share)
        if self._pages and block.address and not earlier:
            untouched = self._pages.untouched_bytes(block.address, block.size, borrowed=block.borrowed)
            node.add(tree.UNTOUCHED, untouched * share)
        if block.shared_memory:
            node.add(tree.HANDLES, share)
            node.add(tree.SHARED, block.size * share)


def _size(obj: Any, shape: Shape) -> int:
    return 112 if shape.kind is Kind.ARRAY else 0 if shape.kind is Kind.CLASS else objects.own_size(obj, shape)


def _links(source: _Task) -> bool:
    return source[1].kind is not Kind.CONTAINER and not source[1].module


def _small_edges(container: Any, shape: Shape, size: int) -> list[objects.Edge] | None:
    """A record's fields go by name; None for a container that is to be sampled."""
    if size > (_NAMED_KEYS if shape.container is dict else _SMALL):
        return None
    pairs = objects.elements(container, shape, _NAMED_KEYS)
    if shape.container is tuple:
        return [(f"[{index}]", value) for index, value in pairs]
    if shape.container is not dict:
        return [(tree.EVERY, value) for _, value in pairs]
    if all(type(key) is str and len(key) <= 40 for key, _ in pairs):
        return [(f"[{key!r}]", value) for key, value in pairs]
    return None
