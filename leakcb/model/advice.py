"""Advice as data: which repair applies, and the names from the user's code that it is about."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Wording:
    """The Why and Fix rows of one repair. Braces in them stand for the fields of an `Advice`."""

    why: str
    fix: str
    if_intended: str = ""
    """Follows the fix, and says how to silence a finding on growth that the user wants."""
    way_round: str = ""
    """Takes the place of the fix where the line is a library's: what the user can do in their own file."""


@dataclass(frozen=True)
class Advice:
    """It becomes text only when a finding is shown, so no decision can depend on how it is worded."""

    wording: Wording
    name: str = "it"
    """The holder, as the user would type it."""
    value: str = ""
    """The expression that the line stores, if a method can be called on it."""
    owner: str = ""
    """The object that has the holder."""
    library: str = ""
    """The library's class or function that keeps the holder."""
    method: str = ""
    """The owner's method that empties the holder."""
    others: tuple[str, ...] = ()
    """Further holders with the same fault."""
    repair: Wording | None = None
    """Where the Fix row comes from, if the usual one for this reason cannot be applied."""
    when: str = ""
    """Set only where the line is a library's: when the user's own code can act, such as `after that call`."""

    @property
    def why(self) -> str:
        others = [f"The same goes for {other}." for other in self.others]
        return " ".join([self._fill(self.wording.why), *others])

    @property
    def fix(self) -> str:
        return f"{self.remedy} {self.chosen.if_intended}".rstrip()

    @property
    def remedy(self) -> str:
        """The Fix row without the way to silence the finding, which is no help once memory has run out."""
        return self._fill((self.when and self.chosen.way_round) or self.chosen.fix)

    @property
    def chosen(self) -> Wording:
        """The wording that the Fix row comes from."""
        return self.repair or self.wording

    def _fill(self, text: str) -> str:
        return text.format_map(vars(self) | {"value": self.value or "each value's "})
