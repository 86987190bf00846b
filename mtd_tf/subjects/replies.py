"""Reading what a model gives back: which output, and whether it holds labels, scores, or both."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from mtd_tf.core.errors import InputError, suggest
from mtd_tf.data.labels import as_text, label_key
from mtd_tf.defense.calibration import are_probabilities, finite

_LABEL_OUTPUTS = ("label", "class_id")
_USUAL_NAMES = ("logits", "scores", "probabilities", "probs", "predictions")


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


class ReplyReader:
    """Turns replies into class numbers and logits. The first reply settles how one column of numbers is read.

    Args:
        classes: The class names so far. Whatever else the model turns out to answer is added.
        output: Which of several outputs to read.
    """

    def __init__(self, name: str, classes: Sequence[str], output: str | int | None = None) -> None:
        self.name, self.classes, self._output = name, list(classes), output
        self._column: str | None = None
        self.has_scores, self._are_odds = False, True

    def read(self, reply: Any, rows: int) -> tuple[np.ndarray, np.ndarray]:
        """Each row's class number, and logits of shape (rows, classes): one-hot where there are no scores."""
        labels, scores = self._parts(reply, rows)
        if labels is not None and scores is not None and scores.shape[1:] != (len(self.classes),):
            scores = None  # They are of classes that the data lacks, and the labels are enough.
        logits = None if scores is None else self._logits(scores)
        numbers = self._numbers(labels) if logits is None or labels is not None else logits.argmax(axis=1)
        self.has_scores |= scores is not None and not np.isin(scores, (0, 1)).all()
        if logits is None:
            logits = (numbers[:, None] == np.arange(len(self.classes))).astype(float)
        return numbers, logits

    def _parts(self, reply: Any, rows: int) -> tuple[Any, np.ndarray | None]:
        if not isinstance(reply, Mapping):
            reply = {"": reply}
        outputs = {name: self._array(part, rows) for name, part in reply.items()}
        given = next((name for name in _LABEL_OUTPUTS if name in outputs), None)
        if given is not None and self._output is None:
            return outputs[given], outputs.get("scores")
        shapes = {name: part.shape for name, part in outputs.items()}
        chosen = outputs[choose_output(shapes, len(self.classes), self._output)]
        self._column = self._column or self._kind_of(chosen)
        return (chosen, None) if self._column == "label" else (None, chosen)

    def _array(self, part: Any, rows: int) -> np.ndarray:
        try:
            array = np.asarray(part)
        except ValueError:
            array = np.empty(())
        if array.shape[:1] != (rows,):
            raise InputError(
                f"{self.name} must give a label or a row of scores for each input. For {rows} inputs it gave "
                f"the shape {array.shape}."
            )
        return array.reshape(rows) if array.size == rows else array

    def _kind_of(self, values: np.ndarray) -> str:
        if values.ndim > 1:
            return "scores"
        if values.dtype.kind != "f":
            return "label"
        if len(self.classes) == 2 and ((values >= 0) & (values <= 1)).all():
            return "probability"
        return "logit" if (values % 1).any() else "label"

    def _logits(self, scores: np.ndarray) -> np.ndarray:
        if scores.ndim > 2 or scores.dtype.kind not in "biuf" or np.isnan(scores).any():
            raise InputError(
                f"{self.name} gave scores that are not one row of numbers per input, or hold NaN."
            )
        scores = finite(scores.astype(float))
        if scores.ndim == 1:
            if self._column == "probability" and not ((scores >= 0) & (scores <= 1)).all():
                raise InputError(
                    f"{self.name} gives one number, not always from 0 to 1, so it is unclear where its classes "
                    "divide. Give a column per class."
                )
            scores = np.column_stack([1 - scores if self._column == "probability" else 0 * scores, scores])
        if self._are_places:
            self.classes += map(str, range(len(self.classes), scores.shape[1]))
        if scores.shape[1] != len(self.classes):
            raise InputError(
                f"{self.name} gives scores for {scores.shape[1]} classes, and there are {len(self.classes)}: "
                f"{', '.join(self.classes[:20])}. Give class_names, or label the data with the model's class numbers."
            )
        # Raw margins can look like odds on a few rows, and every reply must be read on one scale.
        self._are_odds &= are_probabilities(scores)
        return np.log(scores + 1e-38) if self._are_odds else scores

    @property
    def _are_places(self) -> bool:
        return self.classes == [*map(str, range(len(self.classes)))]

    def _numbers(self, labels: np.ndarray) -> np.ndarray:
        """Labels are class names wherever they can be, and otherwise places among the classes."""
        if labels.dtype == bool and "True" not in self.classes:
            labels = labels.astype(int)
        codes, names = pd.factorize(as_text(labels))
        known = {label_key(name): place for place, name in enumerate(self.classes)}
        if not any(name.lstrip("-").isdecimal() for name in self.classes):
            known |= {str(place): place for place in range(len(self.classes))}
        known |= {name: place for place, name in enumerate(self.classes)}
        places = {name: known.get(name, known.get(label_key(name))) for name in names}
        for name in (name for name in names if places[name] is None):
            places[name] = len(self.classes)
            self.classes.append(name)
        return np.array([places[name] for name in names])[codes]
