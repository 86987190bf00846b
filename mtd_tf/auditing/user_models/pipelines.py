"""What a scikit-learn pipeline can tell apart in each raw column: its categories, and its trees' thresholds."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from mtd_tf.auditing.user_models import trees
from mtd_tf.auditing.user_models.forms import Column, Form, spelled
from mtd_tf.auditing.user_models.trees import kind_of
from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError
from mtd_tf.core.inputs import Inputs
from mtd_tf.modalities.table.settings import MAX_MAGNITUDE
from mtd_tf.threats.base import Cuts

_KEEP_ORDER = {"StandardScaler", "MinMaxScaler", "MaxAbsScaler", "RobustScaler", "Binarizer"}
_SELECT = {"VarianceThreshold", "SelectKBest", "SelectPercentile", "SelectFromModel"}
_ENCODERS = {"OneHotEncoder", "OrdinalEncoder", "TargetEncoder"}
_MOST_CELLS = 20_000_000

_Stop = tuple[Any, int | None]
"""A step that a column passes through, and its place among that step's inputs if that is known."""


def _steps(estimator: Any) -> list[Any]:
    """In order, with nested pipelines unpacked, and a search replaced by its winner."""
    if kind_of(estimator) in ("GridSearchCV", "RandomizedSearchCV"):
        return _steps(estimator.best_estimator_)
    if kind_of(estimator) == "Pipeline":
        return [inner for _, step in estimator.steps for inner in _steps(step)]
    is_identity = kind_of(estimator) == "FunctionTransformer" and estimator.func is None
    return [] if is_identity or estimator in (None, "passthrough") else [estimator]


def final_step(estimator: Any) -> Any:
    return _steps(estimator)[-1]


def columns_for(estimator: Any, frame: pd.DataFrame) -> list[str]:
    """The columns that it was fitted on, in that order. XGBoost and LightGBM store them in their own spelling."""
    known = {str(name).replace(" ", "_"): name for name in frame} | {str(name): name for name in frame}
    wanted = [*map(str, estimator.feature_names_in_)]
    if wanted == [f"Column_{place}" for place in range(frame.shape[1])]:
        return [*frame]
    if absent := [name for name in wanted if name not in known]:
        raise InputError(f"The estimator was fitted on columns that are not among the inputs: {absent[:20]}.")
    return [known[name] for name in wanted]


def _routes(estimator: Any, width: int) -> list[list[list[_Stop]]]:
    """For each raw column, every chain of steps that leads from it to the last one."""
    before = _steps(estimator)[:-1]
    if not before or kind_of(before[0]) != "ColumnTransformer":
        return [[[(step, place) for step in before]] for place in range(width)]
    routes: list[list[list[_Stop]]] = [[] for _ in range(width)]
    for name, branch, _ in before[0].transformers_:
        for place, column in enumerate(
            before[0]._transformer_to_input_indices[name] if branch != "drop" else ()
        ):
            routes[column].append(
                [*((step, place) for step in _steps(branch)), *((s, None) for s in before[1:])]
            )
    return routes


def _fills_gaps(step: Any) -> bool:
    return kind_of(step) == "SimpleImputer" and pd.isna(step.missing_values)


def learn_categories(estimator: Any, columns: list[Column]) -> None:
    """Tells each column that only encoders read which categories they know. All others look alike to them."""
    texts, (*before, final) = [column for column in columns if not column.is_number], _steps(estimator)
    if not before and (own := trees.own_categories(final, [column in texts for column in columns])):
        for column, known in zip(texts, own, strict=True):
            column.learn((value for value in known if not pd.isna(value)), as_codes=True)
    for column, chains in zip(columns, _routes(estimator, len(columns)), strict=True):
        lists = [*map(_encoded, chains)]
        if column in texts and None not in lists:
            column.learn((v for known in lists for v in known or () if not pd.isna(v)), as_codes=False)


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
    answers: Callable[[Inputs], tuple[np.ndarray, np.ndarray]],
) -> Cuts | None:
    """The `Cuts` of the audited inputs `x`. `fed` goes from the user's form to the estimator's."""
    if not isinstance(x, dict) and x.dtype != np.float32:
        return None
    names: list[Any] = [*x] if isinstance(x, dict) else [*form.columns] or [*range(x[0].size)]
    given = fed(form(inputs.take(x, slice(1))))
    read = [*map(str, given)] if isinstance(given, pd.DataFrame) else names
    routes = dict(zip(read, _routes(estimator, len(read)), strict=True))
    *before, final = _steps(estimator)

    def features(rows: Inputs) -> Any:
        table = fed(form(rows))
        for step in before:
            table = step.transform(table)
        return table

    is_text = {name: isinstance(x, dict) and x[name].dtype == object for name in names}
    cuts: list[np.ndarray | None] = []
    thresholds = trees.thresholds_of(final)
    for place, name in enumerate(names):
        steps = [step for chain in routes.get(name, []) for step, _ in chain]
        if not routes.get(name):
            cuts.append(np.zeros(0, np.float32))
        elif is_text[name]:
            known = form.columns[name].known
            cuts.append(None if known is None else np.array(["", *map(spelled, known)], object))
        elif thresholds and all(
            kind_of(step) in _KEEP_ORDER | _SELECT or _fills_gaps(step) for step in steps
        ):
            cuts.append(_number_cuts(_with_numbers(x, place), features, thresholds, final))
        else:
            cuts.append(None)
    return cuts if _hold(cuts, x, answers) else None


def _with_numbers(x: Inputs, place: int) -> Callable[[np.ndarray], Inputs]:
    """Gives copies of the first input, with the given numbers in one column."""

    def rows(numbers: np.ndarray) -> Inputs:
        copies = inputs.take(x, np.zeros(len(numbers), int))
        _columns(copies)[place][:] = numbers
        return copies

    return rows


def _columns(x: Inputs) -> list[np.ndarray]:
    """Views, through which `x` can be changed."""
    return [column for part in inputs.columns(x) for column in part.reshape(len(part), -1).T]


def _number_cuts(
    rows: Callable[[np.ndarray], Inputs],
    features: Callable[[Inputs], Any],
    found: trees.Thresholds,
    final: Any,
) -> np.ndarray | None:
    """For each threshold, the first raw float32 that passes it. Bisecting through the real steps keeps that exact."""

    def read(numbers: np.ndarray, places: np.ndarray) -> np.ndarray:
        table = features(rows(numbers))
        picked = table.iloc[:, places] if isinstance(table, pd.DataFrame) else table[:, places]
        return np.asarray(picked.toarray() if sparse.issparse(picked) else picked).astype(found.dtype)

    ends = np.array([-MAX_MAGNITUDE, MAX_MAGNITUDE], np.float32)
    table = features(rows(ends))
    if sparse.issparse(table) and kind_of(final) == "XGBClassifier":
        return None  # It takes a sparse zero for a missing number.
    both = pd.DataFrame(table.toarray() if sparse.issparse(table) else table)
    moved = np.flatnonzero(both.nunique(dropna=False) > 1)
    own = [found.by_feature.get(int(place), np.zeros(0)) for place in moved]
    limits, owners = np.concatenate([[], *own]), np.repeat(np.arange(len(moved)), [*map(len, own)])
    if np.isnan(limits).any() or len(limits) * table.shape[1] > _MOST_CELLS:
        return None
    if not len(limits):
        return np.zeros(0, np.float32)

    def is_left(numbers: np.ndarray) -> np.ndarray:
        return read(numbers, moved)[np.arange(len(limits)), owners] <= limits

    low, high = (np.full(len(limits), rank) for rank in _ranks(ends))
    starts_left = is_left(_floats(low))
    # Most pipelines pass numbers on as they are, and then the cut lies next to the threshold.
    near = _ranks(limits.clip(*ends).astype(np.float32))
    guesses = iter((near - 2, near + 2))
    while (high - low > 1).any():
        middle = next(guesses, (low + high) // 2).clip(low, high)
        is_before = is_left(_floats(middle)) == starts_left
        low, high = np.where(is_before, middle, low), np.where(is_before, high, middle)
    return np.unique(_floats(high))


def _ranks(numbers: np.ndarray) -> np.ndarray:
    """Whole numbers in the order of the float32 `numbers`, with neighbours one apart."""
    return np.abs(numbers).view(np.int32).astype(np.int64) * np.where(numbers < 0, -1, 1)


def _floats(ranks: np.ndarray) -> np.ndarray:
    return np.copysign(np.abs(ranks).astype(np.int32).view(np.float32), ranks).astype(np.float32)


def _hold(cuts: Cuts, x: Inputs, answers: Callable[[Inputs], tuple[np.ndarray, np.ndarray]]) -> bool:
    """A check on the reading: moving every number to the middle of its stretch must change no score."""
    moved = inputs.copy(x)
    for column, own in zip(_columns(moved), cuts, strict=True):
        if own is not None and column.dtype == np.float32 and len(own):
            edges = np.concatenate([[own[0] - abs(own[0]) - 1], own, [own[-1] + abs(own[-1]) + 1]]).astype(
                float
            )
            place = np.searchsorted(own, column, "right")
            middles = ((edges[place] + edges[place + 1]) / 2).astype(np.float32)
            column[:] = np.where(np.isnan(column) | (middles >= edges[place + 1]), column, middles)
    return np.allclose(answers(x)[1], answers(moved)[1], atol=1e-5)
