"""Reads a config from a preset, a file and `--set`. It imports no TensorFlow."""

import re
from collections.abc import Iterable, Mapping
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar, get_args

import yaml
from pydantic import BaseModel, ValidationError

from mtd_tf.core.errors import InputError, suggest
from mtd_tf.modalities.catalog import MODALITIES, named_modality
from mtd_tf.runs.config.sections import Config, is_model_file
from mtd_tf.threats.settings import NO_STORED_TRANSFORMS, ThreatSettings

MAX_CONFIG_BYTES = 2_000_000

Model = TypeVar("Model", bound=BaseModel)
Overrides = Mapping[str, Any] | Iterable[str]
"""Dotted keys with their values, or `key=value` strings."""


class _Loader(yaml.SafeLoader):
    """Refuses what YAML would let pass unnoticed: a repeated key, and aliases, which can expand without end."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            start = self.peek_event().start_mark
            raise yaml.MarkedYAMLError(problem="aliases are not supported", problem_mark=start)
        return super().compose_node(parent, index)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if (name := str(key.value)) in seen:
                raise yaml.MarkedYAMLError(None, None, f"{key.value!r} is given twice", key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)


def _as_typed(loader: _Loader, node: yaml.ScalarNode) -> Any:
    """YAML 1.1 would turn the names `No`, `010`, `12:30` and `2024-01-31` into other things. They stay text,
    which a setting that wants a truth value or a number reads as one."""
    if node.value.lower() in ("true", "false"):
        return loader.construct_yaml_bool(node)
    is_plain = re.fullmatch(r"0|-?[1-9][0-9]*|0x[0-9a-fA-F]+", node.value)
    return loader.construct_yaml_int(node) if is_plain else node.value


for _kind in ("bool", "int", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _as_typed)


def preset_names() -> list[str]:
    files = resources.files("mtd_tf.configs").iterdir()
    return sorted(file.name.removesuffix(".yaml") for file in files if file.name.endswith(".yaml"))


def _preset_text(name: str) -> str:
    return (resources.files("mtd_tf.configs") / f"{name}.yaml").read_text(encoding="utf-8")


def preset_summary(name: str) -> str:
    """What a preset is for: the comment on its file's first line."""
    return _preset_text(name).partition("\n")[0].removeprefix("# ")


def parse_yaml(content: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        # The parser's message quotes the line, which may hold the seed.
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{origin}{line} is not valid YAML: {error.problem}.") from None
    except yaml.reader.ReaderError:
        raise InputError(f"{origin} is not UTF-8 text. Save it with the encoding UTF-8.") from None
    except (yaml.YAMLError, RecursionError, ValueError):
        raise InputError(f"{origin} is not valid YAML.") from None


def read_yaml(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise InputError(
            f"{path} is larger than {MAX_CONFIG_BYTES:,} bytes, which no config is. For data, use --data."
        )
    values = parse_yaml(path.read_bytes(), str(path))
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold `key: value` lines. `mtd-tf init` prints a config to start from.")
    return values


def merged(base: Mapping[str, Any], top: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in top.items():
        both_nest = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merged(result[key], value) if both_nest else value
    return result


def nested(overrides: Overrides) -> dict[str, Any]:
    """From dotted keys to the shape of a config."""
    if not isinstance(overrides, Mapping):
        parts = [override.partition("=") for override in overrides]
        if not all(equals for _, equals, _ in parts):
            raise InputError("--set takes dotted.key=value, such as --set pool.k=3.")
        overrides = {key.strip(): parse_yaml(value, f"The value of {key}") for key, _, value in parts}
    values: dict[str, Any] = {}
    for dotted, value in overrides.items():
        for key in reversed(dotted.split(".")):
            value = {key: value}
        values = merged(values, value)
    return values


def validated(kind: type[Model], values: Any, origin: str = "the config") -> Model:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problems = "\n".join(f"  {_problem(kind, details)}" for details in error.errors()[:10])
        raise InputError(f"Cannot use {origin}:\n{problems}") from None


def _problem(kind: Any, details: Any) -> str:
    place = ".".join(map(str, details["loc"]))
    if details["type"] != "extra_forbidden":
        message = details["msg"].removeprefix("Value error, ")
        return f"{place}: {message}" if place else message
    if place == "threat.transforms" or (place == "transforms" and kind is ThreatSettings):
        return f"{place}: {NO_STORED_TRANSFORMS}"
    for key in details["loc"][:-1]:
        if key in kind.model_fields:
            kind = _model_in(kind.model_fields[key].annotation)
        elif kind is Config:
            kind = type(MODALITIES[key].settings)
    return f"unknown key {place!r}. {suggest(str(details['loc'][-1]), kind.model_fields)}"


def _model_in(annotation: Any) -> Any:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_model_in, get_args(annotation))), None)


def read_threat(path: Path) -> dict[str, Any]:
    """A threat file holds the keys of the `threat` section, with or without that heading."""
    values = read_yaml(path)
    values = values.get("threat", values)
    return validated(ThreatSettings, values, str(path)).model_dump(exclude_unset=True)


def load_config(
    source: str | Path | Mapping[str, Any] | Config | None = None,
    *,
    data: str | Path | None = None,
    label: str | None = None,
    model: str | Path | None = None,
    overrides: Overrides = (),
) -> Config:
    """Reads and checks a config.

    Args:
        source: A preset's name, a YAML file or a mapping. `None`: the `digits` preset, or with `data`,
            whatever suits that data.
        data: A file, a folder or a named set, in place of the config's data.
        label: The column that holds the class.
        model: A `.keras` file: the pool is built from this network, and compared with it.
        overrides: Single values, such as `{"pool.k": 3}` or `["pool.k=3"]`.

    Returns:
        The `Config`, with every default filled in.

    Example:

    >>> mtd_tf.load_config("digits", overrides={"pool.k": 3}).pool.k
    3
    """
    if source is None and data is None:
        source = "digits"
    # YAML reads a section that holds only comments as null.
    sections = {*Config.model_fields, *MODALITIES} - {"name", "seed"}
    values = {
        key: value for key, value in _values_of(source).items() if value is not None or key not in sections
    }
    if data is not None:
        name = re.sub(r"[^\w.\-]+", "-", Path(data).resolve().name.split(".")[0]).strip("-.")[:100]
        # A path always means a path, even one that is spelled like a named set.
        where = str(Path(data).absolute()) if Path(data).exists() else str(data)
        values = merged(values, {"name": name or "run", "data": {"source": where}})
    if label is not None:
        values = merged(values, {"data": {"label": label}})
    if model is not None:
        if not is_model_file(str(model)):
            raise InputError(f"{model} is not a .keras file. Save the model with model.save('model.keras').")
        values = merged(values, {"pool": {"architectures": [str(model)], "baseline": str(model)}})
    return validated(Config, _anchored(merged(values, nested(overrides)), Path.cwd()))


def _values_of(source: str | Path | Mapping[str, Any] | Config | None) -> dict[str, Any]:
    if isinstance(source, Config):
        return source.model_dump(exclude_unset=True)
    if source is None or isinstance(source, Mapping):
        return dict(source or {})
    if source in preset_names():
        return {"name": source, **parse_yaml(_preset_text(str(source)), str(source))}
    path = Path(source)
    if not path.is_file():
        hint = suggest(str(source), preset_names())
        raise InputError(f"{str(source)!r} is neither a preset nor a YAML file. {hint}")
    name = re.sub(r"[^\w.\-]+", "-", path.stem).strip("-.") or "run"
    return _anchored({"name": name, **read_yaml(path)}, path.absolute().parent)


def _anchored(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Makes paths absolute, so that a run folder works from anywhere. Other faults are left to validation."""

    def anchor(value: Any, is_path: Any) -> Any:
        if isinstance(value, list):
            return [anchor(item, is_path) for item in value]
        is_wanted = isinstance(value, str | Path) and is_path(str(value))
        return str(folder / Path(value).expanduser()) if is_wanted else value

    for section, key, is_path in (
        ("data", "source", lambda text: not named_modality(text)),
        ("data", "test", bool),
        ("pool", "architectures", is_model_file),
        ("pool", "members", bool),
        ("pool", "baseline", bool),
        ("export", "to", bool),
    ):
        if isinstance(values.get(section), Mapping) and key in values[section]:
            values = merged(values, {section: {key: anchor(values[section][key], is_path)}})
    return values
