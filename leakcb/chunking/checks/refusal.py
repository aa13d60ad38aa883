"""The errors with which a helper declines to give a wrong result."""

from __future__ import annotations

AMONG_THE_INPUTS = "Pass it among the inputs, as in chunked_apply(lambda x, m: fn(x, mask=m), x, mask)"


class Refusal(ValueError):
    """The split call would not give the unsplit result."""


class OutputMismatch(ValueError):
    """A chunk's output cannot be joined with the others. In a trial, another number of rows may mend that."""


class Unrepeatable(Exception):
    """The function gave two results for the same rows and the same random state, so nothing can be compared."""


def depends_on_split(cause: str, remedy: str) -> Refusal:
    return Refusal(f"the result depends on the split: {cause}. {remedy}, or pass verify=False to accept that.")
