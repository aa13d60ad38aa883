"""Reads numbers from the system and the devices. Probes keep no history and decide nothing."""
