"""`checkpoint` saves through the Trainer, or through a plain loop's own function."""

from leakcb.policy.actions.base import BuiltIn


class Action(BuiltIn):
    """The actions that are written after it wait until it has saved."""

    saves = True
