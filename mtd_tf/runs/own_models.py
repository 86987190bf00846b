"""Opening the model that a user runs today: as the subject of an audit, or as a baseline beside it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mtd_tf.auditing.result import YOUR_MODEL
from mtd_tf.auditing.settings import EndpointLimits, is_url
from mtd_tf.auditing.task import AuditTask
from mtd_tf.auditing.user_models import model_io
from mtd_tf.auditing.user_models.endpoint import Endpoint
from mtd_tf.auditing.user_models.functions import black_box_of
from mtd_tf.auditing.user_models.multi_input import joined
from mtd_tf.auditing.user_models.queried import beside, check_classes
from mtd_tf.auditing.user_models.served import SavedModelBox
from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError
from mtd_tf.core.saved_models import saved_model_in
from mtd_tf.defense.classifiers import declared_classes, input_spec, is_pool, spec_of
from mtd_tf.modalities.arrays import numeric_array
from mtd_tf.modalities.base import Range
from mtd_tf.modalities.image import IMAGE
from mtd_tf.modalities.image.adapter import preprocessed
from mtd_tf.modalities.image.pixels import usual_range
from mtd_tf.modalities.image.settings import ImageSettings
from mtd_tf.threats.layout import JoinedModel
from mtd_tf.training.model_files import load_model

_PICKLES = (".pkl", ".pickle", ".joblib", ".sav")


def open_model(given: Any, limits: EndpointLimits | None = None) -> Any:
    """A Keras model or a black box, from a URL, a `.keras` file, a SavedModel, an estimator or a function."""
    if not isinstance(given, str | Path):
        return given if isinstance(given, keras.Layer) else black_box_of(given)
    if is_url(given):
        return Endpoint(str(given), limits or EndpointLimits())
    path = Path(given)
    if path.suffix.lower() in _PICKLES:
        raise InputError(
            f"{path} looks like a pickle, and loading one can run code. If you trust it, load it in Python and "
            "give the estimator to mtd_tf.audit, or as `baseline` to mtd_tf.evaluate."
        )
    if (saved := saved_model_in(path)) is None:
        return load_model(path)
    box = SavedModelBox(saved, path.name)
    return box.differentiable() or box


def behind_preprocessing(model: Any, x: Any, settings: ImageSettings) -> tuple[keras.Model, Any]:
    """A network of standardised floats as one of bytes, and the plain pixels `x` as those bytes."""
    if not isinstance(model, keras.Model):
        raise InputError("Preprocessing can be put inside a Keras model only. Leave it out.")
    x = numeric_array(x)
    if x.dtype != np.uint8 and usual_range(x) is None:
        raise InputError(
            f"With preprocessing declared, give plain pixels. These run from {x.min():g} to {x.max():g}."
        )
    x = IMAGE.with_settings(IMAGE.adapter.settings_for(model)).reader.convert(x).x
    return preprocessed(model, settings, x.shape[1:]), x


def preprocessed_alike(model: Any, pixels: Any, settings: ImageSettings) -> Any:
    """A network of floats that is compared with the audited one gets the same declared preprocessing."""
    if settings.standardisation is None or not isinstance(model, keras.Model) or is_pool(model):
        return model
    spec = input_spec(model)
    takes_floats = spec is None or (isinstance(spec, tf.TensorSpec) and spec.dtype.is_floating)
    return preprocessed(model, settings, pixels.shape[1:]) if takes_floats else model


def with_baseline(
    task: AuditTask, model: Any, pixel_range: Range | None = None, like: Any = None
) -> AuditTask:
    """`task` with a row for an opened `model`. `like` holds the inputs as the user gave them, if that is known."""
    if model is None:
        return task
    if isinstance(model, keras.Layer):
        model = _on_inputs_of(task, model, pixel_range)
    else:
        model = beside(task, model, like, pixel_range)
    return replace(task, baselines={YOUR_MODEL: model, **task.baselines})


def _on_inputs_of(task: AuditTask, model: Any, pixel_range: Range | None) -> keras.Model:
    names, known = getattr(model, "class_names", None), task.train or task.test
    x = (task.own_form or (lambda x: x))(inputs.take(task.test.x, slice(8)))
    model = model_io.with_one_output(model_io.declared(model, x, 8), len(task.classes), None)
    check_classes("The baseline", names, task.classes, in_order=True)
    if (classes := declared_classes(model)) not in (None, len(task.classes)):
        raise InputError(f"The baseline gives {classes} classes, and the data has {len(task.classes)}.")
    if isinstance(task.model, JoinedModel):
        return joined(model, task.model.layout)
    model = model_io.simplified(model)
    if is_pool(model) or input_spec(model) == spec_of(known.x):
        return model
    is_raw = isinstance(known.x, dict) or known.x.dtype != np.float32 or task.modality.name == "signal"
    return task.modality.adapter.as_member(model, known.x, known.y, pixel_range) if is_raw else model
