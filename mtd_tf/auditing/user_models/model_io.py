"""A user's model with declared inputs and one output, and the user's data matched to those inputs."""

from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from mtd_tf.core.errors import InputError, suggest
from mtd_tf.defense.classifiers import input_spec, is_pool

_USUAL_NAMES = ("logits", "scores", "probabilities", "probs", "predictions")


def takes_columns(spec: Any) -> bool:
    """Whether a model's input is a table: a list or dict of one value per row."""
    is_nested = isinstance(spec, dict | list | tuple)
    return is_nested and all(tuple(own.shape[1:]) in ((), (1,)) for own in tf.nest.flatten(spec))


def choose_output(shapes: Mapping[str, Any], classes: int, wanted: str | int | None) -> str:
    """The name of the output that holds the class scores.

    Args:
        shapes: Each output's shape, in the model's order.
        classes: How many classes the labels need at least.
        wanted: The user's choice: a name, or a place from 0.
    """
    if wanted is not None:
        places = {str(place): name for place, name in enumerate(shapes)} | {name: name for name in shapes}
        if str(wanted) not in places:
            raise InputError(f"The model has no output {wanted!r}. {suggest(str(wanted), shapes)}")
        return places[str(wanted)]
    widths = {name: max((2, *(size or 2 for size in s[1:]))) for name, s in shapes.items() if len(s) <= 2}
    fitting = [name for name, width in widths.items() if width == classes]
    fitting = fitting or [name for name, width in widths.items() if width > classes]
    usual = [name for name in _USUAL_NAMES if name in fitting]
    if len(shapes) == 1 or usual or len(fitting) == 1:
        return (usual or fitting or list(shapes))[0]
    listed = ", ".join(f"{name!r} {tuple(shape)}" for name, shape in shapes.items())
    raise InputError(
        f"The model gives {listed}. Say which one output holds the class scores: output=NAME in Python, "
        "--output NAME on the command line."
    )


def is_several(x: Any, rows: int | None) -> bool:
    """Whether `x` holds an array per input, and is not a list of rows."""
    if isinstance(x, list | tuple):
        are_arrays = all(np.ndim(part) and hasattr(part, "shape") and len(part) == rows for part in x)
        return are_arrays and len(x) != rows
    return isinstance(x, Mapping)


def declared(model: Any, x: Any, rows: int) -> keras.Model:
    """A layer or a subclassed model behind `keras.Input`s that suit `x`. Any other model as it is."""
    is_model = isinstance(model, keras.Model)
    if is_model and (is_pool(model) or input_spec(model) is not None or isinstance(x, pd.DataFrame)):
        return model
    several = is_several(x, rows)
    keys = list(x) if isinstance(x, Mapping) else []
    arrays = [np.asarray(part) for part in (x.values() if keys else x if several else [x])]
    names = [key if str(key).isidentifier() and key != model.name else None for key in keys]
    names = names or [f"x{place}" for place in range(len(arrays))]
    for attempt in range(4):
        parts = [_placeholder(array, name, attempt) for array, name in zip(arrays, names, strict=True)]
        raw = dict(zip(keys, parts, strict=True)) if keys else parts if several else parts[0]
        try:
            return keras.Model(raw, model(raw), name=model.name)
        except (ValueError, TypeError, RuntimeError, NotImplementedError) as error:
            failure = error
    if is_model and not several:
        return model
    shapes = [array.shape for array in arrays]
    raise InputError(f"{model.name} cannot be called on inputs of the shapes {shapes}.") from failure


def _placeholder(array: np.ndarray, name: str | None, attempt: int) -> keras.KerasTensor:
    """Whole numbers may be wanted in any of several dtypes."""
    own, kind = array.dtype.name, array.dtype.kind
    dtype = {"f": "float32", "b": own}.get(kind, "string")
    if kind in "iu":
        dtype = ("float32", own, "int32", "int64")[attempt]
    return keras.Input(array.shape[1:], dtype=dtype, name=name)


def input_names(model: keras.Model) -> list[str]:
    """In the order of `tf.nest.flatten`."""
    spec = input_spec(model)
    return sorted(spec) if isinstance(spec, dict) else [raw.name for raw in model.inputs]


def with_one_output(model: keras.Model, classes: int, wanted: str | int | None) -> keras.Model:
    """The same layers, giving only the class scores."""
    if is_pool(model) or not getattr(model, "outputs", None):
        if wanted is not None:
            raise InputError(f"{model.name} declares no outputs to choose from. Leave out the output.")
        return model
    is_stack = isinstance(model, keras.Sequential)
    given = model.layers[-1].output if is_stack else model.output
    if isinstance(given, dict) and len(given) == len(model.outputs):
        names = sorted(given)
    else:
        names = list(getattr(model, "output_names", []))
        names = names if len(set(names)) == len(model.outputs) else list(map(str, range(len(model.outputs))))
    outputs = dict(zip(names, model.outputs, strict=True))
    name = choose_output({name: output.shape for name, output in outputs.items()}, classes, wanted)
    if len(outputs) == 1:
        return model
    return keras.Model(model.inputs[0] if is_stack else model.input, outputs[name], name=model.name)


def matched(model: keras.Model, x: Any) -> tuple[list[Any], list[str] | None]:
    """An array for each of the model's inputs, and the keys under which `x` holds them, if it has keys."""
    names = input_names(model)
    if hasattr(x, "keys"):
        keys = {str(key).lower(): key for key in x} | {key: key for key in x}
        found = [keys.get(name, keys.get(name.lower())) for name in names]
        if None not in found:
            return [x[key] for key in found], [str(key) for key in found]
    elif isinstance(x, list | tuple) and len(x) == len(names):
        if not isinstance(input_spec(model), dict) or len(names) == 1:
            return list(x), None
    elif len(names) == 1:
        return [x], None
    as_list = "" if isinstance(input_spec(model), dict) else ", or a list in that order"
    form = f"a dict with those keys{as_list}"
    raise InputError(
        f"{model.name} takes the inputs {names}. Give {form}; in a .npz file, an array of each name, and `y`."
    )


def arranged(parts: list[np.ndarray], keys: list[str] | None) -> Any:
    """The way back from `matched`: a dict, a list or one array."""
    if keys is not None:
        return dict(zip(keys, parts, strict=True))
    return parts if len(parts) > 1 else parts[0]


def simplified(model: keras.Model) -> keras.Model:
    """The same layers, with a dict in place of a list of columns, or an array in place of a dict of one."""
    spec = input_spec(model)
    if is_pool(model) or isinstance(spec, dict) == takes_columns(spec):
        return model
    if takes_columns(spec):
        columns = dict(zip(input_names(model), model.inputs, strict=True))
        return keras.Model(columns, model.outputs[0], name=model.name)
    return keras.Model(model.inputs[0], model.outputs[0], name=model.name) if len(spec) == 1 else model


def simplified_data(
    model: keras.Model, simple: keras.Model, xs: list[Any]
) -> tuple[list[Any], Callable[[Any], Any] | None]:
    """Each of `xs` as the `simplified` model takes it, and the way back to the form of the first."""
    if not takes_columns(input_spec(simple)):
        keys = matched(model, xs[0])[1]
        return [matched(model, x)[0][0] for x in xs], lambda audited: arranged([audited], keys)
    if hasattr(xs[0], "keys"):
        return xs, None
    names = input_names(model)
    named = [dict(zip(names, matched(model, x)[0], strict=True)) for x in xs]
    return named, lambda audited: [audited[name] for name in names]
