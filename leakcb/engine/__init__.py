"""Private. The one loop (sample, detect, diagnose, act, report), and the interface that adapters drive it through."""
