"""What a walk finds: memory by path, with the elements of a container sharing the path `[*]`."""

from __future__ import annotations

import re
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from leakcb.heap import vocabulary
from leakcb.heap.objects import is_a, of_class
from leakcb.heap.roots import Name
from leakcb.support import user_code

Path = tuple[Any, ...]
"""A `Name`, then labels."""
Tally = dict[Any, float]
"""Counts by the keys below, bytes by (device, role), and tensors by (device, role, TENSORS)."""

PYTHON, VIEWED, TENSORS, GRAPHS, HANDLES, OPAQUE, ERRORS = (
    "python bytes",
    "viewed bytes",
    "tensors",
    "tensors with a graph",
    "handles",
    "objects of unknown size",
    "exceptions",
)
SHARED = "bytes in shared memory"
UNTOUCHED = "bytes in pages that are not resident yet"
"""How much further arrays that were made in advance can raise the resident memory as they are filled."""
PARAMETERS, GRADIENTS, OPTIMIZER, GRAPH, ARRAYS = "parameters", "gradients", "optimizer state", "graph", "arrays"
STATE = (PARAMETERS, GRADIENTS, OPTIMIZER)
EVERY = "[*]"
MAX_HOLDER_CHARS = 110
# The allocators of CUDA and XPU never hand out less than this.
_DEVICE_BLOCK_BYTES = 512
# The shortest ways to some of a Lightning Trainer's objects, and what its users type for them.
_PUBLIC_ROUTES = (
    (r"\._accelerator_connector\.(_strategy_flag|strategy)\b", ".strategy"),
    (r"(?<=trainer)\.strategy\.optimizers\b", ".optimizers"),
)


class Node:
    """The objects at one path. It refers to some of them, so it must not outlive the pause in which it was made."""

    __slots__ = ("aliases", "children", "count", "example", "graph", "graphs", "items", "own", "owner", "total")

    def __init__(self, example: Any = None, owner: Any = None) -> None:
        self.children: dict[Any, Node] = {}
        self.count = 0.0
        """How many objects have this path. 0 where the object is counted under another path."""
        self.items = 0.0
        self.own: Tally = {}
        self.total: Tally = {}
        self.example, self.owner = example, owner
        self.graph: torch.Tensor | None = None
        self.graphs: tuple[torch.Tensor, ...] = ()
        """Several of the tensors with a graph, where a census has asked for them."""
        self.aliases: list[tuple[Any, Any]] = []
        """Other names of the object: a `Name`, or a label with its owner."""

    def add(self, key: Any, amount: float) -> None:
        self.own[key] = self.own.get(key, 0) + amount

    def absorb(self, other: Node, weight: float) -> None:
        if not self.count:
            self.example, self.owner = other.example, other.owner
        self.count += other.count * weight
        self.items += other.items * weight
        if self.graph is None:
            self.graph = other.graph
        self.graphs += other.graphs
        for key, amount in other.own.items():
            self.add(key, amount * weight)
        for label, child in other.children.items():
            (self.children.get(label) or self.children.setdefault(label, Node())).absorb(child, weight)

    def sum_up(self) -> Tally:
        self.total = total = dict(self.own) if self.children else self.own
        for child in self.children.values():
            for key, amount in child.sum_up().items():
                total[key] = total.get(key, 0) + amount
        return total

    def descendants(self, path: Path = ()) -> Iterator[tuple[Path, Node]]:
        pending = [(path, self)]
        for prefix, parent in pending:  # The list grows, so this goes breadth first.
            for label, child in parent.children.items():
                pending.append(((*prefix, label), child))
                yield pending[-1]

    def along(self, path: Path) -> list[Node]:
        """The nodes on a path, as far as it exists."""
        nodes = [self]
        for label in path:
            if label not in nodes[-1].children:
                break
            nodes.append(nodes[-1].children[label])
        return nodes[1:]


def data_bytes(tally: Mapping[Any, float], device: str | None = None) -> float:
    """The bytes in tensors and arrays."""
    return sum(n for key, n in tally.items() if type(key) is tuple and len(key) == 2 and device in (None, key[0]))


def bytes_by_memory(tally: Mapping[Any, float]) -> dict[str, float]:
    """The bytes that a tally takes in each memory. Python objects are on the host, also those of a device's tensors."""
    sizes = {"host": tally.get(PYTHON, 0)}
    for key, size in tally.items():
        if type(key) is tuple and len(key) == 2:
            least = _DEVICE_BLOCK_BYTES * tally.get((*key, TENSORS), 0) if ":" in key[0] else 0
            sizes[key[0]] = sizes.get(key[0], 0) + max(size, least, key=abs)
    return sizes


def all_bytes(tally: Mapping[Any, float]) -> float:
    return data_bytes(tally) + tally.get(PYTHON, 0)


def class_name(obj: object) -> str:
    return str(of_class(obj if is_a(obj, type) else type(obj), "__name__"))  # type: ignore[arg-type]


def is_users(obj: object) -> bool:
    """Whether the user wrote this function, this class or this object's class."""
    if type(obj) is type(is_users):
        return user_code.is_user_file(obj.__code__.co_filename)  # type: ignore[attr-defined]
    cls: Any = obj if is_a(obj, type) else type(obj)
    # FSDP2 and parametrizations give the user's module a subclass of their own making.
    classes = (cls,) if cls is obj else (cls, *of_class(cls, "__bases__"))
    return any(user_code.is_user_module(of_class(each, "__dict__").get("__module__")) for each in classes)


def is_users_code(owner: object) -> bool:
    """Whether the user wrote this function or generator."""
    code = _code(owner)
    return code is not None and user_code.is_user_file(code.co_filename)


def render(path: Path, nodes: list[Node], *, with_data: bool = False) -> str:
    """A path in the user's terms, with the function in which it can be typed.

    `with_data` keeps every key, for an answer that goes to the caller and to no file.
    """
    text, function = expression(path, nodes, with_data=with_data)
    suffix = f" in {_shortened(function, MAX_HOLDER_CHARS // 2)}()" if function else ""
    return _shortened(text, MAX_HOLDER_CHARS - len(suffix)) + suffix


def expression(path: Path, nodes: list[Node], *, with_data: bool = False) -> tuple[str, str]:
    """The text, and the function whose variable it starts with, if any.

    It starts again at a variable that a function has captured, and past a library's insides at the user's own class.
    """
    name: Name = path[0]
    path = path if with_data else _without_data(path, nodes)
    text, function = name.text, name.scope.name if name.scope else ""
    inside_library = name.library or name.text == "self"
    for label, node in zip(path[1:], nodes[1:], strict=False):
        if label.startswith(".<"):
            if is_users_code(node.owner):
                text, function = label.rpartition(".")[2], _function_name(node.owner)
                inside_library = text == "self"
                continue
            if label.endswith(".self") and node.owner is not None:
                text, function, inside_library = class_name(node.example), "", True
                continue
        elif label.startswith("."):
            label = _public_label(node.owner, label)
            if not is_users(node.owner):
                inside_library |= not is_a(node.owner, (torch.nn.Module, DataLoader, Dataset))
            elif inside_library:
                text, function, inside_library = class_name(node.owner), "", False
        text += label
    for private, public in _PUBLIC_ROUTES:
        text = re.sub(private, public, text)
    return text + "".join(path[max(1, len(nodes)) :]), function


def _without_data(path: Path, nodes: list[Node]) -> Path:
    """The path may go on below its last node, into the fields of a container's elements."""
    nodes = nodes + (nodes[-1].along(path[len(nodes) :]) if nodes else [])
    owners = [node.owner for node in nodes]
    labels = (vocabulary.public(label, owners[: depth + 1]) for depth, label in enumerate(path) if depth)
    return (path[0], *labels)


def _public_label(owner: object, label: str) -> str:
    """`.experiment` for a library's `._experiment`, if a property of that name reads it."""
    for cls in of_class(type(owner), "__mro__") if label.startswith("._") else ():
        if type(found := of_class(cls, "__dict__").get(label[2:])) is property:
            code = _code(found.fget)
            is_librarys = code is not None and not user_code.is_user_file(code.co_filename)
            return f".{label[2:]}" if code and is_librarys and label[1:] in code.co_names else label
    return label


def _code(owner: Any) -> types.CodeType | None:
    if type(owner) is types.GeneratorType:
        return owner.gi_code
    return owner.__code__ if type(owner) is types.FunctionType else None


def _function_name(owner: Any) -> str:
    """For a lambda, the function around it."""
    return next((part for part in reversed(owner.__qualname__.split(".")) if not part.startswith("<")), "<lambda>")


def _shortened(text: str, room: int) -> str:
    return text if len(text) <= room else f"{text[: room // 3]}...{text[3 - 2 * room // 3 :]}"
