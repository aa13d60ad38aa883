"""Check one value of a policy, in any of its spellings. Errors name the value; the caller adds the file and key."""

from __future__ import annotations

import difflib
import functools
import inspect
import math
import re
import reprlib
import unicodedata
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from leakcb.model.gauges import DEVICE_KINDS
from leakcb.model.sizes import MIB, parse_bytes
from leakcb.policy.schema import BUILT_INS, ActionSpec

_MEMORIES = ("host", "cpu", *sorted(DEVICE_KINDS))
_SECONDS = {"": 1, "s": 1, "sec": 1, "seconds": 1, "m": 60, "min": 60, "minutes": 60, "h": 3600}

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 100
show = _short.repr


@contextmanager
def within(place: str) -> Iterator[None]:
    """Put `place` in front of the message of a ValueError."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from error.__cause__


def canonical(name: object) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def suggest(name: object, choices: Collection[str]) -> str:
    nearest = difflib.get_close_matches(canonical(name), choices, n=1, cutoff=0.5)
    opening = f"did you mean {nearest[0]!r}? The" if nearest else "the"
    return f"{opening} choices are {', '.join(choices)}"


def choose(name: object, choices: Collection[str], what: str) -> str:
    if canonical(name) not in choices:
        raise ValueError(f"{show(name)} is not {what}; {suggest(name, choices)}")
    return canonical(name)


def parse_actions(value: Any, trigger: str) -> tuple[ActionSpec, ...]:
    if value is False or (isinstance(value, str) and canonical(value) in ("none", "off")):
        return ()
    if isinstance(value, dict) and "_target_" not in value:
        value = [{name: options} for name, options in value.items()]
    actions = tuple(map(_action, _items(value)))
    for action in actions:
        if trigger == "oom" and action.built_in in ("checkpoint", "abort"):
            raise ValueError(
                f"{action.name!r} cannot run while an out-of-memory error is passing through; put it under on_oom_soon"
            )
    return actions


def parse_share(value: Any, default: float) -> float:
    if value is None:
        return default
    text = str(value).strip()
    is_percentage = text.endswith("%")
    share = _number(text[:-1]) / 100 if is_percentage else _number(text)
    if 0 < share <= 1:
        return share
    if 1 < share <= 100 and not is_percentage:
        raise ValueError(f"{show(value)} is more than the whole limit; did you mean {share:g}%?")
    raise ValueError(f"{show(value)} is not a share of the limit, above 0 and up to 100%; write it like 90% or 0.9")


def parse_limits(value: Any) -> dict[str, int]:
    limits: dict[str, int | None] = {}
    sizes = value if isinstance(value, dict) else {"host": value}
    for key, size in sizes.items():
        memory = _memory(key)
        if memory in limits:
            raise ValueError(f"{show(key)} gives the limit of {memory} twice")
        limits[memory] = _limit(size)
    return {memory: size for memory, size in limits.items() if size is not None}


def parse_holders(value: Any) -> tuple[str, ...]:
    holders = _items(value)
    for holder in holders:
        if not isinstance(holder, str) or not holder.strip():
            raise ValueError(f"{show(holder)} is not a holder's name; write it like replay or agent.replay")
    # An accent may have been saved as a character of its own, but in Python's names it is part of its letter.
    return tuple(unicodedata.normalize("NFC", holder.strip()) for holder in holders)


def _items(value: Any) -> list[Any]:
    if isinstance(value, str):
        return [part for part in value.split(",") if part.strip()]
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _number(value: object) -> float:
    """What is not a number gives NaN, which fails every range check."""
    try:
        return float(str(value))
    except ValueError:
        return math.nan


def _memory(key: object) -> str:
    kind, colon, index = str(key).partition(":")
    kind = choose(kind, _MEMORIES, "a kind of memory")
    index = index.strip()
    if kind in DEVICE_KINDS and kind != "mps" and index.isdecimal():
        return f"{kind}:{int(index)}"
    if colon and index != "0":
        raise ValueError(f"{show(key)} is not a device; write it like host, cuda, cuda:0, mps or xpu:1")
    return "host" if kind == "cpu" else kind


def _limit(value: Any) -> int | None:
    if value is None or canonical(value) in ("auto", "none"):
        return None
    size = parse_bytes(value)
    if size < MIB:
        # `memory_limit: 16` is a forgotten unit, and would stop a healthy run at its first step.
        raise ValueError(f"{show(value)} is only {size:,} bytes; give a unit, like 16GiB or 512MB")
    return size


def _action(item: Any) -> ActionSpec:
    if isinstance(item, dict) and "_target_" in item:
        return _own_action(_instantiate(item), str(item["_target_"]))
    if callable(item):
        function = item.func if isinstance(item, functools.partial) else item
        return _own_action(item, getattr(function, "__name__", type(function).__name__))
    if isinstance(item, str):
        item = {item: None}
    if not isinstance(item, dict) or len(item) != 1:
        raise ValueError(
            f"{show(item)} is not an action; give a name, a name with options like "
            "`empty_cache: {cooldown: 30}`, a callable or a _target_"
        )
    ((name, options),) = item.items()
    name = choose(name, BUILT_INS, "an action")
    with within(name):
        return ActionSpec(name, _options({} if options is None else options, BUILT_INS[name]))


def _options(given: Any, defaults: dict[str, Any]) -> dict[str, Any]:
    if given != {} and not defaults:
        raise ValueError(f"takes no options, but has {show(given)}")
    if not isinstance(given, dict):
        example = ", ".join(f"{option}: {default:g}" for option, default in defaults.items())
        raise ValueError(f"{show(given)} is not a mapping of options; write it like {{{example}}}")
    options = dict(defaults)
    for option, value in given.items():
        option = choose(option, defaults, "an option")
        # An option is a time if its default is a float, and a count if that is an int.
        parse = _seconds if isinstance(defaults[option], float) else _count
        with within(option):
            options[option] = parse(value)
    return options


def _seconds(value: Any) -> float:
    match = re.fullmatch(r"(.*\d\.?)\s*([a-z]*)", str(value).strip().lower())
    seconds = _number(match[1]) * _SECONDS.get(match[2], math.nan) if match else math.nan
    if not 0 <= seconds < math.inf:
        raise ValueError(f"{show(value)} is not a time; write it like 30, in seconds, or like 30s, 5min or 1h")
    return seconds


def _count(value: Any) -> int:
    count = _number(value)
    if not (count >= 1 and count.is_integer()):
        raise ValueError(f"{show(value)} is not a whole number of 1 or more")
    return int(count)


def _instantiate(config: dict[str, Any]) -> Any:
    from hydra.utils import instantiate

    try:
        return instantiate(config, _convert_=config.get("_convert_", "all"))
    except Exception as error:
        cause = error.__cause__ or error
        # Without `_partial_`, Hydra calls a function at once, and without its event.
        was_called = isinstance(cause, TypeError) and not config.get("_partial_")
        hint = "; a function needs `_partial_: true`" if was_called else ""
        raise ValueError(f"_target_ {show(config['_target_'])} cannot be built: {cause}{hint}") from error


def _own_action(function: Any, name: str) -> ActionSpec:
    if not callable(function):
        raise ValueError(f"{name} gave {show(function)}, which is not callable; a function needs `_partial_: true`")
    if inspect.iscoroutinefunction(function):
        raise ValueError(f"{name} is async, and nothing would await it; give a plain function")
    action = ActionSpec(name, function=function)
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # Some functions written in C have none.
        return action
    try:
        signature.bind(None)
    except TypeError as error:
        raise ValueError(f"{name} cannot be called with one Event: {error}") from None
    return action
