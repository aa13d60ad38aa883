"""These tests run out of memory, so each has a process of its own, as the cluster's tests do."""

from cluster.conftest import collect_ignore_glob, launch, python

__all__ = ["collect_ignore_glob", "launch", "python"]
