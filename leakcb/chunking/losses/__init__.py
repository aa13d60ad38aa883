"""Works out how much each chunk's loss counts towards the whole batch's.

`terms` takes a loss apart, `observing` reads the terms of trials, `plan` decides from those how each term combines,
and `shares` applies that plan to the real chunks.
"""
