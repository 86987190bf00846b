"""The one way in: from a subject and a user's data in memory to the scenario of an audit."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError
from mtd_tf.core.inputs import Inputs
from mtd_tf.core.stored_rows import as_rows
from mtd_tf.data.arrays import dataset_classes, from_memory
from mtd_tf.data.labels import MISSING, as_text, class_ids
from mtd_tf.data.sheets import find_column
from mtd_tf.data.splits import Split
from mtd_tf.defense.classifiers import input_spec, is_pool
from mtd_tf.modalities.base import Range
from mtd_tf.modalities.catalog import MODALITIES
from mtd_tf.modalities.guessing import for_model, name_for_threat, stored_modality
from mtd_tf.modalities.image.settings import ImageSettings
from mtd_tf.modalities.modality import Modality
from mtd_tf.modalities.multi_input import matrix as multi_input
from mtd_tf.modalities.table.members.forms import moved_as_numbers
from mtd_tf.modalities.table.reading.reader import as_frame
from mtd_tf.modalities.units import plain_bytes
from mtd_tf.subjects.base import Scenario, Subject
from mtd_tf.subjects.network import arranged, input_names, is_several, matched, takes_columns
from mtd_tf.threats.base import Threat
from mtd_tf.threats.settings import ThreatSettings, overridden


def read_scenario(
    subject: Subject,
    data: Any,
    threat: Threat | ThreatSettings,
    samples: int,
    *,
    benign: str | None = None,
    train: Any = None,
    class_names: Sequence[str] | None = None,
    modality: str | None = None,
    output: str | int | None = None,
    image: ImageSettings | None = None,
    others: Sequence[Subject | None] = (),
) -> Scenario:
    """Most arguments are those of `mtd_tf.audit`.

    Args:
        image: The preprocessing that was declared, if any.
        others: Models that will be compared with this one. Those that can get the same preprocessing.
    """
    threat = _completed(threat, subject)
    if modality is not None:
        MODALITIES.named(str(modality))
    pairs = [_pair(part) for part in ([data] if train is None else [data, train])]
    xs, ys = [x for x, _ in pairs], [y for _, y in pairs]
    if image is not None and image.standardisation is not None:
        xs = [plain_bytes(subject.network, x) for x in xs]
        if not subject.preprocess(image, xs[0].shape[1:]):
            raise InputError(
                "Preprocessing is for one Keras network of floats that does not scale its own input. "
                f"{subject.name!r} is none, so leave it out."
            )
        for other in filter(None, others):
            other.preprocess(image, xs[0].shape[1:])
    labels = [as_text(y) for y in ys]
    names = [*map(str, (subject.class_names or ()) if class_names is None else class_names)]
    # A function gets its texts in the container that they came in.
    is_column = isinstance(data, tuple) and isinstance(data[0], list | pd.Series) and not subject.has_weights
    like = data[0] if is_column else xs[0]
    classes = subject.inspect(like, np.concatenate(labels), moved_as_numbers(threat), names, output)
    ys = [_class_numbers(y, text, classes, subject) for y, text in zip(ys, labels, strict=True)]
    folders = dataset_classes(data) if isinstance(data, tf.data.Dataset) else None
    if not names and folders and len(folders) == len(classes):
        classes = folders
    xs = [subject.from_user(x) for x in xs]
    scenario = _of_one_matrix(subject, xs[0], ys[0], threat, modality, classes, samples)
    if scenario is None:
        scenario = _of_one_input(subject, xs, ys, threat, modality, classes, samples, benign)
    clean = inputs.loaded(scenario.test.sample(4 * inputs.batch_size(scenario.test.x)).x)
    if not scenario.threat.allows(clean, clean).all():
        raise InputError(
            f"Some clean inputs lie outside the threat's own range. The attacker may {scenario.threat.describe()}."
        )
    return scenario


def _completed(threat: Threat | ThreatSettings, subject: Subject) -> Threat | ThreatSettings:
    """A run's pool has a threat, of which the user's replaces only the keys that it gives."""
    if isinstance(threat, Threat):
        return threat
    if is_pool(pool := subject.network) and pool.threat is not None:
        threat = type(threat).model_validate(overridden(pool.threat, threat.model_dump(exclude_unset=True)))
    return threat


def _with_defaults(threat: ThreatSettings, modality: Modality, subject: Subject) -> ThreatSettings:
    """What the user left unset is as in a new run. A run's pool keeps the threat that it stores."""
    if not (is_pool(subject.network) and subject.network.threat is not None):
        defaults = modality.default_threats.get(threat.norm, {})
        threat = threat.with_values(
            **{key: defaults[key] for key in defaults if getattr(threat, key) is None}
        )
    if threat.epsilon is None:
        raise InputError(
            "Say how much the attacker may change: give an epsilon, such as 2/255 for photographs or 0.1 for "
            "grey images."
        )
    return threat


def _pair(data: Any) -> tuple[Any, Any]:
    """`(x, y)` from any data in memory. `from_memory` knows dicts of inputs, so a list passes through as one."""
    is_listed = False
    if isinstance(data, tf.data.Dataset):
        spec = data.element_spec
        if is_listed := isinstance(spec, tuple) and len(spec) == 2 and isinstance(spec[0], tuple):
            data = data.map(lambda x, y: (dict(enumerate(x)), y))
    elif isinstance(data, tuple | list) and len(data) == 2 and isinstance(data[0], tuple | list):
        if is_listed := is_several(data[0], len(np.atleast_1d(data[1]))):
            data = (dict(enumerate(data[0])), data[1])
        elif len({np.shape(row) for row in data[0]}) > 1:
            raise InputError(
                "The inputs differ in size. Bring them to the one size that you serve; for a model of several "
                "inputs, give each array one row per label."
            )
    arrays = from_memory(data, None, labelled=True)
    return [arrays.x[place] for place in sorted(arrays.x)] if is_listed else arrays.x, arrays.y


def _of_one_matrix(
    subject: Subject,
    x: Any,
    y: np.ndarray,
    threat: Threat | ThreatSettings,
    asked: str | None,
    classes: Sequence[str],
    samples: int,
) -> Scenario | None:
    """The scenario for a model of several arrays or of token ids. `None` for any other."""
    network = subject.network
    spec = input_spec(network)
    if spec is None or takes_columns(spec) or stored_modality(network, asked):
        return None
    specs = tf.nest.flatten(spec)
    if len(specs) == 1:
        is_stated = isinstance(spec, dict) or isinstance(threat, Threat)
        is_stated |= asked is not None and not MODALITIES.named(asked).has_tokens
        is_stated |= getattr(threat, "columns", None) is not None
        is_other_table = hasattr(x, "keys") and np.shape(x)[1:] != tuple(specs[0].shape[1:])
        if is_stated or is_other_table or as_rows(x).dtype.kind not in "iuf" or specs[0].dtype == tf.string:
            return None
        names, given, keys = ["x"], [x], None
    else:
        names, (given, keys) = input_names(network), matched(network, x)
    parts = multi_input.shaped_parts(names, spec, given)
    may_be_ids = [part.ndim < 4 and not (part[:100] % 1).any() for part in parts]
    found = subject.vocabulary_sizes(parts) if any(may_be_ids) else [0] * len(parts)
    sizes = [size * may_be for size, may_be in zip(found, may_be_ids, strict=True)]
    if len(specs) == 1 and not any(sizes):
        return None
    if isinstance(threat, Threat):
        raise InputError(
            "For a model of several inputs, give `epsilon` or the threat's keys, not a `Threat`."
        )
    if threat.physical:
        multi_input.ARRAYS.check_threat(threat)
    threat = _with_defaults(threat, multi_input.ARRAYS, subject)
    built, layout, matrix = multi_input.joined_threat(threat, names, spec, parts, sizes, asked)
    subject.to_user = lambda matrix: arranged(layout.arrays(matrix), keys)
    subject.join(layout)
    test, classes = subject.accept(Split(matrix, y), multi_input.ARRAYS, classes, samples)
    return Scenario(subject=subject, modality=multi_input.ARRAYS, threat=built, classes=classes, test=test)


def _of_one_input(
    subject: Subject,
    xs: Sequence[Any],
    ys: Sequence[np.ndarray],
    threat: Threat | ThreatSettings,
    asked: str | None,
    classes: Sequence[str],
    samples: int,
    benign: str | None,
) -> Scenario:
    network = subject.network
    stored = stored_modality(network, asked)
    modality = stored or for_model(network, xs[0], asked or name_for_threat(threat, xs[0]))
    if isinstance(threat, ThreatSettings):
        threat = _with_defaults(threat, modality, subject)
    if stored:  # A run's pool reads its inputs as it did in training.
        read = [modality.reader.convert(x) for x in xs]
        splits = [Split(rows.x, y, unrounded=rows.unrounded) for rows, y in zip(read, ys, strict=True)]
        stated = getattr(threat, "range", None)
    else:
        stated = modality.adapter.range_for(network, xs, ys[0], threat, is_stated=asked is not None)
        splits = [_adapted(modality, network, x, y, stated) for x, y in zip(xs, ys, strict=True)]
    if isinstance(threat, ThreatSettings):
        modality.check_new_threat(threat)
        threat = threat.with_values(range=stated)
    test, classes = subject.accept(splits[0], modality, classes, samples)
    train = splits[1] if len(splits) > 1 else None
    return Scenario.under(threat, subject, modality, classes, test, train, benign)


def _adapted(modality: Modality, network: keras.Model, x: Any, y: np.ndarray, stated: Range | None) -> Split:
    adapted = modality.adapter.inputs_for(network, x, stated)
    if adapted is None:
        return Split(modality.reader.convert(x).x, y)
    return Split(adapted, y, unrounded=_unrounded(adapted, x))


def _unrounded(x: Inputs, given: Any) -> Inputs:
    """`x` with the numbers that the user gave in 64 bits as they were, before they were rounded to float32."""
    if isinstance(x, dict):
        frame = as_frame(given)
        return {name: _unrounded(x[name], frame[find_column(frame, name, "The table")]) for name in x}
    if isinstance(given, dict):
        given = as_frame(given)
    if hasattr(given, "to_numpy") and all(kind.kind in "biuf" for kind in pd.DataFrame(given).dtypes):
        is_narrow = all(kind.itemsize < 8 for kind in pd.DataFrame(given).dtypes)
        given = given.to_numpy(np.float32 if is_narrow else float, na_value=np.nan)
    if not isinstance(given, np.ndarray) or given.dtype not in (np.float64, np.int64) or given.size != x.size:
        return x
    given = given.reshape(x.shape)
    with np.errstate(over="ignore"):
        is_rounded = x.dtype.kind in "if" and np.array_equal(given.astype(np.float32), x, equal_nan=True)
    return given.astype(float, copy=False) if is_rounded else x


def _class_numbers(y: Any, labels: np.ndarray, classes: Sequence[str], subject: Subject) -> np.ndarray:
    """Labels are class names wherever they can be; otherwise whole numbers are places among the outputs."""
    places, used = [str(place) for place in range(len(classes))], set(labels)
    is_one_hot = np.ndim(y) == 2 and np.shape(y)[1] > 1
    are_places = is_one_hot or (used <= set(places) and not used <= set(classes))
    could_be_both = np.asarray(y).dtype.kind in "iuf" and not are_places and used <= set(places)
    # A model that answers with labels settles it: they are names.
    if could_be_both and subject.has_weights and any(classes[int(label)] != label for label in used):
        raise InputError(
            f"The labels {sorted(used)} could be class names or places among {list(classes)}. "
            "Give the names as strings."
        )
    numbers = class_ids(labels, places if are_places else classes)
    if (numbers == MISSING).any():
        raise InputError(f"Input {np.flatnonzero(numbers == MISSING)[0]} (counted from 0) has no label.")
    return numbers
