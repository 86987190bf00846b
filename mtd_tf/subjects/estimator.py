"""A fitted scikit-learn classifier as a subject, with the categories and thresholds that it can tell apart."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import logit, softmax

from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError
from mtd_tf.core.inputs import Inputs
from mtd_tf.data.delimited import name_key
from mtd_tf.data.labels import as_text
from mtd_tf.data.splits import Split
from mtd_tf.modalities.table.settings import MAX_MAGNITUDE
from mtd_tf.subjects import trees
from mtd_tf.subjects.base import Scenario
from mtd_tf.subjects.function import Column, Form, Function, spelled
from mtd_tf.subjects.operating_point import OperatingPoint
from mtd_tf.subjects.settings import EndpointLimits
from mtd_tf.subjects.trees import kind_of
from mtd_tf.threats.base import Cuts
from mtd_tf.threats.listing import cuts_above
from mtd_tf.trees.forest import Forest, TreeModel
from mtd_tf.trees.reading import read_forest

_KEEP_ORDER = {"StandardScaler", "MinMaxScaler", "MaxAbsScaler", "RobustScaler", "Binarizer"}
_KEEP_ORDER |= {"VarianceThreshold", "SelectKBest", "SelectPercentile", "SelectFromModel"}
_ENCODERS = {"OneHotEncoder", "OrdinalEncoder", "TargetEncoder"}
_THRESHOLDED = {"FixedThresholdClassifier", "TunedThresholdClassifierCV"}
_MOST_CELLS = 20_000_000

_Logits = Callable[[Inputs], np.ndarray]
_Features = Callable[[Inputs], Any]
_Stop = tuple[Any, int | None]
"""A step that a column passes through, and its place among that step's inputs if that is known."""


class Estimator(Function):
    """Its answer is that of `predict`, which may use a threshold of its own. Scores only guide the search."""

    name = "estimator"
    takes_any_value = True

    def __init__(self, estimator: Any) -> None:
        super().__init__(self._predict)
        self._estimator, final = estimator, _steps(estimator)[-1]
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
        self._point: OperatingPoint | None = None
        self.benign_cut = _wrapped_cut(estimator)
        """A place in `classes_`, and the probability from which that class is the answer: NaN if it is not known."""
        self._follows_scores = trees.answers_by_highest_score(final) and self.benign_cut is None

    @classmethod
    def open(cls, given: Any, limits: EndpointLimits) -> Self | None:
        return cls(given) if hasattr(given, "predict") and hasattr(given, "classes_") else None

    def adapt(self, like: Any, numbers: Sequence[str]) -> None:
        if isinstance(like, dict) and all(np.shape(part)[1:] in ((), (1,)) for part in like.values()):
            like = pd.DataFrame({name: np.ravel(part) for name, part in like.items()})
        self._wanted = columns_for(self._estimator, like) if isinstance(like, pd.DataFrame) else None
        super().adapt(like, numbers)
        columns = self.form.columns
        self._has_text = not columns or not all(column.is_number for column in columns.values())
        if columns:
            read = {name: columns[name] for name in map(str, self._wanted or columns)}
            if len(read) != getattr(self._estimator, "n_features_in_", len(read)):
                raise InputError(
                    f"{self.name} takes {self._estimator.n_features_in_} columns, and the data has {len(read)}. "
                    "It has no names for them, so give just those columns, in the order of its training."
                )
            learn_categories(self._estimator, read, numbers)
            self.categories = {name: [*map(spelled, column.known or ())] for name, column in columns.items()}
            self.takes(self.form.specs)
        elif np.ndim(like) == 2 and (codes := encoded_places(self._estimator, np.shape(like)[1])):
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

    def check_takes_threshold(self) -> None:
        objective = getattr(_steps(self._estimator)[-1], "objective", None)
        if not hasattr(self._estimator, "predict_proba") or objective in ("binary:hinge", "binary:logitraw"):
            raise InputError(f"{self.name} gives no probabilities, so it takes no threshold.")

    def set_threshold(
        self,
        scenario: Scenario,
        threshold: float | None,
        false_alarms: float | None,
        validation: Split | None,
    ) -> None:
        benign, classes = scenario.modality.benign, scenario.classes
        if benign is None and len(classes) > 2:
            raise InputError(
                "Among more than two classes, a threshold needs the one that raises no alarm: --benign."
            )
        point = OperatingPoint(threshold or 0.0, None if benign is None else self._order[benign])
        chosen: dict[str, Any] = {"false_alarms": false_alarms, "set_on": None, "rows": None}
        if false_alarms is not None:
            split, rows = ("test", scenario.test) if validation is None else ("validation", validation)
            x, count = rows.x if rows.unrounded is None else rows.unrounded, int((rows.y == benign).sum())
            point = point.within(false_alarms, self._chances(x)[rows.y == benign], split)
            chosen |= {"set_on": split, "rows": count}
        self._point = point
        self.benign_cut = (
            (1, point.threshold) if len(classes) == 2 else (point.benign or 0, 1 - point.threshold)
        )
        scored = [
            name for name, place in zip(classes, self._order, strict=True) if place != (point.benign or 0)
        ]
        scored = [classes[self._order.index(1)]] if len(classes) == 2 else scored
        self.operating_point = {"threshold": point.threshold, "classes": scored, **chosen}

    def _chances(self, x: Inputs) -> np.ndarray:
        return self._estimator.predict_proba(_as_fitted(self._estimator, self._fed(self.to_user(x))))

    def _fed(self, x: Any) -> Any:
        if isinstance(x, pd.DataFrame):
            if self._wanted is None and not self._has_text:
                return x.to_numpy(float, na_value=np.nan)  # It was fitted on a matrix.
            return x if self._wanted is None else x[self._wanted]
        return x.reshape(len(x), -1) if isinstance(x, np.ndarray) and x.ndim > 2 else x

    def _predict(self, x: Any) -> dict[str, np.ndarray]:
        x, reply = _as_fitted(self._estimator, self._fed(x)), {}
        if self._scores is not None:
            scores = np.asarray(self._scores(x))
            scores = np.column_stack([0 * scores, scores]) if scores.ndim == 1 else scores
            reply["scores"] = scores[:, self._order]
        if self._point is not None:
            are_chances = not hasattr(self._estimator, "decision_function")
            places = self._point.answers(scores if are_chances else self._estimator.predict_proba(x))
        # Where `predict` only repeats the work, it is still asked about ties, which libraries break differently.
        elif self._follows_scores and np.diff(np.sort(scores, axis=1)[:, -2:]).min() > 1e-6:
            places = scores.argmax(axis=1)
        else:
            answers = np.asarray(self._estimator.predict(x))
            if answers.shape[1:] == (2,):  # XGBoost's softmax of two classes.
                answers = answers.argmax(axis=1)
            places = pd.Index(self._names).get_indexer(as_text(answers))
        return reply | {"label": np.array(self.reader.classes, object)[np.argsort(self._order)[places]]}

    def cuts(self, x: Inputs) -> Cuts | None:
        return cuts_of(self._estimator, x, self.form, self._fed, self.logits)

    def trees(self, x: Inputs, *, thresholded: bool = True) -> TreeModel | None:
        final = _steps(self._estimator)[-1]
        cut = self.benign_cut if thresholded else None
        if (
            (forest := read_forest(final)) is None
            or forest.link is None
            or len(forest.base) != len(self._names)
        ):
            return None
        # Among more classes, a threshold is on a sum of probabilities, which is no sum of leaves.
        if cut is not None and not (len(self._names) == 2 and 0 < cut[1] < 1):
            return None
        if (cuts := cuts_of(self._estimator, x, self.form, self._fed, self.logits, unmixed=True)) is None:
            return None

        def features(rows: Inputs) -> np.ndarray:
            table = _transformed(self._estimator, self._fed(self.form(self.sent(rows))))
            if not sparse.issparse(table):
                return forest.matrix(table)
            cells, absent = table.tocoo(), np.nan if kind_of(final) == "XGBClassifier" else 0.0
            matrix = np.full(table.shape, absent)
            matrix[cells.row, cells.col] = cells.data
            return matrix

        # Trees that were misread can still give the right labels, so their probabilities must agree too.
        scores = forest.scores(features(x))
        chances = softmax(scores, axis=1) if forest.link == "logit" else scores
        if not np.allclose(chances, self._chances(x), rtol=0, atol=1e-6 + forest.rounding_error.sum()):
            return None
        ordered = replace(forest, value=forest.value[:, self._order], base=forest.base[self._order])
        model = TreeModel([ordered], features, cuts)
        return model if cut is None else model.favouring(self._order.index(cut[0]), -logit(cut[1]))


def _transformed(estimator: Any, table: Any) -> Any:
    """What the last step reads."""
    table = _as_fitted(estimator, table)
    for step in _steps(estimator)[:-1]:
        table = step.transform(table)
    return table


def _steps(estimator: Any) -> list[Any]:
    """In order, with nested pipelines unpacked, and a search or a wrapper replaced by the estimator inside it."""
    if kind_of(estimator) in (*_THRESHOLDED, "FrozenEstimator"):
        return _steps(vars(estimator).get("estimator_", estimator.estimator))
    if kind_of(estimator) in ("GridSearchCV", "RandomizedSearchCV"):
        return _steps(estimator.best_estimator_)
    if kind_of(estimator) == "Pipeline":
        return [inner for _, step in estimator.steps for inner in _steps(step)]
    is_identity = kind_of(estimator) == "FunctionTransformer" and estimator.func is None
    return [] if is_identity or estimator in (None, "passthrough") else [estimator]


def _wrapped_cut(estimator: Any) -> tuple[int, float] | None:
    """The `benign_cut` of scikit-learn's classifiers that apply a threshold."""
    kind = kind_of(estimator)
    if kind in ("GridSearchCV", "RandomizedSearchCV"):
        return _wrapped_cut(estimator.best_estimator_)
    if kind in ("Pipeline", "FrozenEstimator"):
        return _wrapped_cut(estimator[-1] if kind == "Pipeline" else estimator.estimator)
    if kind not in _THRESHOLDED:
        return None
    if kind == "FixedThresholdClassifier":
        label, threshold = estimator.pos_label, 0.5 if estimator.threshold == "auto" else estimator.threshold
    else:
        label, threshold = estimator._curve_scorer._get_pos_label(), estimator.best_threshold_
    is_chance = estimator.response_method != "decision_function" and hasattr(estimator, "predict_proba")
    return 1 if label is None else [*estimator.classes_].index(label), threshold if is_chance else np.nan


def _fitted_names(estimator: Any) -> list[str] | None:
    fitted = (getattr(step, "feature_names_in_", None) for step in (estimator, _steps(estimator)[0]))
    return next(([*map(str, names)] for names in fitted if names is not None), None)


def _as_fitted(estimator: Any, x: Any) -> Any:
    """The columns of `columns_for`, under the names that the estimator has for them."""
    names = _fitted_names(estimator) if isinstance(x, pd.DataFrame) else None
    return x if names is None or names == [*map(str, x)] else x.set_axis(names, axis=1)


def columns_for(estimator: Any, frame: pd.DataFrame) -> list[str] | None:
    """The columns that it was fitted on, in that order. Letter case, spaces and underscores may differ."""
    if (wanted := _fitted_names(estimator)) is None:
        return None
    if wanted == [f"Column_{place}" for place in range(frame.shape[1])]:
        return [*frame]
    found: dict[str, Any] = {}
    # The closest spelling comes first. LightGBM writes a space as an underscore, and a file's names are trimmed.
    for key in (str, lambda name: str(name).replace(" ", "_").strip("_"), name_key):
        left: dict[str, list[Any]] = {}
        for column in frame.columns.difference([*found.values()], sort=False):
            left.setdefault(key(column), []).append(column)
        names = [name for name in wanted if name not in found]
        keys = Counter(map(key, names))
        found |= {n: left[key(n)][0] for n in names if keys[key(n)] == len(left.get(key(n), ())) == 1}
    if absent := [name for name in wanted if name not in found]:
        raise InputError(
            f"The model was fitted on columns that are not among the inputs, or that several could be: {absent[:20]}."
        )
    return [found[name] for name in wanted]


def _routes(estimator: Any, width: int) -> list[list[list[_Stop]]]:
    """For each raw column, every chain of steps that leads from it to the last one."""
    before = _steps(estimator)[:-1]
    if not before or kind_of(before[0]) != "ColumnTransformer":
        return [[[(step, place) for step in before]] for place in range(width)]
    routes: list[list[list[_Stop]]] = [[] for _ in range(width)]
    after: list[_Stop] = [(step, None) for step in before[1:]]
    for name, branch, _ in before[0].transformers_:
        columns = [] if branch == "drop" else before[0]._transformer_to_input_indices[name]
        for place, column in enumerate(columns):
            routes[column].append([(step, place) for step in _steps(branch)] + after)
    return routes


def _fills_gaps(step: Any) -> bool:
    return kind_of(step) == "SimpleImputer" and pd.isna(step.missing_values)


def encoded_places(estimator: Any, width: int) -> list[int]:
    """The raw columns that the estimator reads as categories."""
    *before, final = _steps(estimator)
    if not before:
        return trees.category_places(final)
    routes = _routes(estimator, width)
    return [place for place in range(width) if any(_encoded(chain) is not None for chain in routes[place])]


def learn_categories(estimator: Any, named: dict[str, Column], numbers: Sequence[str]) -> None:
    """Tells each column that only encoders read which categories they know. All others look alike to them.

    A column of numbers that is read so becomes one of categories, unless it is among `numbers`.
    """
    columns, (*before, final) = [*named.values()], _steps(estimator)
    encoded, routes = encoded_places(estimator, len(columns)), _routes(estimator, len(columns))
    listed = {} if before else trees.categories_of(final)
    for place, (name, column) in enumerate(named.items()):
        if column.is_number and (place not in encoded or name_key(name) in map(name_key, numbers)):
            continue
        lists = [*map(_encoded, routes[place])]
        if place in listed:
            column.learn(listed[place][0], as_pandas_category=listed[place][1])
        elif lists and None not in lists:
            column.learn((value for known in lists for value in known or ()), as_pandas_category=False)
        elif column.is_number:
            column.hold_categories()


def _encoded(chain: list[_Stop]) -> list[Any] | None:
    for step, place in chain:
        if kind_of(step) in _ENCODERS and place is not None:
            return list(step.categories_[place])
        if not _fills_gaps(step) or pd.isna(step.statistics_).any():  # An empty column is dropped.
            break
    return None


def cuts_of(
    estimator: Any,
    x: Inputs,
    form: Form,
    fed: Callable[[Any], Any],
    logits: _Logits,
    *,
    unmixed: bool = False,
) -> Cuts | None:
    """The `Cuts` of the audited inputs `x`. `fed` goes from the user's form to the estimator's.

    With `unmixed`, a column has cuts only if no step mixes it with others.
    """
    if not isinstance(x, dict) and x.dtype.kind != "f":
        return None
    names: list[Any] = [*x] if isinstance(x, dict) else [*form.columns] or [*range(x[0].size)]
    given = fed(form(inputs.take(x, slice(1))))
    read = [*map(str, given)] if isinstance(given, pd.DataFrame) else names
    routes = dict(zip(read, _routes(estimator, len(read)), strict=True))
    *before, final = _steps(estimator)

    def features(rows: Inputs) -> Any:
        return _transformed(estimator, fed(form(rows)))

    cuts: list[np.ndarray | None] = []
    forest = read_forest(final)
    direct = (
        {} if before or not forest else _direct_cuts(x, pd.Index(read).get_indexer(names), features, forest)
    )
    for place, name in enumerate(names):
        steps = [step for chain in routes.get(name, []) for step, _ in chain]
        if name not in routes:
            # Only a column that is left out of the estimator's own frame is sure to be unread.
            is_left_out = isinstance(given, pd.DataFrame) and set(read) < set(form.columns)
            cuts.append(np.zeros(0, np.float32) if is_left_out else None)
        elif not routes[name]:
            cuts.append(
                np.zeros(0, np.float32)
                if _is_fitted_on(before[0], _fitted_names(estimator) or read)
                else None
            )
        elif isinstance(x, dict) and x[name].dtype == object:
            known = form.columns[name].known
            if unmixed and not all(
                kind_of(step) in _KEEP_ORDER | _ENCODERS or _fills_gaps(step) for step in steps
            ):
                known = None
            cuts.append(None if known is None else np.array(["", *map(spelled, known)], object))
        elif place in direct:
            cuts.append(direct[place])
        elif forest and all(kind_of(step) in _KEEP_ORDER or _fills_gaps(step) for step in steps):
            cuts.append(_number_cuts(x, place, features, forest, final, is_raw=not steps))
        else:
            cuts.append(None)
    if _hold(cuts, x, logits):
        return cuts
    for place, edges in enumerate(cuts):
        alone = [edges if other == place else None for other in range(len(cuts))]
        if edges is not None and not _hold(alone, x, logits):
            cuts[place] = None
    return cuts if _hold(cuts, x, logits) else None


def _is_fitted_on(step: Any, names: Sequence[Any]) -> bool:
    """Whether the step numbers its columns as `names` does."""
    fitted = getattr(step, "feature_names_in_", None)
    return step.n_features_in_ == len(names) if fitted is None else [*fitted] == [*names]


def _cut_dtype(given: np.ndarray, found: Forest, *, is_raw: bool) -> np.dtype | None:
    """`None` where the threat's bounds, which are float32, are too coarse for these numbers."""
    dtype = np.dtype(found.dtype if is_raw and given.dtype == np.float64 else given.dtype)
    is_fine = dtype.kind == "f" and len(np.unique(given.astype(dtype))) <= len(
        np.unique(given.astype(np.float32))
    )
    return dtype if is_fine else None


def _direct_cuts(x: Inputs, places: np.ndarray, features: _Features, found: Forest) -> dict[int, np.ndarray]:
    """The cuts of the columns that reach the trees unchanged, as features at `places`. One call tests them all."""
    cuts = {}
    for column, (given, place) in enumerate(zip(inputs.flat_columns(x), places, strict=True)):
        limits, dtype = found.thresholds.get(place, np.zeros(0)), _cut_dtype(given, found, is_raw=True)
        if place >= 0 and dtype is not None and not np.isnan(limits).any():
            cuts[column] = cuts_above(limits, dtype.type)
    most = 2 * max(map(len, cuts.values()), default=0)
    if not 0 < most * len(places) <= _MOST_CELLS:
        return {}
    rows = inputs.take(x, np.zeros(most, int))
    sent = inputs.flat_columns(rows)
    for column, limits in cuts.items():
        sent[column][: 2 * len(limits)] = np.append(limits, np.nextafter(limits, -np.inf))
    read = found.matrix(features(rows))
    return {
        column: limits
        for column, limits in cuts.items()
        if np.array_equal(read[:, places[column]].astype(found.dtype), sent[column].astype(found.dtype), True)
    }


def _number_cuts(
    x: Inputs, column: int, features: _Features, found: Forest, final: Any, *, is_raw: bool
) -> np.ndarray | None:
    """For each threshold, the first raw number that passes it. Bisecting through the real steps keeps that exact."""
    given = inputs.flat_columns(x)[column]
    if (dtype := _cut_dtype(given, found, is_raw=is_raw)) is None:
        return None

    def rows(numbers: np.ndarray) -> Inputs:
        copies = inputs.take(x, np.zeros(len(numbers), int))
        inputs.flat_columns(copies)[column][:] = numbers
        return copies

    def read(numbers: np.ndarray, places: np.ndarray) -> np.ndarray:
        table = features(rows(numbers))
        picked = table.iloc[:, places] if isinstance(table, pd.DataFrame) else table[:, places]
        return np.asarray(picked.toarray() if sparse.issparse(picked) else picked).astype(found.dtype)

    ends = np.array([-MAX_MAGNITUDE, MAX_MAGNITUDE], dtype)
    table = features(rows(ends))
    if sparse.issparse(table) and kind_of(final) == "XGBClassifier":
        return None  # It takes a sparse zero for a missing number.
    both = pd.DataFrame(table.toarray() if sparse.issparse(table) else table)
    moved = np.flatnonzero(both.nunique(dropna=False) > 1)
    per_feature = [found.thresholds.get(int(place), np.zeros(0)) for place in moved]
    limits = np.concatenate([[], *per_feature])
    owners = np.repeat(np.arange(len(moved)), [*map(len, per_feature)])
    if np.isnan(limits).any() or len(limits) * table.shape[1] > _MOST_CELLS:
        return None
    if not len(limits):
        return np.zeros(0, np.float32)

    def is_left(numbers: np.ndarray) -> np.ndarray:
        return read(numbers, moved)[np.arange(len(limits)), owners] <= limits

    low, high = (np.full(len(limits), rank) for rank in _ranks(ends))
    starts_left = is_left(_floats(low, dtype))
    # Most pipelines pass numbers on as they are, and then the cut lies next to the threshold.
    near = _ranks(limits.clip(*ends).astype(dtype))
    guesses = iter((near - 2, near + 2))
    while (high > low + 1).any():
        middle = next(guesses, low // 2 + (high + 1) // 2).clip(low, np.maximum(low, high - 1))
        is_before = is_left(_floats(middle, dtype)) == starts_left
        low, high = np.where(is_before, middle, low), np.where(is_before, high, middle)
    return np.unique(_floats(high, dtype))


def _ranks(numbers: np.ndarray) -> np.ndarray:
    """Whole numbers in the order of the floats `numbers`, with neighbours one apart."""
    return np.abs(numbers).view(f"i{numbers.itemsize}").astype(np.int64) * np.where(numbers < 0, -1, 1)


def _floats(ranks: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return np.copysign(np.abs(ranks).astype(f"i{dtype.itemsize}").view(dtype), ranks).astype(dtype)


def _hold(cuts: Cuts, x: Inputs, logits: _Logits) -> bool:
    """A check on the reading: no score may change if every number moves to the middle of its stretch, and if each
    column without cuts takes another row's values."""
    moved = inputs.copy(x)
    for column, limits in zip(inputs.flat_columns(moved), cuts, strict=True):
        if limits is not None and not len(limits):
            column[:] = np.roll(column, 1)
        elif limits is not None and column.dtype.kind == "f":
            below, above = limits[0] - abs(limits[0]) - 1, limits[-1] + abs(limits[-1]) + 1
            edges = np.r_[below, limits, above].astype(float)
            place = np.searchsorted(limits, column.astype(limits.dtype), "right")
            middles = ((edges[place] + edges[place + 1]) / 2).astype(limits.dtype)
            column[:] = np.where(np.isnan(column) | (middles >= edges[place + 1]), column, middles)
    return np.allclose(logits(x), logits(moved), atol=1e-5)
