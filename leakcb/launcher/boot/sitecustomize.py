"""`leakcb run` puts this folder on PYTHONPATH, so each Python process of the job runs this before its own code."""

import os
import sys


def _start() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")  # the one that this file hides
    except ModuleNotFoundError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)
        _attach()


def _attach() -> None:
    if "LEAKCB_RUN" not in os.environ:
        return
    try:
        from leakcb.launcher.inside import attach
    except (ImportError, SyntaxError, TypeError):  # the job has started a Python of another environment
        return
    attach.start()


_start()
