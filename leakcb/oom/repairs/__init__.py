"""Chooses the advice for each cause. What is already in force, or could not help, is left out.

The candidates are `Repair` values, and `choice.py` picks among them. All their sentences are in `wording.py`, and
the user's options in `settings.py`.
"""

# A repair is offered if what remains takes at most this share of the room, since a step needs some too.
FITTING_SHARE = 0.9
MOST_REPAIRS = 2
