"""A fitted classifier of scikit-learn's kind as a subject."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd

from mtd_tf.core.errors import InputError
from mtd_tf.core.inputs import Inputs
from mtd_tf.data.labels import as_text
from mtd_tf.subjects import pipelines, trees
from mtd_tf.subjects.function import Function, spelled
from mtd_tf.subjects.settings import EndpointLimits
from mtd_tf.threats.base import Cuts


class Estimator(Function):
    """Its answer is that of `predict`, which may use a threshold of its own. Scores only guide the search."""

    name = "estimator"

    def __init__(self, estimator: Any) -> None:
        super().__init__(self._predict)
        self._estimator, final = estimator, pipelines.final_step(estimator)
        self.name = type(final).__name__
        if np.ndim(estimator.classes_[0]):
            raise InputError(f"{self.name} has several outputs. Give a function that picks one.")
        self._names = [*as_text(estimator.classes_)]
        self.class_count = len(self._names)
        if self._names != [*map(str, range(len(self._names)))]:
            self.class_names = self._names
        is_pairwise = getattr(final, "decision_function_shape", "") == "ovo" and len(self._names) > 2
        methods = ["predict_proba"] if is_pairwise else ["decision_function", "predict_proba"]
        self._scores = next((getattr(estimator, name) for name in methods if hasattr(estimator, name)), None)
        self._follows_scores = trees.answers_by_highest_score(final)

    @classmethod
    def open(cls, given: Any, limits: EndpointLimits) -> Self | None:
        return cls(given) if hasattr(given, "predict") and hasattr(given, "classes_") else None

    def adapt(self, like: Any, numbers: Sequence[str]) -> None:
        if isinstance(like, dict) and all(np.shape(part)[1:] in ((), (1,)) for part in like.values()):
            like = pd.DataFrame({name: np.ravel(part) for name, part in like.items()})
        self._wanted = (
            pipelines.columns_for(self._estimator, like) if isinstance(like, pd.DataFrame) else None
        )
        super().adapt(like, numbers)
        columns = self.form.columns
        self._has_text = not columns or not all(column.is_number for column in columns.values())
        if columns:
            read = {name: columns[name] for name in map(str, self._wanted or columns)}
            if len(read) != getattr(self._estimator, "n_features_in_", len(read)):
                raise InputError(
                    f"{self.name} takes {self._estimator.n_features_in_} columns, and the data has {len(read)}."
                )
            pipelines.learn_categories(self._estimator, read, numbers)
            self.categories = {name: [*map(spelled, column.known or ())] for name, column in columns.items()}
            self.takes(self.form.specs)
        elif np.ndim(like) == 2 and (codes := pipelines.encoded_places(self._estimator, np.shape(like)[1])):
            raise InputError(
                f"{self.name} reads columns {codes[:20]} of this matrix as categories, which no amount can move. "
                "Give a DataFrame, so that it is audited as a table."
            )

    def expect(self, classes: Any, output: str | int | None = None) -> None:
        if output is not None:
            raise InputError(f"{self.name} has no outputs to choose from. Leave out the output.")
        if len(classes) != len(self._names):
            raise InputError(f"{self.name} has the classes {self._names}, and the data {list(classes)}.")
        super().expect(classes)
        is_named = set(self._names) == set(classes)
        self._order = [*map(self._names.index, classes)] if is_named else [*range(len(classes))]

    def _fed(self, x: Any) -> Any:
        if isinstance(x, pd.DataFrame):
            if self._wanted is None and not self._has_text:
                return x.to_numpy(float, na_value=np.nan)  # It was fitted on a matrix.
            return x if self._wanted is None else x[self._wanted]
        return x.reshape(len(x), -1) if isinstance(x, np.ndarray) and x.ndim > 2 else x

    def _predict(self, x: Any) -> dict[str, np.ndarray]:
        x, reply = self._fed(x), {}
        if self._scores is not None:
            scores = np.asarray(self._scores(x))
            scores = np.column_stack([0 * scores, scores]) if scores.ndim == 1 else scores
            reply["scores"] = scores[:, self._order]
        # Where `predict` only repeats the work, it is still asked about ties, which libraries break differently.
        if self._follows_scores and np.diff(np.sort(scores, axis=1)[:, -2:]).min() > 1e-6:
            places = scores.argmax(axis=1)
        else:
            places = pd.Index(self._names).get_indexer(as_text(self._estimator.predict(x)))
        return reply | {"label": np.array(self.reader.classes, object)[np.argsort(self._order)[places]]}

    def cuts(self, x: Inputs) -> Cuts | None:
        return pipelines.cuts_of(self._estimator, x, self.form, self._fed, self.answers)
