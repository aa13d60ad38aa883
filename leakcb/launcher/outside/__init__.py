"""What runs in the launcher's own process. `command` starts it."""
