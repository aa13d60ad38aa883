"""The commands that read run records: `leakcb report`, as text, JSON or HTML, and `leakcb census`. Imports no torch."""
