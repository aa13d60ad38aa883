"""`leakcb run`. `outside` is the launcher's process, which never imports torch; `inside` runs in the script's."""

from __future__ import annotations


def main(arguments: list[str]) -> int:
    # Not at the top: every Python process of the job imports this package.
    from leakcb.launcher.outside.command import run

    return run(arguments)
