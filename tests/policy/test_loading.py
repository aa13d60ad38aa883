import copy
import functools
import pickle
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from hydra.utils import instantiate
from omegaconf import OmegaConf

from leakcb.policy.loading import load_policy
from leakcb.policy.presets import PRESETS, preset_path
from leakcb.policy.schema import TRIGGERS, ActionSpec

GIB = 1 << 30
WARN = {"growing": ["warn"], "leak": ["warn"], "pressure": [], "oom_soon": ["warn"], "oom": ["warn"]}
EMPTY_CACHE = WARN | {"pressure": ["empty_cache"]}
SNAPSHOT = EMPTY_CACHE | {trigger: ["warn", "snapshot"] for trigger in ("leak", "oom_soon", "oom")}
GUARD = SNAPSHOT | {"oom_soon": ["warn", "snapshot", "checkpoint", "abort"]}
ABORT = SNAPSHOT | {trigger: ["warn", "snapshot", "checkpoint", "abort"] for trigger in ("leak", "oom_soon")}


def names(policy):
    return {trigger: [action.name for action in actions] for trigger, actions in policy.actions.items()}


def page(event, channel="general"):
    return event, channel


@dataclass
class Pager:
    channels: list[str]

    def __call__(self, event):
        return event, self.channels


async def page_later(event):
    return event


@pytest.mark.parametrize(
    ("preset", "expected"),
    [("warn", WARN), ("empty_cache", EMPTY_CACHE), ("snapshot", SNAPSHOT), ("guard", GUARD), ("abort", ABORT)],
)
def test_each_preset_adds_to_the_one_before(preset, expected):
    policy = load_policy(preset)
    assert names(policy) == expected
    assert tuple(policy.actions) == TRIGGERS
    assert (policy.pressure_at, policy.memory_limit, policy.ignore) == (0.9, {}, ())
    assert policy.oom_soon_at == (0.9 if preset == "guard" else 0)
    assert load_policy(preset_path(preset)) == policy
    assert load_policy(preset.upper().replace("_", "-")) == policy


def test_every_preset_file_is_listed():
    assert {path.stem for path in preset_path("warn").parent.iterdir()} == set(PRESETS)


@pytest.mark.parametrize("nothing", [None, {}, OmegaConf.create()])
def test_no_policy_is_the_warn_preset(nothing):
    assert load_policy(nothing) == load_policy() == load_policy("warn")


@pytest.mark.parametrize(("preset", "allowed"), [("warn", []), ("abort", ["yaml"])])
def test_presets_import_no_framework(preset, allowed):
    code = (
        f"import sys; from leakcb.policy.loading import load_policy; load_policy({preset!r});"
        "print(sorted({'torch', 'hydra', 'omegaconf', 'yaml', 'chardet'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == str(allowed)


def test_keywords_replace_their_key_and_leave_the_rest():
    base = load_policy("abort", memory_limit={"cuda": "1GiB"}, ignore="replay")
    policy = load_policy(base, on_leak="warn", memory_limit="2GiB")
    assert names(policy) == ABORT | {"leak": ["warn"]}
    assert (policy.memory_limit, policy.ignore) == ({"host": 2 * GIB}, ("replay",))
    assert names(base) == ABORT
    assert load_policy(base) == base


@pytest.mark.parametrize(
    "value",
    [
        ["warn", "abort"],
        ("Warn", " ABORT "),
        "warn, abort",
        [{"warn": None}, {"abort": {}}],
        {"warn": None, "abort": None},
        OmegaConf.create(["warn", "abort"]),
    ],
)
def test_spellings_of_a_list_of_actions(value):
    assert load_policy(on_leak=value).actions["leak"] == (ActionSpec("warn"), ActionSpec("abort"))


@pytest.mark.parametrize("value", [[], None, False, "", "none", "Off"])
def test_spellings_of_no_action(value):
    assert load_policy(on_growing=value).actions["growing"] == ()


@pytest.mark.parametrize(
    ("action", "options"),
    [
        ("empty_cache", {"cooldown": 60}),
        ({"empty_cache": {"cooldown": 0}}, {"cooldown": 0}),
        ({"empty_cache": {"Cooldown": "30s"}}, {"cooldown": 30}),
        ({"empty_cache": {"cooldown": "1.5 min"}}, {"cooldown": 90}),
        ("snapshot", {"keep": 5}),
        ({"snapshot": {"keep": "2"}}, {"keep": 2}),
    ],
)
def test_options_are_filled_with_defaults(action, options):
    assert load_policy(on_leak=[action]).actions["leak"][0].options == options


@pytest.mark.parametrize("value", [0.8, "0.8", "80%", " 80 % "])
def test_spellings_of_a_share(value):
    assert load_policy(pressure_at=value).pressure_at == 0.8


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("512MB", {"host": 512_000_000}),
        (" 1.5 gib ", {"host": 3 * GIB // 2}),
        ("8G", {"host": 8 * GIB}),
        ("1e9", {"host": 10**9}),
        (1e9, {"host": 10**9}),
        ("auto", {}),
        ({"CPU": "1GiB", "cuda": "2GiB", "CUDA:1": "3GiB"}, {"host": GIB, "cuda": 2 * GIB, "cuda:1": 3 * GIB}),
        ({"mps:0": "1GiB", "xpu:1": "2GiB", "host": None}, {"mps": GIB, "xpu:1": 2 * GIB}),
    ],
)
def test_spellings_of_a_limit(value, expected):
    assert load_policy(memory_limit=value).memory_limit == expected


def test_holders_keep_their_case():
    assert load_policy(ignore="Agent.replay, cache").ignore == ("Agent.replay", "cache")


@pytest.mark.parametrize(
    ("action", "name", "result"),
    [
        (page, "page", "general"),
        (functools.partial(page, channel="ml"), "page", "ml"),
        (Pager(["ml"]), "Pager", ["ml"]),
        ({"_target_": f"{__name__}.page", "_partial_": True, "channel": "ml"}, f"{__name__}.page", "ml"),
        ({"_target_": f"{__name__}.Pager", "channels": ["ml"]}, f"{__name__}.Pager", ["ml"]),
    ],
)
def test_own_actions_survive_copying_and_get_the_event(action, name, result):
    policy = load_policy(on_leak=action)
    for twin in (policy, copy.deepcopy(policy), pickle.loads(pickle.dumps(policy))):
        (own,) = twin.actions["leak"]
        assert (own.name, own.function("event")) == (name, ("event", result))


def test_a_callable_is_used_as_it_is_even_under_a_built_in_name():
    def abort(event):
        return event

    assert load_policy(on_oom=["warn", abort]).actions["oom"][1].function is abort


@pytest.mark.parametrize("convert", ["none", "partial", "object", "all"])
def test_actions_that_hydra_has_already_built(convert):
    config = {
        "_target_": "leakcb.policy.loading.load_policy",
        "_convert_": convert,
        "policy": {"on_leak": ["warn", {"_target_": f"{__name__}.page", "_partial_": True}]},
        "on_oom": [{"_target_": f"{__name__}.Pager", "channels": ["ml"]}],
    }
    policy = instantiate(config)
    assert policy.actions["leak"][1].function("event") == ("event", "general")
    assert policy.actions["oom"][0].function("event") == ("event", ["ml"])


def test_a_dictconfig_is_resolved_against_its_app_and_left_unchanged():
    app = OmegaConf.create({"ram": "2GiB", "leaks": {"memory_limit": "${ram}"}})
    assert load_policy(app.leaks).memory_limit == {"host": 2 * GIB}
    assert OmegaConf.to_container(app.leaks) == {"memory_limit": "${ram}"}


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ("abrot", "'abrot' is neither a preset nor a file; did you mean 'abort'?"),
        (["warn"], "['warn'] is not a mapping"),
        ({"on_leek": "warn"}, "on_leek: 'warn': 'on_leek' is not a key; did you mean 'on_leak'?"),
        ({"oom": "warn"}, "did you mean 'on_oom'?"),
        ({"policy": {"on_leak": "warn"}}, "give what is under 'policy' as the policy"),
        ({"on_leak": "warn", "ON_LEAK": "abort"}, "on_leak is given twice"),
        ({"on_leak": ["snapshop"]}, "on_leak: 'snapshop' is not an action; did you mean 'snapshot'?"),
        ({"on_leak": True}, "on_leak: True is not an action"),
        ({"on_leak": [{"empty_cache": None, "cooldown": 3}]}, "like `empty_cache: {cooldown: 30}`"),
        ({"on_leak": [{"warn": {"keep": 1}}]}, "on_leak: warn: takes no options"),
        ({"on_leak": [{"snapshot": 3}]}, "snapshot: 3 is not a mapping of options; write it like {keep: 5}"),
        ({"on_leak": [{"snapshot": {"kep": 3}}]}, "snapshot: 'kep' is not an option; did you mean 'keep'?"),
        ({"on_leak": [{"snapshot": {"keep": 0}}]}, "keep: 0 is not a whole number"),
        ({"on_leak": [{"snapshot": {"keep": 1.5}}]}, "keep: 1.5 is not a whole number"),
        ({"on_leak": [{"snapshot": {"keep": True}}]}, "keep: True is not a whole number"),
        ({"on_leak": [{"empty_cache": {"cooldown": -1}}]}, "cooldown: -1 is not a time"),
        ({"on_leak": [{"empty_cache": {"cooldown": "30 steps"}}]}, "cooldown: '30 steps' is not a time"),
        ({"on_oom": ["abort"]}, "on_oom: 'abort' cannot run while an out-of-memory error is passing through"),
        ({"on_oom": ["checkpoint"]}, "put it under on_oom_soon"),
        ({"on_leak": lambda: None}, "<lambda> cannot be called with one Event"),
        ({"on_leak": page_later}, "page_later is async"),
        ({"on_leak": {"_target_": f"{__name__}.page"}}, "a function needs `_partial_: true`"),
        ({"on_leak": {"_target_": "builtins.list"}}, "builtins.list gave [], which is not callable"),
        ({"on_leak": {"_target_": "no_such_module.page"}}, "_target_ 'no_such_module.page' cannot be built"),
        ({"oom_soon_at": "soon"}, "oom_soon_at: 'soon' is not a share"),
        ({"pressure_at": 90}, "pressure_at: 90 is more than the whole limit; did you mean 90%?"),
        *(({"pressure_at": bad}, f"pressure_at: {bad!r} is not a share") for bad in (0, "120%", "0,9", "nan", True)),
        ({"memory_limit": 16}, "memory_limit: 16 is only 16 bytes; give a unit"),
        *(({"memory_limit": bad}, f"memory_limit: {bad!r} is not a size") for bad in (-1, "1,5GB", "80%", True)),
        ({"memory_limit": {"cdua": "1GB"}}, "'cdua' is not a kind of memory; did you mean 'cuda'?"),
        ({"memory_limit": {"cuda:x": "1GB"}}, "'cuda:x' is not a device"),
        ({"memory_limit": {"host": "1GB", "cpu": "2GB"}}, "'cpu' gives the limit of host twice"),
        ({"ignore": [3]}, "ignore: 3 is not a holder's name"),
        (OmegaConf.create({"memory_limit": "???"}), "memory_limit: Missing mandatory value"),
    ],
)
def test_a_bad_policy_says_what_is_wrong(policy, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        load_policy(policy)


def test_a_misspelt_keyword_is_refused():
    with pytest.raises(ValueError, match="did you mean 'memory_limit'"):
        load_policy(mem_limit="1GB")


def test_the_policy_in_the_reference_loads(tmp_path):
    reference = (Path(__file__).parents[2] / "docs" / "policy.md").read_text(encoding="utf-8")
    (tmp_path / "leaks.yaml").write_text(re.search(r"```yaml\n(.*?)```", reference, re.DOTALL)[1])
    policy = load_policy(tmp_path / "leaks.yaml")
    assert names(policy)["leak"] == ["warn", "snapshot", "abort"]
    assert policy.actions["pressure"] == (ActionSpec("empty_cache", {"cooldown": 30}),)
