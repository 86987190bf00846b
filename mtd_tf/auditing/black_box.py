"""A SavedModel under attack: it can be asked, and nothing more."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from mtd_tf.attacks.target import Target
from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError
from mtd_tf.core.inputs import Inputs
from mtd_tf.core.saved_models import ops_in, refuse_impure, stored_class_names
from mtd_tf.defense.classifiers import as_tensors, conform
from mtd_tf.serving.input_names import served_specs
from mtd_tf.threats.embeddings import vocabulary_sizes
from mtd_tf.threats.layout import Layout

DRAWS = 32


class BlackBox:
    """The `serving_default` signature of a SavedModel."""

    def __init__(self, path: Path) -> None:
        self.path = path
        used = ops_in(path)
        refuse_impure(path)
        self._loaded = tf.saved_model.load(str(path))
        if "serving_default" not in self._loaded.signatures:
            raise InputError(f"{path} has no `serving_default` signature. Export it with model.export().")
        self._call = self._loaded.signatures["serving_default"]
        self._specs = served_specs(path)
        outputs = self._call.structured_outputs
        self.gives_scores = "class_id" not in outputs
        self.output_shapes = {name: tuple(output.shape) for name, output in sorted(outputs.items())}
        self.output = next(iter(self.output_shapes))
        """Which of them holds the scores."""
        self._layout: Layout | None = None
        self.is_random = any("Random" in op or "NonDeterministic" in op for op in used)
        self._is_probability = "Sigmoid" in used
        self.class_names = stored_class_names(path)

    @property
    def outputs(self) -> int | None:
        """How many classes its scores have."""
        return max((2, *self.output_shapes[self.output][1:])) if self.gives_scores else None

    def behind(self, layout: Layout) -> Self:
        """The same SavedModel, taking its inputs as one matrix."""
        joined = copy.copy(self)
        joined._layout = layout
        return joined

    def vocabulary_sizes(self) -> list[int]:
        """For each input, how many ids the model knows; 0 for one that it does not look up."""
        if not self.gives_scores:
            return [0] * len(self._specs)
        return vocabulary_sizes(lambda x, training: self._call(**x), self._specs, list(self._specs.values()))

    def stand_in(self) -> keras.Model:
        """A Keras model with the same raw input, for working out the modality."""

        def placeholder(spec: tf.TensorSpec) -> keras.KerasTensor:
            # Our own exports take pixels as int32.
            is_bytes = spec.dtype.is_integer and not self.gives_scores and len(self._specs) == 1
            return keras.Input(spec.shape[1:], dtype="uint8" if is_bytes else spec.dtype.name)

        raw: Any = tf.nest.map_structure(placeholder, dict(self._specs))
        raw = next(iter(raw.values())) if len(raw) == 1 else raw
        return keras.Model(raw, tf.nest.map_structure(lambda x: keras.layers.Identity()(x), raw))

    def scores(self, x: Inputs, classes: int) -> np.ndarray:
        if self._layout is not None:
            x = dict(zip(self._specs, self._layout.arrays(x), strict=True))
        named = as_tensors(x if isinstance(x, dict) else dict.fromkeys(self._specs, x))
        answer = self._call(**{name: conform(named[name], spec) for name, spec in self._specs.items()})
        if not self.gives_scores:
            return np.eye(classes, dtype=np.float32)[answer["class_id"].numpy()]
        scores = answer[self.output].numpy().astype(np.float32).reshape(inputs.count(x), -1)
        if scores.shape[1] > 1:
            return scores
        # One column is a sigmoid's probability, or else a logit.
        self._is_probability &= bool(((scores >= 0) & (scores <= 1)).all())
        return np.hstack([1 - scores if self._is_probability else -scores, scores])


@dataclass(frozen=True, kw_only=True)
class BlackBoxTarget(Target):
    """Scores a random SavedModel by asking it `DRAWS` times; its "labels" are those answers."""

    box: BlackBox
    class_count: int

    @property
    def n(self) -> int:
        return 1

    @property
    def classes(self) -> int:
        return self.class_count

    @property
    def has_gradients(self) -> bool:
        return False

    @property
    def has_scores(self) -> bool:
        return self.box.gives_scores and not self.box.is_random

    def run(self, x: Inputs) -> tuple[np.ndarray, np.ndarray]:
        draws = DRAWS if self.box.is_random else 1
        scores = np.stack([self.box.scores(x, self.classes) for _ in range(draws)])
        mean = scores.mean(axis=0, keepdims=True)
        are_odds = (mean >= 0).all() and np.allclose(mean.sum(axis=-1), 1, atol=1e-3)
        return scores.argmax(axis=-1).T, np.log(mean + 1e-38) if are_odds else mean

    def ask(self, x: Inputs, rng: np.random.Generator) -> np.ndarray:
        return self.box.scores(x, self.classes).argmax(axis=-1)
