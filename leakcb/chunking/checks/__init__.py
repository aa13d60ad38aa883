"""Finds out, before any real work, whether a split call would give another result than the unsplit one.

`trials` calls the user's function without leaving a trace, `verify` decides which trials to make and when, and `rows`
compares their outputs. A `watcher` sees the calls that the function makes to torch.
"""
