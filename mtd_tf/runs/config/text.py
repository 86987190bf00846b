"""A config as commented YAML."""

import textwrap

import yaml
from pydantic import BaseModel

from mtd_tf.runs.config.sections import Config


def commented(config: Config) -> str:
    """Every setting with its meaning. The seed is left out, since this text gets shown and shared."""
    return "\n".join(_lines(config.model_copy(update={"seed": None}), config.unused_sections)) + "\n"


def _lines(section: BaseModel, unused: set[str]) -> list[str]:
    lines = []
    values = section.model_dump(mode="json")
    for name, value in section:
        if name in unused:
            continue
        if isinstance(value, BaseModel):
            lines += ["", f"# {value.__doc__}", f"{name}:", *(f"  {line}" for line in _lines(value, set()))]
            continue
        meaning = type(section).model_fields[name].description or ""
        lines += [f"# {line}" for line in textwrap.wrap(meaning, 100)]
        style = None if isinstance(value, list | tuple) else False
        entry = {name: values[name]}
        text = yaml.safe_dump(entry, sort_keys=False, default_flow_style=style, allow_unicode=True)
        lines += text.splitlines()
    return lines
