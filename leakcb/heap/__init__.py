"""Reads the user's objects without running their code.

`references` says what one object refers to. Over it, `walk` adds up memory by path, and `paths` finds the paths to one
object. `scan` measures whole heaps in bulk, `garbage` finds what nothing reaches, and `graphs` looks into autograd.
"""
