"""Private. Plain data: findings, evidence, gauges, positions and sizes. Imports no torch."""
