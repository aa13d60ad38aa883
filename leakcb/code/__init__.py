"""Private. Answers every question about the user's code, from its bytecode and from tracing it.

Source files only supply the text that is shown. Code that was not read is unknown, and proves nothing.
"""
