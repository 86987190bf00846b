"""Writes a config as commented YAML, with the common settings or with all. It imports no TensorFlow."""

import json
import textwrap
from collections.abc import Collection
from typing import Any

import yaml
from pydantic import BaseModel

from mtd_tf.runs.config.sections import Config

_COMMON = {
    "data": "source modality",
    "threat": "epsilon",
    "pool": "n k architectures",
    "training": "method effort epochs",
    "decision": "false_alarms review",
    "audit": "effort samples benign",
    "export": "to",
    "rotation": "replace",
}
_COMMON_FOR_MODALITY = {
    "image": {"data": "test", "image": "size preprocess", "threat": "norm sticker rotation"},
    "signal": {"data": "test", "signal": "shape ecg context rate leads", "threat": "norm"},
    "table": {
        "data": "label group time test",
        "table": "columns",
        "threat": "norm columns max_columns relations benign_attacks",
    },
    "text": {"data": "label group time test", "text": "column", "threat": "edits"},
}
_SHORT_FORM = "# These are the common settings. `mtd-tf init --all` prints the others too."
_DEFAULTS = (
    "# A line such as `#k: 3` shows a default, which training may adapt to the data. Remove its # to set it."
)


def by_dotted_key(config: Config, *, stated_only: bool = False) -> dict[str, Any]:
    """The settings that apply to the config's kind of data, as `{"pool.k": 3, ...}`."""
    flat: dict[str, Any] = {}
    dump = config.model_dump(mode="json", exclude=config.unused_sections, exclude_unset=stated_only)
    for name, value in dump.items():
        flat |= {f"{name}.{key}": value[key] for key in value} if isinstance(value, dict) else {name: value}
    return flat


def common_keys(config: Config) -> set[str]:
    """The settings that users of the config's kind of data change. A plug-in's section counts whole."""
    own = _COMMON_FOR_MODALITY.get(config.modality or "", {"data": "label test"})
    listed = {f"{name}.{key}" for name, keys in [*_COMMON.items(), *own.items()] for key in keys.split()}
    plugged_in = {key for key in by_dotted_key(config) if key.partition(".")[0] not in Config.model_fields}
    return {"name", "seed"} | listed | plugged_in


def as_stated(config: Config, *, all_settings: bool = False) -> str:
    """A config whose data was not read. Unstated settings are comments, so training still infers them."""
    stated = set(by_dotted_key(config, stated_only=True))
    shown = set(by_dotted_key(config)) if all_settings else common_keys(config) | stated
    return commented(config, shown, unset=shown - stated)


def commented(config: Config, shown: Collection[str], unset: Collection[str] = ()) -> str:
    """The settings `shown`, each with its meaning. Those that are `unset` are commented out.

    The seed is left out, since this text gets shown and shared.
    """
    is_short = by_dotted_key(config).keys() - set(shown)
    notes = [note for note, applies in ((_SHORT_FORM, is_short), (_DEFAULTS, unset)) if applies]
    lines = _lines(config.with_values(seed=None), "", shown, unset)
    return "\n".join([*notes, "", *lines]).lstrip() + "\n"


def _lines(section: BaseModel, prefix: str, shown: Collection[str], unset: Collection[str]) -> list[str]:
    lines = []
    for name, value in section:
        if isinstance(value, BaseModel) and not prefix:
            if inner := _lines(value, f"{name}.", shown, unset):
                lines += ["", f"# {value.__doc__}", f"{name}:", *(f"  {line}" for line in inner)]
        elif prefix + name in shown:
            meaning = type(section).model_fields[name].description or ""
            lines += [f"# {line}" for line in textwrap.wrap(meaning, 110)]
            lines += [f"#{line}" if prefix + name in unset else line for line in _entry(section, name)]
    return lines


def _entry(section: BaseModel, name: str) -> list[str]:
    value = getattr(section, name)
    if isinstance(value, dict) and value and all(isinstance(rule, BaseModel) for rule in value.values()):
        return [f"{name}:", *(f"  {_one_line(key, rule)}" for key, rule in value.items())]
    style = None if isinstance(value, list | tuple) else False
    entry = section.model_dump(mode="json", include={name})
    return yaml.safe_dump(entry, sort_keys=False, default_flow_style=style, allow_unicode=True).splitlines()


def _one_line(name: str, rule: BaseModel) -> str:
    """`name: {key: value}`, without the keys that are unset."""
    is_bare = name.isidentifier() and yaml.safe_load(name) == name
    values = rule.model_dump(mode="json", exclude_none=True)
    text = yaml.safe_dump(values, sort_keys=False, default_flow_style=True, allow_unicode=True, width=10**9)
    return f"{name if is_bare else json.dumps(name, ensure_ascii=False)}: {text.strip()}"
