"""The plain data that the other packages exchange, and its printed form. Imports no torch."""
