"""Chooses the advice for each cause. What is already in force, or could not help, is left out.

The choices are `Repair` values. All their sentences are in `wording.py`, and each framework's options in `settings.py`.
"""

# A repair is offered if what remains takes at most this share of the room, since a step needs some too.
FITTING_SHARE = 0.9
MOST_REPAIRS = 2
