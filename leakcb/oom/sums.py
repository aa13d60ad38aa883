"""Adds up the sizes of storages."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from typing import TypeVar

from leakcb.heap.inventory import Held

Key = TypeVar("Key")


def size_of(storages: Iterable[Held]) -> int:
    return sum(each.size for each in storages)


def sizes_by(storages: Iterable[Held], key: Callable[[Held], Key]) -> Counter[Key]:
    sizes: Counter[Key] = Counter()
    for each in storages:
        sizes[key(each)] += each.size
    return sizes
