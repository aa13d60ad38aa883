"""The holders inside libraries that are known to grow, each with its explanation and its remedy."""

from leakcb.leaks.catalogue import concurrency, hidden, pytorch, standard, trainers
from leakcb.leaks.catalogue.entry import KnownHolder

ENTRIES: tuple[KnownHolder, ...] = (
    *pytorch.ENTRIES,
    *trainers.ENTRIES,
    *concurrency.ENTRIES,
    *standard.ENTRIES,
    *hidden.ENTRIES,
)
"""Where two entries fit one holder, the earlier one is taken."""
