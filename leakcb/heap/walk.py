"""Walks forward from the roots and adds up memory by path. Large containers are sampled, so its cost is bounded."""

from __future__ import annotations

import contextlib
import gc
import itertools
import types
from collections.abc import Iterator
from typing import Any

import torch

from leakcb.heap import objects, tensors, tree, vocabulary
from leakcb.heap.effort import DENSE_SAMPLES, SAMPLES, Focus, Frontier, Task, breadth
from leakcb.heap.objects import ClassLayout, Kind, is_a
from leakcb.heap.pages import Pages
from leakcb.heap.roots import Name, Roots
from leakcb.heap.traversal import Traversal, grouped_elements, is_boundary, members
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

# A container in focus may use this share of the effort.
_DENSE_SHARE = 1 / 2
# The shares of the effort that are kept back from the first roots and from the later ones, for what comes after them.
_KEPT_BACK = (0.4, 0.25)
# One element of a sample may use this share of the effort that is left.
_ELEMENT_SHARE = 1 / 4
# A container leaves effort for up to this many others that are still to be sampled.
_WAITING_CONTAINERS = 16
EFFORT, CROWDED_EFFORT = 60_000, 12_000
"""The objects that a walk may visit; and the same where they were not enough, since more would only cost more."""


@contextlib.contextmanager
def paused() -> Iterator[bool]:
    """While objects are read, no collection runs a finaliser and no tensor subclass or mode sees a call.

    It gives whether the collector was on.
    """
    collecting = gc.isenabled()
    gc.disable()
    vocabulary.expire()
    try:
        with torch_private.no_torch_function():
            yield collecting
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
        self,
        roots: Roots,
        *,
        samples: int = SAMPLES,
        effort: int = EFFORT,
        seconds: float = 1.5,
        pages: bool = False,
        focus: Focus | None = None,
    ) -> None:
        super().__init__(effort, seconds)
        self.top = Node()
        self.files = roots.files
        self.sampled_tensors = False
        self.storages: dict[int, tuple[Node, Any, int]] = {}
        self._samples, self.focus, self._visits = samples, focus or Focus(), itertools.count(1)
        self._pages = Pages() if pages else None
        self._weight = 1.0
        """How many objects the one being counted stands for; more than 1 inside a sampled container."""
        deferred: list[Task] = []
        queues = Frontier(), Frontier()
        for wave, queue, kept_back in zip((roots.first, roots.later), queues, _KEPT_BACK, strict=True):
            for name, value in wave:
                self._follow(queue, _start(self.top, int(name.library)), name, value)
            deferred += self._drain(queue, min(effort * kept_back, self.effort * (1 - kept_back)))
        self._sample_all(deferred, crowded=not all(queue.is_empty for queue in queues))
        for queue in queues:
            self._sample_all(self._drain(queue, self.effort / 4), crowded=True)
            self.cut_short |= not queue.is_empty
        self.ran_out = self.effort <= 0 or not all(queue.is_empty for queue in queues)
        self.top.sum_up()

    def _follow(self, queue: Frontier, source: Any, label: Any, value: Any) -> None:
        owner, _, parent, parent_label, depth, hops, role, siblings = source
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
            or (depth >= _MAX_DEPTH and id(value) not in self.focus.route)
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
        self.effort -= 1
        if id(value) in self.focus.route:
            depth, hops, siblings = min(depth, _MAX_DEPTH // 2), 0, [0.0]
        queue.append((value, shape, node, label, depth, hops, tree.GRADIENTS if label == ".grad" else role, siblings))

    def _drain(self, queue: Frontier, floor: float) -> list[Task]:
        """Follow the structure until the effort is down to `floor`.

        Return the large containers, which come last so that shared objects count once.
        """
        deferred, halfway = [], (self.effort + floor) / 2
        while self._may_go_on(floor) and (task := queue.take()):
            if self.effort < halfway:
                queue.share_out()
            obj, shape, node, label, depth, hops, role, _ = task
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
                siblings, queued = [0.0], len(queue)
                source = (obj, shape, node, label, depth, hops, role, siblings)
                for edge, value in edges:
                    self._follow(queue, source, edge, value)
                siblings[0] = max(1.0, breadth(task)) * (len(queue) - queued)
        return deferred

    def _follow_class(self, queue: Frontier, cls: type) -> None:
        """A class made inside a function has no global name, and may still have attributes that grow."""
        if id(cls) not in self.visited and self._weight == 1:
            self._follow(queue, _start(self.top, 0), Name(tree.class_name(cls)), cls)

    def _sample_all(self, deferred: list[Task], *, crowded: bool) -> None:
        if crowded or len(deferred) * self._samples > self.effort:
            deferred.sort(key=lambda task: 0 if id(task[0]) in self.focus.route else breadth(task))
        for index, task in enumerate(deferred):
            share = self.effort // min(len(deferred) - index + 1, _WAITING_CONTAINERS)
            self._sample(task, min(self._samples * _EFFORT_PER_SAMPLE, share))

    def _sample(self, task: Task, allowance: int) -> None:
        obj, shape, node, _, depth, hops, role, _ = task
        size, outer, most = objects.length(obj, shape), self._weight, self._samples
        if id(obj) in self.focus.dense and outer == 1:
            most, allowance = max(most, DENSE_SAMPLES), max(allowance, int(self.effort * _DENSE_SHARE))
        if self.effort <= 0:
            self.cut_short = True
            return
        if apart := self.focus.members.get(id(obj)) if outer == 1 else None:
            self._visit((obj, shape, node, None, depth, hops, role, [1.0]), members(obj, shape, apart), allowance)
        chosen = objects.elements(obj, shape, max(_MIN_SAMPLES, int(most / outer**0.5)))
        if len(chosen) < size or len(chosen) > _LONG_SAMPLE:
            # In this order, the elements are spread evenly over the container wherever the loop stops.
            chosen = [chosen[i] for i in sorted(range(len(chosen)), key=lambda i: i * _GOLDEN_RATIO % 1)]
        # What all elements share is counted under the first one, so that one is not scaled up with the rest.
        first, rest, stop, done = Node(), Node(), self.effort - allowance, 0
        self._weight = outer * size / max(1, len(chosen))
        for key, value in chosen:
            if (done >= _MIN_SAMPLES and self.effort < stop) or not self._may_go_on():
                break
            edges = [(tree.EVERY, value), (tree.EVERY, key)] if shape.container is dict else [(tree.EVERY, value)]
            self._visit((obj, shape, rest if done else first, None, depth, hops, role, [1.0]), edges, allowance // 4)
            self.effort -= 1
            done += 1
        self._weight = outer
        self.cut_short |= done < min(len(chosen), _MIN_SAMPLES)
        self.sampled_tensors |= done < size and (tree.TENSORS in rest.sum_up() or tree.TENSORS in first.sum_up())
        node.absorb(first, 1)
        node.absorb(rest, (size - 1) / max(1, done - 1))

    def _visit(self, source: Task, edges: list[objects.Edge], allowance: int) -> None:
        """Count some elements of a container. `allowance` is the effort for each container inside them."""
        queue = Frontier()
        for label, value in edges:
            self._follow(queue, source, label, value)
        if queue:
            for inner in self._drain(queue, self.effort * (1 - _ELEMENT_SHARE)):
                self._sample(inner, allowance)
            self.cut_short |= not queue.is_empty

    def _may_go_on(self, floor: float = 0) -> bool:
        if not next(self._visits) & _CLOCK_MASK and not self.within_limits():
            self.cut_short, self.effort = True, 0
        return self.effort > floor

    def _count_instance(self, obj: Any, shape: ClassLayout, node: Node, edges: list[objects.Edge]) -> str:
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


def _is_link(source: Task) -> bool:
    """Whether the object could be one link of a linked list."""
    return source[1].kind is not Kind.CONTAINER and not source[1].module


def _start(top: Node, hops: int) -> Task:
    """What a root is reached from.

    A task holds an object, its shape and node, the node's label and depth, the number of library objects passed since
    the user's last one, the role of the tensors below it, and its breadth.
    """
    return None, None, top, None, 0, hops, "", [1.0]
