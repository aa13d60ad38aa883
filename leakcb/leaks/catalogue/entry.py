"""What the catalogue says of one holder. Every name in an entry is a library's, and never a user's."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from leakcb.model.advice import Wording


class GrowthKind(enum.Enum):
    """What the library's design says of the growth."""

    KEPT = enum.auto()
    """It may be meant, so it is judged like a list of the user's."""
    RESULTS = enum.auto()
    """It is meant for the length of one pass."""
    UNUSED = enum.auto()
    """It ends with the pass, but nobody needs it, so it is worth a note."""
    CACHE = enum.auto()
    """It stops if the keys repeat."""
    BACKLOG = enum.auto()
    """It is work that waits, which is a leak once it has kept rising."""
    NEVER_INTENDED = enum.auto()
    """It is always a bug, so it is a leak at once."""


class Attribute(NamedTuple):
    """An attribute of a library's class or of a subclass. `owner` is `package.Class`; both fields are patterns."""

    owner: str
    name: str


class Instance(NamedTuple):
    """Any object of a library's class, given as a pattern for `package.Class`."""

    cls: str
    subclasses: bool = True


class Global(NamedTuple):
    """A variable of a library's module, with dots for what is inside it."""

    module: str
    name: str


class RootPattern(NamedTuple):
    """A pattern for the name that `heap/roots.py` gives to a registry of which there are many."""

    name: str


HolderPattern = Attribute | Instance | Global | RootPattern


@dataclass(frozen=True, eq=False)
class KnownHolder:
    """In `why` and `fix`, `{name}` is the holder and `{owner}` the object that has it, as the user would type them."""

    name: str
    places: tuple[HolderPattern, ...]
    """Empty for a holder that no walk can reach."""
    why: str
    fix: str
    added_by: str
    """A pattern for the library's functions that add to it, by which the user's line is found."""
    growth: GrowthKind = GrowthKind.KEPT
    limit: str = ""
    """The owner's attribute that has the most items it will keep, if that is a positive number."""
    watchable: bool = True
    """False if the line on which it is seen to grow is not the one to change, as when another thread adds to it."""
    when: Callable[[dict[str, Any], str], bool] | None = None
    """A further test, of the owner's `__dict__` and the attribute's name. It must not run the user's code."""
    way_round: str = ""
    """Takes the place of the fix where another library's line adds to it."""

    @property
    def is_global(self) -> bool:
        return any(isinstance(place, (Global, RootPattern)) for place in self.places)

    @functools.cached_property
    def wording(self) -> Wording:
        return Wording(self.why, self.fix, way_round=self.way_round)
