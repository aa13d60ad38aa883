"""Lists the storages that some variables keep, one by one, with their shapes and the user's names for them.

A `Walk` adds up memory by path, to compare one moment with another. An inventory describes a single moment.
"""

from __future__ import annotations

import re
import types
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from leakcb.heap import objects, tensors, tree, vocabulary
from leakcb.heap.objects import Kind, is_a
from leakcb.heap.traversal import MAX_NAMED_ELEMENTS, Traversal, grouped_elements, is_boundary

ACTIVATIONS, TEMPORARIES = "activations", "temporaries"
# Of the containers at one path, about this many elements in all stand for the rest.
_MOST_ELEMENTS = 8192
_EFFORT = 150_000
_MAX_DEPTH = 24
_LAST_ATTRIBUTE = re.compile(r"\._*([A-Za-z]\w*)((?:\[[^.]*\])*)$")


class Root(NamedTuple):
    """A variable to start from. The name of a `library`'s variable means nothing to the user."""

    name: str
    value: Any
    library: bool = False
    tag: Any = None
    """The caller's own note, which is passed on to whatever is found from here."""


class Trail(NamedTuple):
    """How an object was reached."""

    path: str
    root: Root
    role: str = ""
    module: ModuleEntry | None = None
    library: bool = False
    weight: float = 1.0
    """How many objects this one stands for."""
    depth: int = 0
    attribute: str = ""
    """The last attribute on the way that belongs to an instance of the user's own class."""
    siblings: int = 1
    """How many objects with this path are visited."""


@dataclass(eq=False)
class ModuleEntry:
    """A module, with its path. Like layers share a path, such as `model.blocks[*].mlp`."""

    module: torch.nn.Module
    path: str
    parent: ModuleEntry | None

    def lineage(self) -> list[ModuleEntry]:
        """From the outermost module down to this one."""
        return [*(self.parent.lineage() if self.parent else ()), self]

    @property
    def layer(self) -> ModuleEntry:
        """The outermost repeated layer that this is part of, or else its place just below the model."""
        lineage = self.lineage()
        return next((each for each in lineage if tree.EVERY in each.path), lineage[:2][-1])


@dataclass(eq=False)
class Held:
    """One storage. `shape` is that of the tensor which it was made for, as far as that is known."""

    key: int
    device: str
    size: int
    shape: tuple[int, ...]
    item_size: int
    holder: str
    kind: str
    trail: Trail
    module: ModuleEntry | None = None
    has_graph: bool = False
    trainable: bool = False
    tensor: torch.Tensor | None = None
    saved_by: str = ""
    """The name of the first operation that saved it for backward."""


class Inventory(Traversal):
    """Use under `paused()`, and drop it afterwards. A storage goes to the first variable that reaches it."""

    def __init__(self, seconds: float, skipped: Iterable[object] = ()) -> None:
        super().__init__(_EFFORT, seconds)
        self.visited.update({id(each): (each, None) for each in skipped})
        self.held: dict[int, Held] = {}
        self.modules: dict[int, ModuleEntry] = {}
        self.optimizers: list[torch.optim.Optimizer] = []
        self.tensors: list[tuple[torch.Tensor, Trail]] = []
        self.aliases: dict[int, str] = {}
        """The user's names for modules and optimizers that may first be met inside something else."""
        self._postponed: deque[tuple[Any, Trail]] = deque()

    def add(self, roots: Iterable[Root], *, libraries: bool = True) -> None:
        """Without `libraries`, their objects wait for a later call, since they lead everywhere by poor names."""
        queue = deque((root.value, Trail(root.name, root, library=root.library)) for root in roots)
        self._drain(queue, libraries=libraries)
        if libraries:
            self._drain(self._postponed, libraries=True)

    def on(self, device: str) -> list[Held]:
        return [each for each in self.held.values() if each.device == device and each.size]

    def of(self, tensor: torch.Tensor) -> list[Held]:
        return [self.held[block.key] for block in tensors.blocks(tensor) if block.key in self.held]

    def count(self, tensor: torch.Tensor, trail: Trail, kind: str) -> Iterator[tuple[Held, bool]]:
        """Enter a tensor's storages, and give each with whether it is new."""
        for block in tensors.blocks(tensor):
            if known := self.held.get(block.key):
                yield known, False
                continue
            share = 1 if trail.weight == 1 else max(1.0, trail.weight / block.sharers)
            shape, item_size = tensors.layout(tensors.graph_owner(tensor))
            held = Held(block.key, block.device, round(block.size * share), shape, item_size, _name(trail), kind, trail)
            held.has_graph, held.tensor = tensors.has_graph(tensor), tensor
            self.held[block.key] = held
            yield held, True

    def _drain(self, queue: deque[tuple[Any, Trail]], *, libraries: bool) -> None:
        while queue:
            obj, trail = queue.popleft()
            if self.cut_short and trail.depth > 1:  # The variables' own tensors are counted whatever the time.
                continue
            shape = self.reader.shape(obj)
            if id(obj) in self.visited or is_boundary(obj, shape) or shape.cls is types.FrameType:
                continue
            is_optimizer = not shape.module and is_a(obj, torch.optim.Optimizer)
            foreign = shape.kind is Kind.INSTANCE and not (shape.user or shape.module or is_optimizer)
            if foreign and trail.depth and not libraries:
                self._postponed.append((obj, trail))
                continue
            self.effort -= 1
            self.cut_short |= self.effort <= 0 or (not self.effort % 256 and not self.within_limits())
            self.visited[id(obj)] = (obj, None)
            if shape.module:
                trail = self._enter_module(obj, trail)
            elif is_optimizer:
                self.optimizers.append(obj)
                name = self.aliases.get(id(obj), "optimizer" if trail.library else trail.path)
                trail = trail._replace(path=name, role=tree.OPTIMIZER, library=False)
            elif shape.kind is Kind.TENSOR:
                self._enter_tensor(obj, trail)
            elif shape.kind is Kind.ARRAY:
                self._enter_array(obj, trail)
            elif shape.user and trail.library:
                trail = trail._replace(path=tree.class_name(obj), library=False)
            if trail.depth < (1 if self.cut_short else _MAX_DEPTH):
                queue += self._onwards(obj, shape, trail, foreign=foreign)

    def _onwards(
        self, obj: Any, shape: objects.ClassLayout, trail: Trail, *, foreign: bool
    ) -> Iterator[tuple[Any, Trail]]:
        if shape.module:  # Its `forward` names the fields of a batch.
            vocabulary.learn_class(shape.cls)
        edges, weight = self.edges(obj, shape) if shape.kind is not Kind.CONTAINER or shape.dict_slot else [], 1.0
        siblings = trail.siblings
        if shape.kind is Kind.CONTAINER:
            size = objects.length(obj, shape)
            if size > MAX_NAMED_ELEMENTS or (items := grouped_elements(obj, shape, size)) is None:
                most = max(8, _MOST_ELEMENTS // trail.siblings)
                items = [(tree.EVERY, value) for _, value in objects.elements(obj, shape, most)]
                weight, siblings = size / max(1, len(items)), siblings * max(1, len(items))
            edges = items + edges
        for label, value in edges:
            inner = self.reader.shape(value)
            if inner.kind in (Kind.ATOM, Kind.BUFFER) or id(value) in self.visited:
                continue
            if inner.kind is Kind.CONTAINER and not inner.dict_slot and not inner.container.__len__(value):
                continue
            label = vocabulary.public(label, [obj])
            path, role, library, attribute = trail.path + label, trail.role, trail.library, trail.attribute
            if label.startswith((".<closure>.", ".<locals>.", ".<default>.")):
                path = label.rpartition(".")[2]
            elif label == ".grad" and shape.kind is Kind.TENSOR:
                path, role = trail.path, tree.GRADIENTS
            elif role == tree.OPTIMIZER:
                path = trail.path
            elif shape.module and label[1:-1].isdigit():
                path = trail.path + tree.EVERY
            elif label.startswith("."):
                is_inside = foreign or (inner.kind is Kind.INSTANCE and not inner.module)
                library |= label.startswith("._") and not shape.user and is_inside
                library |= label == "._trainer"
                attribute = label[1:] if shape.user and not inner.module else attribute
            onward = (role, trail.module, library, trail.weight * weight, trail.depth + 1, attribute, siblings)
            yield value, Trail(path, trail.root, *onward)

    def _enter_module(self, module: torch.nn.Module, trail: Trail) -> Trail:
        path, parent = trail.path, trail.module
        if parent is None or trail.library or not path.startswith(parent.path):
            poor = trail.library or path == "self"
            path, parent = self.aliases.get(id(module), tree.class_name(module) if poor else path), None
        # Wrappers add a level that the user did not write.
        path = path.removesuffix("._orig_mod").removesuffix("._checkpoint_wrapped_module")
        entry = self.modules[id(module)] = ModuleEntry(module, path, parent)
        for buffer in dict.values(self.reader.variables(module).get("_buffers") or {}):
            if is_a(buffer, torch.Tensor):
                self._claim(buffer, trail._replace(path=path, module=entry), tree.PARAMETERS)
        return trail._replace(path=path, module=entry, library=False, role="", attribute="")

    def _enter_tensor(self, tensor: torch.Tensor, trail: Trail) -> None:
        if is_a(tensor, torch.nn.Parameter):
            self._claim(tensor, trail, tree.PARAMETERS)
        elif trail.role:
            self._claim(tensor, trail, trail.role)
        else:
            self.tensors.append((tensor, trail))
            for held, _ in self.count(tensor, trail, tree.TENSORS):
                # A variable that is one element of a list, such as the latest, does not take it from the list.
                if held.kind == tree.TENSORS and trail.path.endswith(tree.EVERY) and not held.trail.depth:
                    held.holder, held.trail = _name(trail), trail

    def _claim(self, tensor: torch.Tensor, trail: Trail, kind: str) -> None:
        """The model's state keeps its kind even if an alias, such as a state dict, was met first."""
        # A wrapper, such as a DTensor, keeps its data in its attributes.
        wrapped = () if tensors.blocks(tensor) else dict.values(self.reader.variables(tensor))
        for inner in (tensor, *(each for each in wrapped if is_a(each, torch.Tensor))):
            for held, new in self.count(inner, trail, kind):
                if new or held.kind == tree.TENSORS:
                    owner = trail.module if trail.role != tree.OPTIMIZER else None
                    held.kind, held.trail, held.module = kind, trail, owner
                    held.holder = owner.lineage()[0].path if owner else _name(trail)
                    held.trainable = kind == tree.PARAMETERS and tensors.requires_grad(tensor)

    def _enter_array(self, array: Any, trail: Trail) -> None:
        block = tensors.array_block(array)
        if block.key not in self.held and not block.borrowed:
            plain = np.ndarray.view(array, np.ndarray)
            size, name = round(block.size * max(1.0, trail.weight / block.sharers)), _name(trail)
            self.held[block.key] = Held(block.key, "host", size, plain.shape, plain.itemsize, name, tree.ARRAYS, trail)


def _name(trail: Trail) -> str:
    """Inside a library's objects, only the variable or the last attribute says anything."""
    path = trail.path
    if trail.library and not trail.root.library:
        last = _LAST_ATTRIBUTE.search(path)
        path = f"{trail.root.name}'s {last[1]}{last[2]}" if last else path
    elif trail.library:
        path = trail.root.name
    return path if len(path) <= tree.MAX_HOLDER_CHARS else f"{path[:40]}...{path[-60:]}"
