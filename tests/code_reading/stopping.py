"""Compiles a small program that has no file, and stops it at its call of `fail`."""

import textwrap

from leakcb.code.liveness import StoppedProgram
from leakcb.support.frames import Call


def stopped_in_function(body, beside="", **variables):
    """The program and the call of `run(x)`, which has this body. `beside` is more code for the same module."""
    text = f"def run(x):\n{textwrap.indent(body, '  ')}\n{beside}"
    namespace = {"__name__": "job"}
    exec(compile(text, "job.py", "exec"), namespace)
    call = Call(namespace["run"].__code__, failing_line(text), namespace, list(variables.items()))
    return StoppedProgram([call]), call


def stopped_in_script(text):
    call = Call(compile(text, "job.py", "exec"), failing_line(text), {}, [])
    return StoppedProgram([call]), call


def failing_line(text):
    return next(number for number, line in enumerate(text.splitlines(), 1) if "fail(" in line)
