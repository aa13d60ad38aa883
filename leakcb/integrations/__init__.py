"""What users call: the monitor, the callback, the test helper and the notebook's magics.

Each translates a framework's hooks for the engine, and decides nothing.
"""
