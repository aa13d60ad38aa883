"""Offer leakcb's presets to every Hydra app, as the config group `leakcb_policy`.

Hydra runs this file in every app of the environment, so it imports leakcb only once the group is asked for. It is
a source of its own, rather than a folder on the search path, so that it can answer for nothing but that group.
"""

from __future__ import annotations

from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import OmegaConf

_GROUP = "leakcb_policy"


class LeakcbSearchPath(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        search_path.append(provider="leakcb", path="leakcb://presets")


class LeakcbPresets(ConfigSource):
    @staticmethod
    def scheme() -> str:
        return "leakcb"

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return config_path in ("", _GROUP)

    def is_config(self, config_path: str) -> bool:
        group, _, name = config_path.removesuffix(".yaml").partition("/")
        if group != _GROUP:
            return False
        from leakcb.policy.presets import PRESETS, SCHEMA

        return name in (*PRESETS, SCHEMA)

    def load_config(self, config_path: str) -> ConfigResult:
        from leakcb.policy.presets import SCHEMA, preset_path
        from leakcb.policy.schema import PolicyConfig

        name = config_path.removesuffix(".yaml").partition("/")[2]
        config = OmegaConf.structured(PolicyConfig) if name == SCHEMA else OmegaConf.load(preset_path(name))
        return ConfigResult(provider=self.provider, path=self.full_path(), config=config, header={"package": None})

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        if config_path == "" and results_filter != ObjectType.CONFIG:
            return [_GROUP]
        if config_path == _GROUP and results_filter != ObjectType.GROUP:
            from leakcb.policy.presets import PRESETS

            return sorted(PRESETS)
        return []
