"""Plain dicts and lists in place of OmegaConf's containers, which are slow and hold on to the app's whole config."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from leakcb.policy.schema import PolicyConfig

# No policy is nested this deeply, so the limit only stops a container that holds itself.
MAX_DEPTH = 16


def plain(value: Any, depth: int = 0) -> Any:
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf and isinstance(value, omegaconf.Container):
        with _short_errors():
            # INSTANTIATE gives back an action that is a dataclass, which OmegaConf took apart when Hydra built it.
            value = omegaconf.OmegaConf.to_container(
                value, resolve=True, throw_on_missing=True, structured_config_mode=omegaconf.SCMode.INSTANTIATE
            )
    if isinstance(value, PolicyConfig):
        value = vars(value)
    if callable(value) or not isinstance(value, Mapping | list | tuple | set | frozenset):
        return value
    if depth >= MAX_DEPTH:
        raise ValueError(f"it is over the limit of {MAX_DEPTH} levels of nesting")
    if isinstance(value, Mapping):
        return {key: plain(item, depth + 1) for key, item in value.items()}
    # Every rank must get the same order, and a set's differs from process to process.
    items = sorted(value, key=str) if isinstance(value, set | frozenset) else value
    return [plain(item, depth + 1) for item in items]


def interpolated(document: Any) -> Any:
    """A file's data with each `${...}` resolved, as Hydra would."""
    document = plain(document)
    if not isinstance(document, dict) or "${" not in repr(document):
        return document
    from omegaconf import OmegaConf

    with _short_errors():
        config = OmegaConf.create(document)
    return plain(config)


@contextmanager
def _short_errors() -> Iterator[None]:
    from omegaconf.errors import OmegaConfBaseException

    try:
        yield
    except OmegaConfBaseException as error:
        raise ValueError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
