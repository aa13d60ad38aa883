"""Turn a preset's name, a file, a mapping or a Hydra config into a checked `Policy`."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from leakcb.model.secrets import without_credentials
from leakcb.policy import values
from leakcb.policy.containers import interpolated, plain
from leakcb.policy.presets import GROUP, PRESETS, SCHEMA, preset_path
from leakcb.policy.schema import Policy, PolicyConfig
from leakcb.policy.values import canonical, choose, show, suggest, within

# LightningCLI tries these in order, and would turn a mapping into text if PathLike came first.
PolicySource = str | Mapping[Any, Any] | os.PathLike[str] | None

_KEYS = tuple(vars(PolicyConfig()))
_PARSERS: dict[str, Callable[[Any], Any]] = {
    "pressure_at": lambda value: values.parse_share(value, default=Policy.pressure_at),
    "oom_soon_at": lambda value: values.parse_share(value, default=Policy.oom_soon_at),
    "memory_limit": values.parse_limits,
    "ignore": values.parse_holders,
}


def load_policy(policy: PolicySource | Policy = "warn", **overrides: Any) -> Policy:
    """Load `policy`, with `overrides` on top. A key that is given replaces the whole value; the rest keep theirs.

    Raises ValueError for a bad policy and FileNotFoundError for a missing file. Hydra's global state is not touched.
    """
    if isinstance(policy, Policy):
        loaded = policy
    elif isinstance(policy, str) and canonical(policy) in PRESETS:
        loaded = _preset(canonical(policy))
    elif isinstance(policy, str | os.PathLike):
        path = _find(policy)
        with within(f"leakcb policy {path}"):
            loaded = _from_file(path)
    else:
        with within("leakcb policy"):
            loaded = _apply(_preset("warn"), policy)
    with within("leakcb policy keywords"):
        return _apply(loaded, overrides)


def _preset(name: str) -> Policy:
    if name == "warn":
        # It is the schema's defaults and no more, which spares most runs the import of a YAML parser.
        return _apply(Policy({}), PolicyConfig())
    return _from_yaml(preset_path(name).read_text("utf-8"))


def _find(policy: str | os.PathLike[str]) -> Path:
    path = Path(policy).expanduser()
    places = [path.absolute()]
    if "hydra.core.hydra_config" in sys.modules:
        from hydra.core.hydra_config import HydraConfig

        # Hydra may have moved the job into its output folder since the user typed the path.
        if HydraConfig.initialized():
            places.append(Path(HydraConfig.get().runtime.cwd, path))
    for place in places:
        if place.exists() and not place.is_dir():
            return place
    if isinstance(policy, str) and "://" in policy:
        raise FileNotFoundError(f"leakcb policy {without_credentials(policy)}: this is a URL; give a local file")
    if isinstance(policy, str) and not path.suffix and len(path.parts) <= 1:
        raise ValueError(f"leakcb policy: {show(policy)} is neither a preset nor a file; {suggest(policy, PRESETS)}")
    if places[-1].is_dir():
        raise ValueError(f"leakcb policy {places[-1]}: this is a folder; give a YAML file")
    raise FileNotFoundError(f"leakcb policy {places[-1]}: there is no such file")


def _from_file(path: Path) -> Policy:
    from leakcb.policy.files import read_text

    return _from_yaml(read_text(path))


def _from_yaml(text: str) -> Policy:
    from leakcb.policy.files import parse_yaml

    settings = interpolated(parse_yaml(text))
    defaults = settings.pop("defaults", None) if isinstance(settings, dict) else None
    with within("defaults"):
        base = "warn" if defaults is None else _base(defaults)
    return _apply(_preset(base), settings)


def _base(defaults: Any) -> str:
    """The preset that a file extends, so that a file in a Hydra group means the same when loaded by its path."""
    names = defaults if isinstance(defaults, list) else [defaults]
    if names[-1:] == ["_self_"]:
        names = names[:-1]
    if len(names) > 1:
        raise ValueError(f"{show(defaults)} needs Hydra to compose it; name one preset, like [abort, _self_]")
    if not names or names == [SCHEMA]:
        return "warn"
    name = str(names[0]).removeprefix(f"/{GROUP}/").removesuffix("@_here_")
    return choose(name, PRESETS, "a preset")


def _apply(policy: Policy, settings: Any) -> Policy:
    settings = plain(settings)
    if settings is None:
        return policy
    if not isinstance(settings, dict):
        raise ValueError(f"{show(settings)} is not a mapping of keys to values, like `on_leak: [warn, abort]`")
    seen = set()
    for written, value in settings.items():
        key = canonical(written)
        if key not in _KEYS:
            raise ValueError(f"{written}: {show(value)}: {show(written)} is not a key; {_advice(key, value)}")
        if key in seen:
            raise ValueError(f"{key} is given twice")
        seen.add(key)
        with within(str(written)):
            if key in _PARSERS:
                policy = replace(policy, **{key: _PARSERS[key](value)})
            else:
                trigger = key.removeprefix("on_")
                policy = replace(policy, actions={**policy.actions, trigger: values.parse_actions(value, trigger)})
    return policy


def _advice(key: str, value: Any) -> str:
    if isinstance(value, dict) and any(canonical(inner) in _KEYS for inner in value):
        # The user has passed a whole config, of which the policy is one part.
        return f"give what is under {key!r} as the policy, with its keys at the top"
    return suggest(f"on_{key}" if f"on_{key}" in _KEYS else key, _KEYS)
