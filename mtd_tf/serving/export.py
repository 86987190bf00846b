"""Publishes a model as the next version under a folder."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import tensorflow as tf

from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError
from mtd_tf.core.inputs import Inputs
from mtd_tf.core.saved_models import BOOLEANS_FILE
from mtd_tf.defense.classifiers import as_tensors, conform, input_spec, labels_of, scores_of
from mtd_tf.defense.voting import RandomSubsetVotingModel
from mtd_tf.serving.rewriting import make_servable, saved_names
from mtd_tf.serving.saved_model import check_saved_model, write_saved_model
from mtd_tf.serving.versions import add_version

if TYPE_CHECKING:
    from mtd_tf.modalities.modality import Modality

_MOST_VALIDATION_ROWS = 2000


def as_pool(model: keras.Model) -> RandomSubsetVotingModel:
    return model if isinstance(model, RandomSubsetVotingModel) else RandomSubsetVotingModel([model], 1)


def publish_model(
    model: keras.Model,
    base: Path,
    class_names: Sequence[str] | None = None,
    *,
    modality: "Modality",
    outputs: Sequence[str] = (),
    real_inputs: Inputs = None,
    validation: Inputs = None,
    extra_files: Mapping[str, str] | None = None,
    announce: Callable[[int], None] = lambda number: None,
    after: int = 0,
) -> Path:
    """`real_inputs` sharpen the check, and `validation` inputs calibrate the watcher. Neither are stored.

    See `add_version` for the last two.
    """
    pool = as_pool(model)
    if not set(outputs) <= {"unsure", "scores"}:
        raise InputError(f"`outputs` is a list that may hold 'unsure' and 'scores'. Received: {outputs!r}")
    if "scores" in outputs and pool.decision is None:
        raise InputError(
            "Scores need a calibrated pool. Fit one with RandomSubsetVotingModel.calibrated(x, y)."
        )
    spec = _fixed_spec(pool)
    signatures, samples = modality.serving.signatures(spec), modality.serving.sample_inputs(spec)
    classes = pool(as_tensors(samples)).shape[1]  # This also builds a pool that was just loaded.
    given = (pool.class_names or range(classes)) if class_names is None else class_names
    names = [str(name) for name in given]
    if len(set(names)) != classes or len(names) != classes:
        raise InputError(
            f"The model has {classes} classes, so it needs {classes} different names. Received: {names}"
        )
    checked = samples if real_inputs is None else inputs.join([samples, real_inputs])
    watching = None
    if validation is not None:
        # The first rows of a fixed shuffle, left in their order, since neighbours may be alike.
        rows = np.random.default_rng(0).permutation(inputs.count(validation))[:_MOST_VALIDATION_ROWS]
        watching = modality.serving.fingerprint, inputs.take(validation, np.sort(rows))

    def write(folder: Path) -> None:
        try:
            write_saved_model(pool, signatures, names, samples, folder, outputs, watching)
        except tf.errors.ResourceExhaustedError:
            raise InputError(
                f"The disk of {base} is full, so nothing was published. Free some space."
            ) from None
        (folder / BOOLEANS_FILE).write_text(json.dumps(modality.serving.boolean_words(pool)))
        for name, text in (extra_files or {}).items():
            (folder / name).write_text(text)
        check_saved_model(pool, signatures, names, checked, folder)

    return add_version(base, write, announce, after)


def check_exportable(member: keras.Model, modality: "Modality", x: Inputs) -> None:
    """Refuses a member that an export would refuse, so that it costs no training. `x` holds a few raw inputs."""
    spec, consequence = _fixed_spec(member), "so the pool could not be exported"
    saved_names(name for signature in modality.serving.signatures(spec).values() for name in signature.specs)
    traced = tf.function(lambda x: labels_of(scores_of(member, x)), autograph=False).get_concrete_function(
        spec
    )
    make_servable(traced.graph.as_graph_def(), consequence)

    def labels(rows: slice) -> tf.Tensor:
        return traced(tf.nest.map_structure(conform, as_tensors(inputs.loaded(inputs.take(x, rows))), spec))

    in_pairs = tf.concat([*map(labels, inputs.batches(inputs.count(x), 2))], 0)
    # One row may sit so near a boundary that rounding decides it.
    if tf.math.count_nonzero(labels(slice(None)) != in_pairs) > 1:
        raise InputError(
            f"Its answer to an input is random or depends on the other rows, {consequence}. "
            "Do not call a layer with training=True."
        )


def _fixed_spec(model: keras.Model) -> Any:
    spec = input_spec(model)
    if spec is None or not all(part.shape[1:].is_fully_defined() for part in tf.nest.flatten(spec)):
        raise InputError("An export needs a fixed input shape. Build at least one member on a keras.Input.")
    return spec
