"""Read a YAML file into plain data, however it was saved, and within fixed limits."""

from __future__ import annotations

import re
from collections import Counter
from pathlib import Path
from typing import Any

import yaml

from leakcb.policy.containers import MAX_DEPTH

# A policy is a few lines long, so these limits only stop a wrong file or one that expands without end.
MAX_BYTES = 64 * 1024
MAX_VALUES = 2000
# Interpolations that refer to each other multiply, as aliases do.
MAX_INTERPOLATIONS = 16
# A few accented letters fit many code pages, so the choice is limited to the encodings that the manual names.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be", "cp1252")
# Web pages and word processors put in no-break spaces and curly quotes, and characters that cannot be seen.
_PLAIN_CHARACTERS = str.maketrans("\xa0\u202f\u2018\u2019\u201c\u201d", "  ''\"\"", "\u200b\ufeff")


class _Loader(yaml.SafeLoader):
    """A safe loader that rejects repeated keys, and gives a line number for every bad value."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError):
            # PyYAML raises these for the date 2025-13-45, or for `!!bool maybe`.
            problem = f"this is no valid {node.tag.rpartition(':')[2]}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        # PyYAML would silently keep the last of two equal keys.
        seen = set()
        pairs = node.value if isinstance(node, yaml.MappingNode) else []
        for key, _ in pairs:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# Hydra reads `1e9` as a number, where YAML 1.1 wants `1.0e+9`.
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), "-+0123456789")


def read_text(path: Path) -> str:
    """The text of a user's file, in whichever encoding it was saved."""
    import chardet  # Not at the top: it takes 30 MiB, which a preset has no need of.

    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"the file is over the limit of {MAX_BYTES // 1024} KiB")
    encoding = chardet.detect(data, include_encodings=_ENCODINGS)["encoding"]
    if encoding is None:
        raise ValueError("the file is not YAML text, but binary data; save it as plain text, in UTF-8")
    return _tidy(data.decode(encoding, errors="replace"))


def parse_yaml(text: str) -> Any:
    """The one document, or None if it is empty. Raises ValueError if it is malformed or past a limit."""
    try:
        _check_limits(text)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        raise ValueError(_describe(error, text)) from None
    except yaml.YAMLError as error:
        raise ValueError(f"the file is not YAML text ({str(error).splitlines()[0]})") from None


def _tidy(text: str) -> str:
    """Undo what pasting from a web page, or an editor's Tab key, does to YAML. Lines keep their numbers."""
    text = text.translate(_PLAIN_CHARACTERS)
    text = re.sub(r"(?m)^```.*", "", text)
    # Beside lines indented with spaces, a tab's width would be a guess.
    if not re.search(r"(?m)^ +[^\s#]", text):
        text = re.sub(r"(?m)^\t+", lambda tabs: tabs[0].expandtabs(4), text)
    return text


def _check_limits(text: str) -> None:
    """Measure the document as if its aliases were expanded, without building it."""
    total = Counter[str]()
    size_by_anchor: dict[str | None, Counter[str]] = {}
    # For each collection that is still open: its anchor, and the total before it began.
    opened = []
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.ScalarEvent):
            size_by_anchor[event.anchor] = Counter(values=1, interpolations=event.value.count("${"))
            total += size_by_anchor[event.anchor]
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total.copy()))
            total["values"] += 1
            # Until it closes, an alias to this collection lies inside it, and so never ends.
            size_by_anchor[event.anchor] = Counter(values=MAX_VALUES)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            size_by_anchor[anchor] = total - before
        elif isinstance(event, yaml.AliasEvent):
            total.update(size_by_anchor.get(event.anchor))
        for count, limit, what in (
            (len(opened), MAX_DEPTH, "levels of nesting"),
            (total["values"], MAX_VALUES, "values, with aliases expanded"),
            (total["interpolations"], MAX_INTERPOLATIONS, "interpolations"),
        ):
            if count > limit:
                raise ValueError(f"the file is over the limit of {limit:,} {what}")


def _describe(error: yaml.MarkedYAMLError, text: str) -> str:
    problem = ", ".join(filter(None, (error.context, error.problem)))
    mark = error.problem_mark
    if mark is None:
        return problem
    line = "".join(text.splitlines()[mark.line : mark.line + 1])
    hint = "; use spaces in place of tabs" if "\t" in line else ""
    return f"line {mark.line + 1}, {line.strip()[:80]!r}: {problem}{hint}"
