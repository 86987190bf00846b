"""The JSON of TF Serving's REST predict call: a request as arrays, and arrays as a reply."""

import base64
import json
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import tensorflow as tf

from mtd_tf.core.errors import InputError, suggest

MOST_ROWS = 10_000
Specs = Mapping[str, tf.TensorSpec]
Arrays = dict[str, np.ndarray]

_JSON_TYPES: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "f": {int, float}}


class TooLarge(InputError):
    """A request that asks for more than the server takes at once."""


def parse_request(body: bytes) -> dict[str, Any]:
    """A request that holds a `signature_name`, and one of `instances` (rows) and `inputs` (columns)."""
    try:
        request = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise InputError(f"JSON Parse error: {error}") from None
    if not isinstance(request, dict) or not request.keys() & {"instances", "inputs"}:
        raise InputError("Missing 'inputs' or 'instances' key")
    if request.keys() >= {"instances", "inputs"}:
        raise InputError("Expecting only one of the keys 'inputs' and 'instances'")
    if not isinstance(name := request.get("signature_name", ""), str):
        raise InputError("'signature_name' key must be a string value.")
    return request | {"signature_name": name or "serving_default"}


def read_inputs(request: dict[str, Any], specs: Specs, boolean_words: Mapping[str, Sequence[str]]) -> Arrays:
    """An array for each input in `specs`. A value that its type cannot hold is refused, and never cast.

    Args:
        boolean_words: For each column of categories that is yes or no, its words for false and for true.
    """
    if "instances" in request:
        columns = _columns_of(request["instances"], specs)
    elif _is_named(request["inputs"]):
        columns = request["inputs"]
    else:
        columns = _only_input(request["inputs"], specs)
    if missing := [name for name in specs if name not in columns]:
        raise InputError(f"Missing named input: {missing[0]} in 'inputs' object.")
    return {name: _array(name, columns[name], spec, boolean_words.get(name)) for name, spec in specs.items()}


def request_body(signature: str, inputs: Arrays, *, by_row: bool) -> bytes:
    """A request for exactly these arrays. The caller's own text could mean something else to another parser."""
    as_strings: Any = np.frompyfunc(_as_string, 1, 1)
    columns = {name: (as_strings(x) if x.dtype == object else x).tolist() for name, x in inputs.items()}
    return json.dumps(
        {"signature_name": signature, "instances" if by_row else "inputs": _laid_out(columns, by_row)}
    ).encode()


def reply_body(outputs: Arrays, *, by_row: bool) -> bytes:
    """A single output goes without its name."""
    columns = {name: _plain(name, values) for name, values in outputs.items()}
    if by_row and len({values.shape[:1] for values in outputs.values()} | {()}) != 2:
        raise InputError("The outputs have no common batch size. Ask with 'inputs' in place of 'instances'.")
    return json.dumps({"predictions" if by_row else "outputs": _laid_out(columns, by_row)}).encode()


def replied_classes(reply: Mapping[str, Any]) -> np.ndarray:
    """The class numbers in an export's reply, or none if it has another form."""
    try:
        rows = reply.get("predictions") or [reply["outputs"]]
        return np.array([row["class_id"] for row in rows], np.int64).ravel()
    except (LookupError, TypeError, ValueError, OverflowError):
        return np.zeros(0, np.int64)


def _laid_out(columns: dict[str, Any], by_row: bool) -> Any:
    if len(columns) == 1:
        return next(iter(columns.values()))
    if by_row:
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return columns


def _is_base64(value: Any) -> bool:
    return isinstance(value, dict) and len(value) == 1 and isinstance(value.get("b64"), str)


def _is_named(value: Any) -> bool:
    return isinstance(value, dict) and not _is_base64(value)


def _only_input(values: Any, specs: Specs) -> dict[str, Any]:
    if len(specs) > 1:
        raise InputError(f"Expecting an object that names each input: {', '.join(specs)}")
    return dict.fromkeys(specs, values)


def _columns_of(rows: Any, specs: Specs) -> dict[str, Any]:
    if not isinstance(rows, list) or not rows:
        raise InputError("Expecting 'instances' to be a list with at least one value")
    if not _is_named(rows[0]):
        return _only_input(rows, specs)
    for place, row in enumerate(rows):
        if not isinstance(row, dict):
            problem = "It must be an object, as the first is."
        elif row.keys() == specs.keys():
            continue
        elif unknown := [name[:100] for name in row if name not in specs]:
            problem = f"There is no input {unknown[0]!r}. {suggest(unknown[0], specs)}"
        else:
            problem = f"Missing named input: {', '.join(name for name in specs if name not in row)}"
        raise InputError(f"Failed to process element: {place} of 'instances' list. {problem}")
    return {name: [row[name] for row in rows] for name in specs}


def _array(name: str, nested: Any, spec: tf.TensorSpec, words: Sequence[str] | None) -> np.ndarray:
    if isinstance(nested, list) and not 0 < len(nested) <= MOST_ROWS:
        raise InputError(f"`{name}` has {len(nested):,} rows. Send from 1 to {MOST_ROWS:,} at a time.")
    # Level by level, so that no Python loop visits each pixel.
    shape, values = [], [nested]
    while list in (kinds := set(map(type, values))):
        if len(kinds) > 1 or len(set(map(len, values))) > 1:
            raise InputError(f"The lists of `{name}` must all have the same length and depth.")
        shape.append(len(values[0]))
        values = list(chain.from_iterable(values))
    if not spec.shape.is_compatible_with(shape):
        wanted = ", ".join("any" if size is None else str(size) for size in spec.shape)
        raise InputError(f"`{name}` must have the shape [{wanted}]. Received: {shape[:10]}")
    # A text, unlike a table's column of categories, has no gaps.
    is_column = len(shape) == 1 and (spec.dtype.is_floating or (spec.dtype == tf.string and name != "inputs"))
    if is_column and kinds & {bool, type(None)}:
        values = [_cell(value, spec.dtype, words) for value in values]
        kinds = set(map(type, values))
    if spec.dtype == tf.string:
        return np.array([_bytes(name, value) for value in values], object).reshape(shape)
    dtype = np.dtype(spec.dtype.as_numpy_dtype)
    if wrong := kinds - _JSON_TYPES.get(dtype.kind, set()):
        raise _wrong_type(name, next(value for value in values if type(value) in wrong), dtype.name)
    try:
        with np.errstate(over="raise"):
            return np.array(values, dtype).reshape(shape)
    except (OverflowError, FloatingPointError):
        raise InputError(f"`{name}` holds a number that does not fit in {dtype.name}.") from None


def _cell(value: Any, dtype: tf.DType, words: Sequence[str] | None) -> Any:
    """Reads null as a gap, and a boolean as the column spells it. Other columns refuse it later."""
    if value is None:
        return "" if dtype == tf.string else np.nan
    if isinstance(value, bool) and dtype != tf.string:
        return float(value)
    return words[value] if isinstance(value, bool) and words else value


def _bytes(name: str, value: Any) -> bytes:
    try:
        if isinstance(value, str):
            return value.encode()
        if _is_base64(value):
            # TF Serving takes line breaks and missing padding too.
            text = "".join(value["b64"].split())
            return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        cause = "encode as UTF-8" if isinstance(value, str) else "base64 decode"
        raise InputError(f"Unable to {cause} a value of `{name}`.") from None
    raise _wrong_type(name, value, "string")


def _wrong_type(name: str, value: Any, expected: str) -> InputError:
    shown = "an object" if isinstance(value, dict) else json.dumps(value)[:50]
    advice = " Only a table's columns may have gaps." if value is None else ""
    return InputError(f"JSON Value: {shown} of `{name}` is not of expected type: {expected}.{advice}")


def _plain(name: str, values: np.ndarray) -> Any:
    if values.dtype == object:
        as_json = _as_base64 if name.endswith("_bytes") else bytes.decode
        values = np.asarray(np.frompyfunc(as_json, 1, 1)(values), object)
    elif values.dtype == np.float32:
        values = values.astype(str).astype(float)  # 0.2, and not 0.20000000298023224.
    return values.tolist()


def _as_base64(content: bytes) -> dict[str, str]:
    return {"b64": base64.b64encode(content).decode()}


def _as_string(content: bytes) -> str | dict[str, str]:
    try:
        return tf.compat.as_text(content)
    except UnicodeDecodeError:
        return _as_base64(content)
