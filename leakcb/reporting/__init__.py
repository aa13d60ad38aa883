"""Private. The console, TensorBoard, the run record and the report. Imports no torch."""
