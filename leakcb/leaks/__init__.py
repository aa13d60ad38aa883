"""Private. Finds the holder, the line and the cause, without running any of the user's code."""
