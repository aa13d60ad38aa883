"""Finds the line on which the C heap's live bytes rise and stay, in the user's code or in a library's.

`watch` reads the heap at each line, `passing` takes off what is freed again on another, and `result` picks the line.
"""
