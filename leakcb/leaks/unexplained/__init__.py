"""Growth that no variable accounts for: wider searches of the heap, then garbage, then native memory.

Start at `detector`. `residual` measures the growth, `holder_search` has the order of the searches, and `explanation`
names the cause from what they have found.
"""
