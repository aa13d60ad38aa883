"""Variables and containers that grow: what piles up in each, on which line, and whether anything will stop it."""
