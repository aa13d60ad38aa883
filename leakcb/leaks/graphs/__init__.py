"""Asks by experiment whether earlier steps' autograd graphs are still alive, and what keeps them."""
