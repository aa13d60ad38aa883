"""Private. What the user's code does with a holder: the line that adds to it, its bound and its clearing."""
