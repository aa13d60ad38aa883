"""Ways to notice that a split call would give another result than the unsplit one."""
