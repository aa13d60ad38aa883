"""Private. `leakcb report`: text, JSON and HTML. Imports no torch."""
