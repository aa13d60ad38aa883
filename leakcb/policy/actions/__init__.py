"""The built-in actions that run at once. `checkpoint` and `abort` are requests, which the engine carries out."""
