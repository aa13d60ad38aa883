"""Private. Numbers in, evidence and forecasts out. Imports no torch."""
