"""One classifier as an attacker sees it: real answers, logits on a common scale, and gradients."""

import math
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError
from mtd_tf.core.inputs import Inputs
from mtd_tf.core.tracing import Traced
from mtd_tf.defense.calibration import Reading, are_probabilities, finite
from mtd_tf.defense.classifiers import input_spec, scores_of, spec_of, varying_op
from mtd_tf.threats.ascent import input_gradients, margin_gradient
from mtd_tf.threats.base import ContinuousThreat, EncoderView, Threat

_TYPICAL_MARGIN = 4.0
_ROWS_TRIED_ALONE = 32


class Packing:
    """Stacks the columns that have one dtype and shape. `spec` is that of an array, or a dict of them.

    TensorFlow takes longer to receive a table's columns one by one than to run a small network on them.
    """

    def __init__(self, spec: Any) -> None:
        self._names: dict[tf.TensorSpec, list[str]] = {}
        for name in sorted(spec) if isinstance(spec, dict) else ():
            self._names.setdefault(spec[name], []).append(name)
        stacked = [
            tf.TensorSpec((None, len(names), *like.shape[1:]), like.dtype)
            for like, names in self._names.items()
        ]
        self.specs: list[tf.TensorSpec] = stacked or [spec]

    def pack(self, x: Inputs) -> list[tf.Tensor]:
        arrays = [np.stack([x[name] for name in names], axis=1) for names in self._names.values()] or [x]
        return [*map(tf.convert_to_tensor, arrays, (spec.dtype for spec in self.specs))]

    def unpack(self, packed: Sequence[tf.Tensor]) -> Any:
        if not self._names:
            return packed[0]
        names = [name for names in self._names.values() for name in names]
        return dict(zip(names, (part for stack in packed for part in tf.unstack(stack, axis=1)), strict=True))


class Classifier:
    """Wraps a Keras classifier.

    Its logits are scaled so that the median lead of the top class on the clean inputs `x` is the same for
    every classifier. Large logits therefore hide nothing, and no member drowns out the others.
    """

    def __init__(self, model: keras.Model, threat: Threat, x: Inputs, reading: Reading | None = None) -> None:
        self.model, self.name, self._threat, self.reading = (
            model,
            model.name,
            threat.surface,
            reading or Reading(),
        )
        self._sample = inputs.take(x, slice(inputs.batch_size(x, 256)))
        self.spec = spec_of(self._sample)
        self.size = sum(math.prod(weight.shape) for weight in model.weights)
        self.packing = Packing(self.spec)
        self.takes_log, self.scale = False, 1.0
        try:
            self.traced = Traced(self._answer, *self.packing.specs)
            outputs = self.run(self._sample)[1]
        except (ValueError, TypeError, tf.errors.InvalidArgumentError) as error:
            lines = re.sub(r"\x1b\[\d+m", "", str(error)).split("\n\nArguments")[0].split()
            raise InputError(f"{self.name} cannot classify these inputs. {' '.join(lines)[:400]}") from error
        self.classes = outputs.shape[1]
        repeats = np.allclose(outputs, self.run(self._sample)[1], rtol=1e-3, atol=1e-4)
        self.is_random = not repeats or varying_op(self.traced.concrete.outputs[1]) is not None
        self.takes_log = are_probabilities(outputs)
        second, best = np.sort(self.run(self._sample)[1] if self.takes_log else outputs, axis=1)[:, -2:].T
        self.scale = _TYPICAL_MARGIN / (float(np.median(best - second)) or _TYPICAL_MARGIN)
        self.depends_on_batch = not self.is_random and self._answers_otherwise_alone()

    def _answers_otherwise_alone(self) -> bool:
        together = self.run(self._sample)[1][:_ROWS_TRIED_ALONE]
        alone = [self.run(inputs.take(self._sample, row))[1] for row in inputs.batches(len(together), 1)]
        return not np.allclose(together, np.concatenate(alone), rtol=0.01, atol=0.005 * _TYPICAL_MARGIN)

    def _answer(self, *packed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        spec, x = input_spec(self.model), self.packing.unpack(packed)
        scores = scores_of(self.model, {name: x[name] for name in spec} if isinstance(spec, dict) else x)
        return self.reading.labels(scores), self.reading.logits(scores)

    def run(self, x: Inputs) -> tuple[np.ndarray, np.ndarray]:
        """The real model's labels and scaled logits for one batch of raw inputs."""
        rows = inputs.count(x)
        labels, logits = self.read(self.traced(*self.packing.pack(inputs.take(x, inputs.padded_rows(rows)))))
        return labels[:rows], logits[:rows]

    def read(self, outputs: Sequence[tf.Tensor]) -> tuple[np.ndarray, np.ndarray]:
        """From what `traced` gives to labels and scaled logits."""
        labels, logits = (part.numpy() for part in outputs)
        logits = np.log(np.maximum(logits, 1e-30)) if self.takes_log else logits
        return labels, self.scale * finite(logits)

    @property
    def unscaled_sharpness(self) -> float:
        """The sharpness that undoes the scaling, as far as the model's unscaled logits are of a usable size."""
        return float(np.clip(1 / (self.scale * self.reading.scale), 0.25, 20))

    @cached_property
    def view(self) -> EncoderView:
        assert isinstance(self._threat, ContinuousThreat)
        return self._threat.view(self.model, self.spec)

    @cached_property
    def gradient(self) -> Traced:
        """A traced function of `(z, up, down, sharpness)`; see `margin_gradient`. It gives the scaled logits,
        and the gradient at each of the view's encoded tensors, of shape (tensors, *z's shape)."""
        assert isinstance(self._threat, ContinuousThreat)
        view, row = self.view, self._threat.embed(self._sample).shape[1:]

        def gradient(z: tf.Tensor, up: tf.Tensor, down: tf.Tensor, sharpness: tf.Tensor) -> Any:
            with input_gradients(z.graph):
                scores, encoded = view.trace(z)
            logits = self.reading.logits(scores)
            logits = self.scale * (tf.math.log(logits + 1e-30) if self.takes_log else logits)
            pull = margin_gradient(logits, up, down, sharpness)
            found = tf.gradients(logits, encoded, pull, stop_gradients=encoded)
            found = [tf.zeros_like(z) if part is None else tf.cast(part, tf.float32) for part in found]
            return logits, tf.stack([tf.reshape(part, tf.shape(z)) for part in found])

        mask = tf.TensorSpec((None, self.classes), tf.bool)
        return Traced(gradient, tf.TensorSpec((None, *row)), mask, mask, tf.TensorSpec(()))

    def to_search_space(self, encoded_gradients: np.ndarray) -> np.ndarray:
        """From the gradients at the encoded tensors to that at `z`."""
        if (slopes := self.view.slopes) is not None:
            encoded_gradients = encoded_gradients * slopes[:, None].astype(np.float32)
        return encoded_gradients.sum(axis=0)
