"""Private. How the ranks of a job agree, without a collective call."""
