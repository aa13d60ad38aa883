"""Growth that no variable accounts for: wider searches of the heap, then garbage, then native memory."""
