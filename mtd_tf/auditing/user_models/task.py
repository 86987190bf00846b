"""A user's ready model and data, brought together as an audit's task with one input and one output."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from mtd_tf.auditing.black_box import BlackBox
from mtd_tf.auditing.settings import AuditSettings
from mtd_tf.auditing.task import AuditTask, build_task
from mtd_tf.auditing.user_models import model_io, multi_input, units
from mtd_tf.auditing.user_models.functions import black_box_of
from mtd_tf.auditing.user_models.queried import classes_for, finished
from mtd_tf.core import inputs
from mtd_tf.core.backend import FROM_KERAS_2
from mtd_tf.core.errors import InputError
from mtd_tf.core.stored_rows import as_rows
from mtd_tf.data.arrays import dataset_classes, from_memory
from mtd_tf.data.labels import MISSING, as_text, class_ids, classes_for_outputs
from mtd_tf.data.splits import Split
from mtd_tf.defense.classifiers import as_tensors, declared_classes, input_spec, is_pool, scores_of
from mtd_tf.modalities.arrays import numeric_array, shaped_for
from mtd_tf.modalities.base import Range
from mtd_tf.modalities.catalog import MODALITIES
from mtd_tf.modalities.guessing import for_model, stored_modality
from mtd_tf.modalities.image.pixels import float_logits, range_of, takes_floats
from mtd_tf.modalities.signal import SIGNAL
from mtd_tf.threats.base import Threat
from mtd_tf.threats.settings import ThreatSettings

Pair = tuple[Any, Any]


def task_for(
    model: Any,
    data: Any,
    threat: Threat | ThreatSettings,
    settings: AuditSettings,
    *,
    train: Any = None,
    class_names: Sequence[str] | None = None,
    modality: str | None = None,
    output: str | int | None = None,
    undefended: Any = None,
) -> AuditTask:
    """The task for a ready model and data in memory. The arguments are those of `mtd_tf.audit`."""
    if isinstance(threat, ThreatSettings) and is_pool(model) and model.threat is not None:
        threat = ThreatSettings.model_validate(model.threat | threat.model_dump(exclude_unset=True))
    _check_arguments(model, threat, modality)
    box = None if isinstance(model, keras.Layer) else black_box_of(model)
    given = [_pair(part) for part in ([data] if train is None else [data, train])]
    x, labels = given[0][0], [as_text(y) for _, y in given]
    model = box or model
    class_names = getattr(model, "class_names", None) if class_names is None else list(class_names)
    needed = len(class_names) if class_names else _fewest_classes(np.concatenate(labels))
    if undefended is not None:
        undefended = model_io.simplified(_scores_only(undefended, x, len(labels[0]), needed, None))
    if box is None:
        model = network = _scores_only(model, x, len(labels[0]), needed, output)
        classes = _class_names(model, x, np.concatenate(labels), class_names)
    else:
        box.adapt(data[0] if isinstance(data, tuple) and isinstance(data[0], list | pd.Series) else x)
        network, classes = box.stand_in(), classes_for(box, np.concatenate(labels), class_names)
        box.expect(classes, output)
        given = [
            (part, text if set(text) <= set(classes) and np.ndim(y) == 1 else y)
            for (part, y), text in zip(given, labels, strict=True)
        ]
    ys = [_class_numbers(y, text, classes) for (_, y), text in zip(given, labels, strict=True)]
    folders = dataset_classes(data) if isinstance(data, tf.data.Dataset) else None
    if not class_names and folders and len(folders) == len(classes):
        classes = folders
    xs, own_form = [part for part, _ in given], None
    if box is None and (simple := model_io.simplified(network)) is not network:
        xs, own_form = model_io.simplified_data(network, simple, xs)
        model = network = simple
    task = None
    if stored_modality(model, modality) is None:
        task = _joined_task(model, network, xs[0], ys[0], threat, modality, classes, settings, undefended)
    if task is None:
        task = _single_task(model, network, xs, ys, threat, modality, classes, settings)
        task = replace(task, undefended=undefended, own_form=own_form)
    if box is not None:
        task = finished(task, box, threat, x)
    if not task.threat.allows(
        *[inputs.loaded(task.test.sample(4 * inputs.batch_size(task.test.x)).x)] * 2
    ).all():
        raise InputError(
            f"Some clean inputs lie outside the threat's own range. The attacker may {task.threat.describe()}."
        )
    return task


def _check_arguments(model: Any, threat: Threat | ThreatSettings, modality: str | None) -> None:
    modules = (kind.__module__ for kind in type(model).__mro__)
    if any(module.startswith(("tf_keras.", "tensorflow.python.keras.")) for module in modules):
        raise InputError(f"`model` is a Keras 2 model, and mtd-tf needs Keras 3. {FROM_KERAS_2}")
    if isinstance(threat, ThreatSettings) and threat.epsilon is None:
        raise InputError(
            "Say how much the attacker may change: give an epsilon, such as 0.1 or 8/255 for images."
        )
    if modality is not None:
        MODALITIES.named(str(modality))


def _pair(data: Any) -> Pair:
    """`(x, y)` from any data in memory. `from_memory` knows dicts of inputs, so a list passes through as one."""
    is_listed = False
    if isinstance(data, tf.data.Dataset):
        spec = data.element_spec
        if is_listed := isinstance(spec, tuple) and len(spec) == 2 and isinstance(spec[0], tuple):
            data = data.map(lambda x, y: (dict(enumerate(x)), y))
    elif isinstance(data, tuple | list) and len(data) == 2 and isinstance(data[0], tuple | list):
        if is_listed := model_io.is_several(data[0], len(np.atleast_1d(data[1]))):
            data = (dict(enumerate(data[0])), data[1])
        elif len({np.shape(row) for row in data[0]}) > 1:
            raise InputError(
                "The inputs differ in size. Bring them to the one size that you serve; for a model of several "
                "inputs, give each array one row per label."
            )
    arrays = from_memory(data, None, labelled=True)
    return [arrays.x[place] for place in sorted(arrays.x)] if is_listed else arrays.x, arrays.y


def _fewest_classes(labels: np.ndarray) -> int:
    used = set(labels) - {""}
    return max(2, 1 + max(map(int, used), default=0) if all(name.isdecimal() for name in used) else len(used))


def _scores_only(model: Any, x: Any, rows: int, classes: int, output: str | int | None) -> Any:
    """A model that gives the class scores alone."""
    return model_io.with_one_output(model_io.declared(model, x, rows), classes, output)


def _joined_task(
    model: Any,
    network: keras.Model,
    x: Any,
    y: np.ndarray,
    threat: Threat | ThreatSettings,
    modality: str | None,
    classes: Sequence[str],
    settings: AuditSettings,
    undefended: Any,
) -> AuditTask | None:
    """The task for a model of several arrays or of token ids. `None` for any other."""
    spec = input_spec(network)
    if spec is None or model_io.takes_columns(spec):
        return None
    specs = tf.nest.flatten(spec)
    if len(specs) == 1:
        is_stated = isinstance(spec, dict) or modality not in (None, "text") or isinstance(threat, Threat)
        is_stated |= getattr(threat, "columns", None) is not None
        is_other_table = hasattr(x, "keys") and np.shape(x)[1:] != tuple(specs[0].shape[1:])
        takes_text = specs[0].dtype == tf.string
        if is_stated or is_other_table or as_rows(x).dtype.kind not in "iuf" or takes_text:
            return None
        names, given, keys = ["x"], [x], None
    else:
        names, (given, keys) = model_io.input_names(network), model_io.matched(network, x)
    parts = multi_input.shaped_parts(names, spec, given)
    sizes = multi_input.id_counts(model, spec, parts)
    if len(specs) == 1 and not any(sizes):
        return None
    if isinstance(threat, Threat):
        raise InputError(
            "For a model of several inputs, give `epsilon` or the threat's keys, not a `Threat`."
        )
    built, layout, matrix = multi_input.joined_threat(threat, names, spec, parts, sizes, modality)
    return AuditTask(
        multi_input.joined(model, layout),
        replace(SIGNAL, name="arrays"),
        built,
        classes,
        Split(matrix, y),
        settings,
        name=network.name,
        undefended=None if undefended is None else multi_input.joined(undefended, layout),
        own_form=lambda matrix: model_io.arranged(layout.arrays(matrix), keys),
    )


def _single_task(
    model: Any,
    network: keras.Model,
    xs: Sequence[Any],
    ys: Sequence[np.ndarray],
    threat: Threat | ThreatSettings,
    asked: str | None,
    classes: Sequence[str],
    settings: AuditSettings,
) -> AuditTask:
    stored = stored_modality(model, asked)
    is_table = getattr(threat, "columns", None) and (hasattr(xs[0], "keys") or np.ndim(xs[0]) == 2)
    modality = stored or for_model(network, xs[0], asked or ("table" if is_table else None))
    stated = threat.range if isinstance(threat, ThreatSettings) else getattr(threat, "value_range", None)
    if stored is None and modality.name == "image":
        arrays = [shaped_for(network, numeric_array(x)) for x in xs]
        is_declared = asked == "image" or isinstance(threat, Threat)
        stated = _pixel_range(model, network, arrays, ys[0], stated, is_declared)

    def split(x: Any, y: np.ndarray) -> Split:
        """A run's pool reads its inputs as it did in training."""
        adapted = None if stored else modality.adapter.inputs_for(network, x, stated)
        return Split(modality.reader.convert(x).x if adapted is None else adapted, y)

    test, *train = map(split, xs, ys)
    if isinstance(threat, ThreatSettings):
        assert threat.epsilon is not None
        modality.check_threat(threat)
        if asked is None and modality.name == "signal" and not getattr(model, "class_names", None):
            units.refuse_unclear_unit(test.x, threat.epsilon)
        threat = threat.model_copy(update={"range": stated})
    return build_task(model, modality, threat, classes, test, settings, *train)


def _pixel_range(
    model: Any,
    network: keras.Model,
    xs: list[np.ndarray],
    y: np.ndarray,
    stated: Range | None,
    is_declared: bool,
) -> Range | None:
    """The values that a float model takes for black and white. `xs` is the test data, then any training data."""
    spec, x = input_spec(network), xs[0]
    if spec.dtype.is_integer if spec is not None else x.dtype == np.uint8 and not takes_floats(network, x):
        return stated
    if x.dtype.kind == "f" or range_of(x) != (0, 255):
        extremes = np.array([(part.min(), part.max()) for part in xs])
        return units.float_range(extremes, stated, is_declared_image=is_declared)
    if stated is None and isinstance(model, BlackBox):
        return units.range_for_bytes(lambda floats: model.answers(floats)[1], x, y)
    return stated or units.range_for_bytes(float_logits(network), x, y)


def _class_names(model: Any, x: Any, labels: np.ndarray, given: Sequence[str] | None) -> list[str]:
    if given:
        return [str(name) for name in given]
    outputs = declared_classes(model)
    if outputs is None:
        rows = tf.nest.map_structure(lambda column: column[:2], inputs.each(np.asarray, x))
        outputs = max(2, scores_of(model, as_tensors(rows)).shape[-1])
    return classes_for_outputs(labels, outputs)


def _class_numbers(y: Any, labels: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    """Labels are class names wherever they can be; otherwise whole numbers are places among the outputs."""
    places = [str(place) for place in range(len(classes))]
    is_one_hot = np.ndim(y) == 2 and np.shape(y)[1] > 1
    used = set(labels)
    are_places = is_one_hot or (used <= set(places) and not used <= set(classes))
    could_be_both = np.asarray(y).dtype.kind in "iuf" and not are_places and used <= set(places)
    if could_be_both and any(classes[int(label)] != label for label in used):
        raise InputError(
            f"The labels {sorted(used)} could be class names or places among {list(classes)}. "
            "Give the names as strings."
        )
    numbers = class_ids(labels, places if are_places else classes)
    if (numbers == MISSING).any():
        raise InputError(f"Input {np.flatnonzero(numbers == MISSING)[0]} (counted from 0) has no label.")
    return numbers
