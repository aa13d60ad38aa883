"""Private. Adapters translate a framework's hooks and decide nothing."""
