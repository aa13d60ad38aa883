"""The one loop (sample, detect, inspect, judge, act), and the interface through which the adapters drive it.

An `Engine` opens a `Stage` for each fit, test or plain loop. `Progress` counts the stage's steps, and most steps end
there. When work is due, the `Observer` samples, inspects and raises alarms, and the stage records them and acts.
"""
