"""`abort` ends the run with a `LeakError`."""

from leakcb.policy.actions.base import BuiltIn


class Action(BuiltIn):
    """It comes last wherever it is written, since nothing could run after it."""

    stops = True
