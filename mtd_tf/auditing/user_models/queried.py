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
from mtd_tf.core.errors import InputError
from mtd_tf.data.labels import classes_for_outputs, find_classes
from mtd_tf.data.settings import MAX_CLASSES
from mtd_tf.modalities.image.pixels import to_floats
from mtd_tf.modalities.table.forms import to_columns
from mtd_tf.modalities.table.reader import as_frame
from mtd_tf.modalities.table.schema import UNSEEN
from mtd_tf.modalities.table.threat import TableThreat
from mtd_tf.threats.base import Threat
from mtd_tf.threats.settings import ThreatSettings

_ODD_CATEGORIES = ("", UNSEEN)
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
    answers = box.answers(task.test.sample(task.settings.samples).x)[0]
    if not np.isin(answers, task.test.y).any() and len(box.reader.classes) > len(task.classes):
        found = [name[:60] for name in box.reader.classes[len(task.classes) :][:10]]
        raise InputError(f"{box.name} answers {found}, and the data's labels are {list(task.classes)[:10]}.")
    refused = box.refusals(task.test.x, _ODD_CATEGORIES)
    if isinstance(task.threat, TableThreat) and isinstance(threat, ThreatSettings):
        task = replace(task, threat=_with_known_categories(task, box, threat, refused))
    if isinstance(box, FunctionBox):
        task = replace(task, own_form=lambda x: box.form(box.sent(x)))
        if not box.is_random and box.is_changed_by_rounding(given, task.test.x):
            box.doubts = [_ROUNDED]
    return replace(task, name=box.name, classes=list(box.reader.classes))


def _with_known_categories(
    task: AuditTask, box: BlackBox, settings: ThreatSettings, refused: set[tuple[str, str]]
) -> Threat:
    assert isinstance(task.threat, TableThreat)
    schema, categories = task.threat.schema, {}
    for name, seen in schema.categories.items():
        known = box.form.columns[name].known if isinstance(box, FunctionBox) else None
        listed = dict.fromkeys([*seen, *map(spelled, known or ())])
        categories[name] = [value for value in listed if (name, value) not in refused]
    data = to_columns((task.train or task.test).x, schema.names)
    schema = replace(schema, categories=categories)
    return TableThreat.declared(
        settings, schema, data, benign=task.modality.benign, from_training=False, refused=refused
    )


def beside(task: AuditTask, box: BlackBox, like: Any = None, pixel_range: Any = None) -> BlackBox:
    """`box`, ready to be asked about the inputs of `task`. `like` holds them as the user gave them, if known."""
    x, some = task.test.x, task.test.sample(min(256, task.settings.samples))
    if isinstance(task.threat, TableThreat) and isinstance(like, pd.DataFrame):
        read, like = [*x] if isinstance(x, dict) else task.threat.schema.names, like.rename(columns=str)
        like = like[read] if set(read) <= set(like) else None
    else:
        like = None
    own_form = task.own_form or (lambda x: x)
    if like is None:
        box.prepare = task.model.prepare if isinstance(task.model, BlackBox) else own_form
    given = own_form(x) if like is None else like
    box.adapt(as_frame(x) if given is x and isinstance(x, dict) else given)
    check_classes(box.name, box.class_names, task.classes, in_order=not isinstance(box, EstimatorBox))
    box.expect(task.classes)
    if isinstance(box, FunctionBox):
        for column in box.form.columns.values():
            if like is None and not column.is_number:
                column.respell()
    elif getattr(x, "dtype", None) == np.uint8 and tf.nest.flatten(box.specs)[0].dtype.is_floating:
        found = pixel_range or units.range_for_bytes(lambda floats: box.answers(floats)[1], some.x, some.y)
        box.prepare = lambda pixels: to_floats(pixels, found)
    box.answers(some.x)  # One row would not show how its replies are to be read.
    box.refusals(x, _ODD_CATEGORIES)
    return box


def check_classes(name: str, own: Sequence[str] | None, classes: Sequence[str], *, in_order: bool) -> None:
    """Refuses a baseline that names other classes than the data has."""
    arranged = list if in_order else sorted
    if own and own != ["False", "True"] and arranged(own) != arranged(classes):
        raise InputError(f"{name} has the classes {list(own)[:20]}, and the data {list(classes)[:20]}.")
