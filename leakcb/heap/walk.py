"""Walks forward from the roots and adds up memory by path. Large containers are sampled, so its cost is bounded."""

from __future__ import annotations

import contextlib
import gc
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from leakcb.heap import objects, tensors, tree
from leakcb.heap.objects import Kind, Shape, is_a
from leakcb.heap.pages import Pages
from leakcb.heap.roots import Name, Roots
from leakcb.heap.traversal import Traversal, grouped_elements, is_boundary
from leakcb.heap.tree import Node
from leakcb.support import torch_private, user_code

# Objects below this depth are counted at the deepest path, which keeps paths readable.
_MAX_DEPTH = 14
# A path that passes this many library objects in a row is taken to have left the user's data.
_MAX_LIBRARY_HOPS = 6
_MAX_ALIASES = 8
# A shorter string or buffer is counted with its owner, and gets no path of its own.
_MIN_BUFFER_BYTES = 256
# These are the approximate sizes of an array without its data, and of one entry in an object's `__dict__`.
_ARRAY_BYTES, _ATTRIBUTE_BYTES = 112, 16
# A sample has at least this many elements, and its elements get this much effort each, on average.
_MIN_SAMPLES, _EFFORT_PER_SAMPLE = 3, 100
# The effort may run out within a list of elements this long, so it is visited in scattered order.
_LONG_SAMPLE = 64
_GOLDEN_RATIO = 0.6180339887
# The clock is read at every 256th object, since reading it costs about as much as visiting one.
_CLOCK_MASK = 255

# A task holds an object, its shape and node, the node's label and depth, the number of library objects passed since
# the user's last one, and the role of the tensors below it.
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


class Walk(Traversal):
    """Use under `paused()`. `samples` is the most elements read of one container, `effort` of objects in all.

    With `pages`, large host tensors and arrays also count their bytes that are not resident, as `tree.UNTOUCHED`.
    """

    # A view's block stands for the array that owns it.
    follows_array_bases = False

    def __init__(
        self, roots: Roots, *, samples: int = 32, effort: int = 60_000, seconds: float = 0.8, pages: bool = False
    ) -> None:
        super().__init__(effort, seconds)
        self.top = Node()
        self.files = roots.files
        self.sampled_tensors = False
        self.storages: dict[int, tuple[Node, Any, int]] = {}
        self._samples = samples
        self._pages = Pages() if pages else None
        self._weight = 1.0
        """How many objects the one being counted stands for; more than 1 inside a sampled container."""
        deferred: list[_Task] = []
        for wave in (roots.first, roots.later):
            queue: deque[_Task] = deque()
            for name, value in wave:
                self._follow(queue, (None, None, self.top, None, 0, int(name.library), ""), name, value)
            deferred += self._drain(queue)
        for task in deferred:
            self._sample(task, min(samples * _EFFORT_PER_SAMPLE, self.effort // 2))
        self.top.sum_up()

    def _follow(self, queue: deque[_Task], source: Any, label: Any, value: Any) -> None:
        owner, _, parent, parent_label, depth, hops, role = source
        shape = self.reader.shapes.get(id(type(value))) or self.reader.shape(value)
        kind = shape.kind
        if kind is Kind.CONTAINER:
            if not shape.container.__len__(value) and not shape.user:
                return
        elif kind is Kind.ATOM or (kind is Kind.BUFFER and objects.own_size(value, shape) < _MIN_BUFFER_BYTES):
            if parent is not self.top:
                # Python has only one copy of each of these.
                shared = value is None or type(value) is bool or (type(value) is int and -6 < value < 257)
                parent.add(tree.PYTHON, 0 if shared else objects.own_size(value, shape))
            return
        elif is_boundary(value, shape):
            return
        if earlier := self.visited.get(id(value)):
            if earlier[1] is not None and label and label != tree.EVERY and kind in (Kind.CONTAINER, Kind.TENSOR):
                if len(earlier[1].aliases) < _MAX_ALIASES:
                    earlier[1].aliases.append((label, owner))
                if label not in parent.children:
                    parent.children[label] = Node()
            return
        # A linked list is one holder, not a path for each link.
        if (
            not label
            or depth >= _MAX_DEPTH
            or (label == parent_label and type(value) is type(owner) and _is_link(source))
        ):
            node, label = parent, parent_label
        else:
            node = parent.children.get(label) or parent.children.setdefault(label, Node())
            if not node.count:
                node.example, node.owner = value, owner
            node.count += 1
            depth += 1
        self.visited[id(value)] = (value, node)
        queue.append((value, shape, node, label, depth, hops, tree.GRADIENTS if label == ".grad" else role))

    def _drain(self, queue: deque[_Task]) -> list[_Task]:
        """Follow the structure; return the large containers, which come last so that shared objects count once."""
        deferred = []
        while queue and self._may_go_on():
            task = queue.popleft()
            obj, shape, node, label, depth, hops, role = task
            kind = shape.kind
            if kind is Kind.TENSOR:
                role = tree.PARAMETERS if is_a(obj, torch.nn.Parameter) else role
                node.add(tree.PYTHON, tensors.OVERHEAD_BYTES)
                self._count_tensor(obj, node, role)
            elif kind is Kind.ARRAY:
                node.add(tree.PYTHON, _ARRAY_BYTES)
                node.add(tree.ARRAYS, 1)
                self.count_block(tensors.array_block(obj), node, tree.ARRAYS)
            else:
                node.add(tree.PYTHON, 0 if kind is Kind.CLASS else objects.own_size(obj, shape))
            edges = self.edges(obj, shape) if kind is not Kind.CONTAINER or shape.dict_slot else []
            if kind is Kind.CONTAINER:
                node.items += (size := objects.length(obj, shape))
                if (small := grouped_elements(obj, shape, size)) is None:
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
        if id(cls) not in self.visited and self._weight == 1:
            self._follow(queue, (None, None, self.top, None, 0, 0, ""), Name(tree.class_name(cls)), cls)

    def _sample(self, task: _Task, allowance: int) -> None:
        obj, shape, node, _, depth, hops, role = task
        size, outer = objects.length(obj, shape), self._weight
        chosen = objects.elements(obj, shape, max(_MIN_SAMPLES, int(self._samples / outer**0.5)))
        if len(chosen) < size or len(chosen) > _LONG_SAMPLE:
            # In this order, the elements are spread evenly over the container wherever the loop stops.
            chosen = [chosen[i] for i in sorted(range(len(chosen)), key=lambda i: i * _GOLDEN_RATIO % 1)]
        # What all elements share is counted under the first one, so that one is not scaled up with the rest.
        first, rest, stop, done = Node(), Node(), self.effort - allowance, 0
        self._weight = outer * size / max(1, len(chosen))
        for key, value in chosen:
            if (done >= _MIN_SAMPLES and self.effort < stop) or not self._may_go_on():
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
        self.effort -= 1
        if self.effort <= 0 or (not self.effort & _CLOCK_MASK and not self.within_limits()):
            self.cut_short, self.effort = True, 0
        return not self.cut_short

    def _count_instance(self, obj: Any, shape: Shape, node: Node, edges: list[objects.Edge]) -> str:
        """Return the role that the tensors inside it have, if any."""
        node.add(tree.PYTHON, _ATTRIBUTE_BYTES * len(edges))
        if shape.handle:
            node.add(tree.HANDLES, 1)
        elif shape.foreign and not edges:
            node.add(tree.OPAQUE, 1)
        elif shape.cls is types.TracebackType:
            node.add(tree.ERRORS, 1)
        return tree.OPTIMIZER if not shape.module and is_a(obj, torch.optim.Optimizer) else ""

    def _count_tensor(self, tensor: torch.Tensor, node: Node, role: str) -> None:
        node.add(tree.TENSORS, 1)
        self.effort -= 1  # A tensor takes about twice as long as another object.
        for block in tensors.blocks(tensor):
            self.count_block(block, node, role or tree.TENSORS)
        if tensors.has_graph(tensor):
            node.add(tree.GRAPHS, 1)
            node.graph = tensor

    def count_block(self, block: tensors.Block, node: Node, role: str) -> None:
        key, earlier = (block.device, role), self.storages.get(block.key)
        node.add(tree.VIEWED, block.viewed)
        if earlier and role == tree.PARAMETERS and earlier[1][1] == tree.TENSORS:
            # This parameter was counted as a plain tensor through an alias, such as a state dict's, so undo that.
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


def _is_link(source: _Task) -> bool:
    """Whether the object could be one link of a linked list."""
    return source[1].kind is not Kind.CONTAINER and not source[1].module
