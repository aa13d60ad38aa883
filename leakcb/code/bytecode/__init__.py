"""Reads what a function does from its bytecode, which needs no source and cannot be out of date. Imports no torch."""
