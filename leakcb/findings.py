"""Pickles made by the first release look for these classes here."""

from leakcb.model.findings import Event, Finding, LeakError, Location

__all__ = ["Event", "Finding", "LeakError", "Location"]
