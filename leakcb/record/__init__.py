"""Private. The run record and TensorBoard's events, written and read."""
