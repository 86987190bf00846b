"""A Python function or a scikit-learn estimator as a black box."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from mtd_tf.auditing.black_box import BlackBox
from mtd_tf.auditing.user_models import pipelines, trees
from mtd_tf.auditing.user_models.forms import Form
from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError
from mtd_tf.core.inputs import Inputs
from mtd_tf.data.labels import as_text
from mtd_tf.threats.base import Cuts

_ROWS_COMPARED = 2000


def black_box_of(model: Any) -> BlackBox:
    """A fitted classifier of scikit-learn's kind, or any function from a batch of inputs to labels or scores."""
    if isinstance(model, BlackBox):
        return model
    if hasattr(model, "predict") and hasattr(model, "classes_"):
        return EstimatorBox(model)
    if callable(model) and not isinstance(model, type):
        return FunctionBox(model)
    raise InputError(
        "A model must be a Keras model, a fitted scikit-learn classifier, or a function from inputs to labels or "
        f"scores, such as `lambda x: model.predict(x)`. Received: {type(model).__name__}"
    )


class FunctionBox(BlackBox):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function
        self.name = getattr(function, "__name__", type(function).__name__).replace("<lambda>", "function")

    def adapt(self, like: Any) -> None:
        self.form = Form(like)
        self.specs = self.form.specs

    def reply(self, x: Any) -> Any:
        try:
            return self._function(self.form(x))
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"{self.name} fails on inputs that the audit must try. If it refuses some values, keep them out "
                f"of the threat. {type(error).__name__}: {str(error)[:300]}"
            ) from error

    def is_changed_by_rounding(self, given: Any, x: Inputs) -> bool:
        """Whether the answers to numbers as they were `given` differ from those to their audited form `x`."""
        is_table = isinstance(given, pd.DataFrame) and self.form.columns
        if not is_table and not (isinstance(given, np.ndarray) and given.dtype in (np.float64, np.int64)):
            return False
        rows = slice(min(len(given), _ROWS_COMPARED))
        own = self.reader.read(self._function(given[rows].copy()), rows.stop)[0]
        return bool((own != self.answers(inputs.take(x, rows))[0]).any())


class EstimatorBox(FunctionBox):
    """Its answer is that of `predict`, which may use a threshold of its own. Scores only guide the search."""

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
        methods = ["decision_function"] * (not is_pairwise) + ["predict_proba"]
        self._scores = next((getattr(estimator, name) for name in methods if hasattr(estimator, name)), None)
        self._follows_scores = False

    def adapt(self, like: Any) -> None:
        wanted = getattr(self._estimator, "feature_names_in_", None)
        if isinstance(like, dict) and all(np.shape(part)[1:] in ((), (1,)) for part in like.values()):
            like = pd.DataFrame({name: np.ravel(part) for name, part in like.items()})
        self._wanted = None
        if isinstance(like, pd.DataFrame) and wanted is not None:
            self._wanted = pipelines.columns_for(self._estimator, like)
        super().adapt(like)
        self._has_text = not self.form.columns or not all(own.is_number for own in self.form.columns.values())
        if self.form.columns:
            columns = [self.form.columns[str(name)] for name in self._wanted or self.form.columns]
            if len(columns) != getattr(self._estimator, "n_features_in_", len(columns)):
                raise InputError(
                    f"{self.name} takes {self._estimator.n_features_in_} columns, and the data has {len(columns)}."
                )
            pipelines.learn_categories(self._estimator, columns)
        self._follows_scores = trees.answers_by_highest_score(pipelines.final_step(self._estimator))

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
