"""The errors with which a helper declines to give a wrong result."""

from __future__ import annotations

AMONG_THE_INPUTS = "Pass it among the inputs, as in chunked_apply(lambda x, m: fn(x, mask=m), x, mask)"


class Refusal(ValueError):
    """The split call would not give the unsplit result."""


class Misfit(ValueError):
    """A chunk's result does not have the form that the helper needs."""


class Unrepeatable(Exception):
    """The function gave two results for the same rows and the same random state, so nothing can be compared."""


def depends_on_split(cause: str, way_out: str) -> Refusal:
    return Refusal(f"the result depends on the split: {cause}. {way_out}, or pass verify=False to accept that.")
