"""How the ranks of a job agree on a step to stop at, and share findings, without a collective call."""
