"""A Keras classifier or pool as a subject, with declared inputs and one output."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from mtd_tf.attacks.target import Target
from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError
from mtd_tf.core.inputs import Inputs
from mtd_tf.data.labels import classes_for_outputs
from mtd_tf.data.splits import Split
from mtd_tf.defense.classifiers import (
    as_tensors,
    declared_classes,
    input_spec,
    is_pool,
    members_of,
    network_of,
    scores_of,
    spec_of,
)
from mtd_tf.defense.voting import RandomSubsetVotingModel
from mtd_tf.modalities.arrays import shaped_for
from mtd_tf.modalities.base import Range
from mtd_tf.modalities.image.adapter import preprocessed
from mtd_tf.modalities.image.pixels import scales_bytes
from mtd_tf.modalities.image.settings import ImageSettings
from mtd_tf.modalities.model_files import load_model
from mtd_tf.modalities.multi_input.embeddings import vocabulary_sizes
from mtd_tf.modalities.multi_input.layout import JoinedModel, Layout
from mtd_tf.modalities.table.members.forms import Codes
from mtd_tf.subjects.base import Scenario, Subject
from mtd_tf.subjects.replies import choose_output
from mtd_tf.subjects.settings import EndpointLimits
from mtd_tf.threats.base import Threat


class Network(Subject):
    """`network` is the model itself, behind whatever its inputs need to be attacked."""

    name, has_weights = "keras", True
    network: keras.Model

    def __init__(self, model: keras.Layer) -> None:
        model = network_of(model)
        self.network, self.name = model, model.name
        self.class_names = getattr(model, "class_names", None)

    @classmethod
    def open(cls, given: Any, limits: EndpointLimits) -> Self | None:
        model = load_model(Path(given)) if isinstance(given, str | Path) else given
        return cls(model) if isinstance(model, keras.Layer) else None

    def preprocess(self, settings: ImageSettings, shape: tuple[int, ...]) -> bool:
        if not isinstance(self.network, keras.Model) or is_pool(self.network):
            return False
        spec = input_spec(self.network)
        if spec is not None and not (isinstance(spec, tf.TensorSpec) and spec.dtype.is_floating):
            return False
        if scales_bytes(self.network, shaped_for(self.network, np.empty((1, *shape))).shape[1:]):
            return False
        self.network = preprocessed(self.network, settings, shape)
        return True

    def inspect(
        self, x: Any, labels: np.ndarray, numbers: list[str], names: list[str], output: str | int | None
    ) -> list[str]:
        used = set(labels) - {""}
        fewest = 1 + max(map(int, used), default=0) if all(name.isdecimal() for name in used) else len(used)
        self._declare(x, len(names) or max(2, fewest), output)
        if self._is_simplified and not takes_columns(input_spec(self.network)):
            keys = matched(self._given, x)[1]
            self.to_user = lambda audited: arranged([audited], keys)
        elif self._is_simplified and not hasattr(x, "keys"):
            self.to_user = lambda audited: [audited[name] for name in input_names(self._given)]
        outputs = declared_classes(self.network)
        if outputs is None and not names:
            rows = tf.nest.map_structure(lambda column: column[:2], inputs.each(np.asarray, x))
            outputs = max(2, scores_of(self.network, as_tensors(rows)).shape[-1])
        if codes := Codes.of(self.network, self.from_user(x), but=numbers):
            self._for_each_member(codes.in_front_of)
            arrange = self.to_user
            self.to_user = lambda audited: arrange(codes.restored(audited))
        return names or classes_for_outputs(labels, outputs or 2)

    def _declare(self, x: Any, classes: int, output: str | int | None) -> None:
        self._given = with_one_output(declared(self.network, x), classes, output)
        self.network = simplified(self._given)
        self._is_simplified = self.network is not self._given

    def from_user(self, x: Any) -> Any:
        if not self._is_simplified:
            return x
        if not takes_columns(input_spec(self.network)):
            return matched(self._given, x)[0][0]
        names = input_names(self._given)
        return x if hasattr(x, "keys") else dict(zip(names, matched(self._given, x)[0], strict=True))

    def vocabulary_sizes(self, parts: Sequence[np.ndarray]) -> list[int]:
        spec = input_spec(self.network)
        pairs = zip(parts, tf.nest.flatten(spec), strict=True)
        shaped = [tf.TensorSpec((None, *part.shape[1:]), declared.dtype) for part, declared in pairs]
        return vocabulary_sizes(members_of(self.network)[0], spec, shaped)

    def join(self, layout: Layout) -> None:
        if any(input_spec(member) is None for member in members_of(self.network)):
            raise InputError(
                "For several inputs or for token ids, each member needs a keras.Input for each input."
            )
        self.layout = layout
        self._for_each_member(lambda member: JoinedModel(member, layout))

    def _for_each_member(self, wrap: Callable[[keras.Model], keras.Model]) -> None:
        model, members = self.network, [*map(wrap, members_of(self.network))]
        if not is_pool(model):
            (self.network,) = members
            return
        kept = {"runoff": model.runoff, "class_names": model.class_names, "decision": model.decision}
        self.network = RandomSubsetVotingModel(members, model.k, **kept)

    def target(self, threat: Threat, x: Inputs, classes: int) -> Target:
        target = Target.of(self.network, threat, x)
        if {member.classes for member in target.members} - {classes}:
            raise InputError(f"The model gives {target.classes} classes, and {classes} are named.")
        return target

    def match(self, scenario: Scenario) -> Self:
        """Takes its inputs in the container of another subject's scenario."""
        other, x = scenario.subject, scenario.test.x
        self._declare(other.to_user(inputs.take(x, slice(8))), len(scenario.classes), None)
        if other.layout is not None:
            self.join(other.layout)
        elif isinstance(x, dict):
            numbers = [name for name, column in x.items() if column.dtype != object]
            if codes := Codes.of(self.network, x, but=numbers):
                self._for_each_member(codes.in_front_of)
        return self

    def beside(self, scenario: Scenario, like: Any = None, pixel_range: Range | None = None) -> Split:
        known, count = scenario.train or scenario.test, len(scenario.classes)
        self._check_classes(scenario.classes, in_order=True)
        model = self.match(scenario).network
        if (classes := declared_classes(self._given)) not in (None, count):
            raise InputError(f"The baseline gives {classes} classes, and the data has {count}.")
        if self.layout is None and not is_pool(model) and input_spec(model) != spec_of(known.x):
            self.network = scenario.modality.adapter.as_member(model, known.x, known.y, pixel_range)
        return scenario.test


def takes_columns(spec: Any) -> bool:
    """Whether a model's input is a table: a list or dict of one value per row."""
    is_nested = isinstance(spec, dict | list | tuple)
    return is_nested and all(tuple(column.shape[1:]) in ((), (1,)) for column in tf.nest.flatten(spec))


def is_several(x: Any, rows: int | None) -> bool:
    """Whether `x` holds an array per input, and is not a list of rows."""
    if isinstance(x, list | tuple):
        are_arrays = all(np.ndim(part) and hasattr(part, "shape") and len(part) == rows for part in x)
        return are_arrays and len(x) != rows
    return isinstance(x, Mapping)


def declared(model: Any, x: Any) -> keras.Model:
    """A layer or a subclassed model behind `keras.Input`s that suit `x`. Any other model as it is."""
    is_model = isinstance(model, keras.Model)
    if is_model and (is_pool(model) or input_spec(model) is not None or isinstance(x, pd.DataFrame)):
        return model
    several = isinstance(x, Mapping | list)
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
    given, kind = array.dtype.name, array.dtype.kind
    dtype = {"f": "float32", "b": given}.get(kind, "string")
    if kind in "iu":
        dtype = ("float32", given, "int32", "int64")[attempt]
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
