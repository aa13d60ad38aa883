"""Runs a failed step again, on copies of the user's objects whose tensors have shapes and no data.

It runs the user's code, so it is only for an error that is about to end the process. `steps.py` finds what to run,
`copies.py` makes what it runs on, `hollow.py` and `operators.py` stand in for torch, and `runner.py` joins them.
"""
