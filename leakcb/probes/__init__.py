"""Private. Probes read numbers; they keep no history and decide nothing."""
