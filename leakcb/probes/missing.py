"""How a probe says that a reading cannot be had here."""


class MissingReading(Exception):
    """The system offers no such reading. The text says why, and is shown to the user once."""
