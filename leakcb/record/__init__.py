"""The files of a run: its record and its TensorBoard events. Writes both, and reads the record. Imports no torch."""
