"""Finds growth in numbers, and forecasts when it will reach a limit. It imports no torch.

`curves.py` follows the gauges, `series.py` one holder's sizes, and `closeness.py` the levels that `guard` acts on.
"""
