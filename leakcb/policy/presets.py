"""Where the presets are."""

from pathlib import Path

GROUP = "leakcb_policy"
PRESETS = ("warn", "empty_cache", "snapshot", "guard", "abort")
# The name under which Hydra finds `PolicyConfig`, at the root of every preset.
SCHEMA = "_schema"


def preset_path(name: str) -> Path:
    package = Path(__file__).resolve().parents[1]
    # A wheel has the presets inside the package, a checkout beside it.
    folder = package / "configs" / GROUP
    if not folder.is_dir():
        folder = package.parent / "configs" / GROUP
    return folder / f"{name}.yaml"
