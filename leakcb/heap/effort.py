"""How a walk shares its effort among the branches of the heap, and where it is told to look closely."""

from __future__ import annotations

import heapq
import itertools
from collections import deque
from dataclasses import dataclass, field
from typing import Any

Task = tuple[Any, ...]
"""Its last item is a list of one number, its breadth: the product of the numbers of siblings along its path."""
SAMPLES, DENSE_SAMPLES = 32, 2048
"""The elements that are read of a large container, and of one in focus."""


@dataclass
class Focus:
    """Objects that deserve more than their share of a walk. They go by id, so that none is kept alive."""

    route: set[int] = field(default_factory=set)
    """They lead to growth, and are followed first and however deep they lie."""
    members: dict[int, set[int]] = field(default_factory=dict)
    """By container, the elements that get a path of their own where a sample might miss them."""
    dense: set[int] = field(default_factory=set)
    """The containers whose elements differ too much for a small sample."""

    def covers(self, other: Focus) -> bool:
        has_members = all(members <= self.members.get(key, set()) for key, members in other.members.items())
        return has_members and other.route <= self.route and other.dense <= self.dense

    def add(self, other: Focus) -> None:
        self.route |= other.route
        self.dense |= other.dense
        for key, members in other.members.items():
            self.members.setdefault(key, set()).update(members)


def breadth(task: Task) -> float:
    return task[-1][0]  # type: ignore[no-any-return]


class Frontier(deque[Task]):
    """The objects still to be visited: nearest first, which gives the shortest names, until effort runs short."""

    _fair: list[tuple[float, int, Task]] | None = None

    def share_out(self) -> None:
        """From now on, take the narrowest branch first, so that one huge structure cannot use up all the effort."""
        if self._fair is None:
            self._fair, self._arrivals = [], itertools.count()

    def take(self) -> Task | None:
        if self._fair is None:
            return self.popleft() if self else None
        while self:
            task = self.popleft()
            heapq.heappush(self._fair, (breadth(task), next(self._arrivals), task))
        return heapq.heappop(self._fair)[-1] if self._fair else None

    @property
    def is_empty(self) -> bool:
        return not self and not self._fair
