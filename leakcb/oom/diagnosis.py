"""What the test for one cause gives, and the shares of the memory by which all of them weigh."""

from __future__ import annotations

from typing import NamedTuple

# Growth or free pieces are to blame from this share of the memory in use, and growth with a finding from the second.
NOTABLE_SHARE, LEAST_SHARE = 0.1, 0.02
# One holder, or what lies outside torch, is the cause from this share of the memory.
MAIN_SHARE = 0.25


class Diagnosis(NamedTuple):
    """`rows` are further rows of the message, each with its label."""

    cause: str
    headline: str
    fixes: list[str]
    rows: tuple[tuple[str, str], ...] = ()
    grew: bool = False
    """Whether memory was seen to grow from step to step."""
