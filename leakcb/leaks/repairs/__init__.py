"""Fits a holder's fix to what its items are and to how the code reads them. The sentences are in `wording.py`."""
