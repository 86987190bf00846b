"""Fitting a black box to an audit's task, as its subject or as a baseline beside it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from mtd_tf.auditing.black_box import BlackBox
from mtd_tf.auditing.task import AuditTask
from mtd_tf.auditing.user_models import units
from mtd_tf.auditing.user_models.forms import spelled
from mtd_tf.auditing.user_models.functions import EstimatorBox, FunctionBox
from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError
from mtd_tf.data.labels import classes_for_outputs, find_classes
from mtd_tf.data.settings import MAX_CLASSES
from mtd_tf.modalities.image.pixels import to_floats
from mtd_tf.modalities.table.forms import to_columns
from mtd_tf.modalities.table.reader import as_frame
from mtd_tf.modalities.table.threat import TableThreat
from mtd_tf.threats.base import Threat
from mtd_tf.threats.settings import ThreatSettings

_ROUNDED = (
    "The audit holds numbers as float32, and the model answers some inputs differently once they are rounded so. "
    "Shift or scale very large numbers, such as timestamps."
)


def classes_for(box: BlackBox, labels: np.ndarray, given: Sequence[str] | None) -> list[str]:
    """The classes that are known before the model is asked."""
    if given:
        return [*map(str, given)]
    if isinstance(box, EstimatorBox):
        return classes_for_outputs(labels, box.class_count)
    used = set(labels) - {""}
    # Without a 0, labels such as 1 and 2 are names.
    if all(name.isdecimal() and int(name) < MAX_CLASSES for name in used) and ("0" in used or len(used) < 2):
        return [*map(str, range(max(2, 1 + max(map(int, used), default=0))))]
    return find_classes(labels)


def finished(task: AuditTask, box: BlackBox, threat: Threat | ThreatSettings, given: Any) -> AuditTask:
    """The task, with what asking the model shows: the categories that it refuses, and any further classes."""
    if isinstance(box, FunctionBox):
        refused = box.refusals(task.test.x)
        if isinstance(task.threat, TableThreat) and isinstance(threat, ThreatSettings) and box.form.columns:
            task = replace(task, threat=_with_known_categories(task, box, threat, refused))
        task = replace(task, own_form=lambda x: box.own_form(box.prepare(x)))
        if not box.is_random and box.is_changed_by_rounding(given, task.test.x):
            box.doubts = [_ROUNDED]
    answers = box.answers(task.test.sample(task.settings.samples).x)[0]
    if not np.isin(answers, task.test.y).any() and len(box.reader.classes) > len(task.classes):
        found = [name[:60] for name in box.reader.classes[len(task.classes) :][:10]]
        raise InputError(f"{box.name} answers {found}, and the data's labels are {list(task.classes)[:10]}.")
    return replace(task, name=box.name, classes=list(box.reader.classes))


def _with_known_categories(
    task: AuditTask, box: FunctionBox, settings: ThreatSettings, refused: set[tuple[str, str]]
) -> Threat:
    assert isinstance(task.threat, TableThreat)
    schema, categories = task.threat.schema, {}
    for name, seen in schema.categories.items():
        known = dict.fromkeys([*seen, *map(spelled, box.form.columns[name].known or ())])
        categories[name] = [value for value in known if (name, value) not in refused]
    data, schema = (
        to_columns((task.train or task.test).x, schema.names),
        replace(schema, categories=categories),
    )
    return TableThreat.declared(
        settings, schema, data, benign=task.modality.benign, from_training=False, refused=refused
    )


def beside(task: AuditTask, box: BlackBox, like: Any = None, pixel_range: Any = None) -> BlackBox:
    """`box`, ready to be asked about the inputs of `task`. `like` holds them as the user gave them, if known."""
    x, own_form = task.test.x, task.own_form or (lambda x: x)
    is_table = isinstance(task.threat, TableThreat) and isinstance(like, pd.DataFrame)
    if is_table:
        assert isinstance(task.threat, TableThreat)
        read = [*x] if isinstance(x, dict) else task.threat.schema.names
        like = like.rename(columns=str)[read] if set(read) <= set(map(str, like)) else None
    if not is_table or like is None:
        like, box.prepare = None, own_form
    is_columns = isinstance(x, dict) and task.own_form is None
    box.adapt(like if like is not None else as_frame(x) if is_columns else own_form(x))
    if box.class_names and not isinstance(box, EstimatorBox) and box.class_names != list(task.classes):
        raise InputError(f"{box.name} has the classes {box.class_names}, and the data {list(task.classes)}.")
    box.expect(task.classes)
    if isinstance(box, FunctionBox):
        for column in box.form.columns.values() if like is None else ():
            if not column.is_number:
                column.respell()
        box.refusals(x)
    elif getattr(x, "dtype", None) == np.uint8 and tf.nest.flatten(box.specs)[0].dtype.is_floating:
        some = task.test.sample(256)
        found = pixel_range or units.range_for_bytes(lambda floats: box.answers(floats)[1], some.x, some.y)
        box.prepare = lambda pixels: to_floats(pixels, found)
    box.answers(inputs.take(x, slice(8)))  # A model that does not fit should fail before the audit.
    return box
