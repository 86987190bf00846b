"""Reading the thresholds of a tree ensemble from scikit-learn, XGBoost or LightGBM."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

_SKLEARN = {
    "DecisionTreeClassifier",
    "ExtraTreeClassifier",
    "RandomForestClassifier",
    "ExtraTreesClassifier",
    "GradientBoostingClassifier",
}
_HISTOGRAMS, _XGBOOST, _LIGHTGBM = "HistGradientBoostingClassifier", "XGBClassifier", "LGBMClassifier"

_Split = tuple[int, float]
"""A feature and a threshold. NaN stands for a split that is no threshold, such as one between categories."""


@dataclass(frozen=True)
class Thresholds:
    """A number goes left where it is at most a threshold, once it is cast to `dtype`."""

    by_feature: dict[int, np.ndarray]
    dtype: type


def kind_of(step: Any) -> str:
    """The class's name, if a library defines it. A subclass may answer in any way."""
    is_stock = type(step).__module__.partition(".")[0] in ("sklearn", "xgboost", "lightgbm")
    return type(step).__name__ if is_stock else ""


def answers_by_highest_score(model: Any) -> bool:
    is_plain = getattr(model, "objective", None) in (None, "binary:logistic", "multi:softprob")
    return is_plain and kind_of(model) in {*_SKLEARN, _HISTOGRAMS, _XGBOOST, _LIGHTGBM}


def thresholds_of(model: Any) -> Thresholds | None:
    """`None` unless the model's scores stay the same between its thresholds."""
    kind = kind_of(model)
    if kind in _SKLEARN and getattr(model, "init", None) in (None, "zero"):
        splits = _sklearn_splits(model)
    elif kind == _HISTOGRAMS:
        splits = _histogram_splits(model)
    elif kind == _XGBOOST and model.booster != "gblinear" and np.isnan(model.missing):
        splits = _xgboost_splits(model)
    elif kind == _LIGHTGBM and not any(map(model.booster_.params.get, ("linear_tree", "linear_trees"))):
        trees = model.booster_.dump_model()["tree_info"]
        splits = (split for tree in trees for split in _lightgbm_splits(tree["tree_structure"]))
    else:
        return None
    found = defaultdict(list)
    for feature, threshold in splits:
        found[int(feature)].append(threshold)
    dtype = np.float64 if kind in (_HISTOGRAMS, _LIGHTGBM) else np.float32
    return Thresholds({place: np.unique(np.array(found[place], float)) for place in found}, dtype)


def _sklearn_splits(model: Any) -> Iterator[_Split]:
    for part in np.array(getattr(model, "estimators_", [model]), object).ravel():
        is_split = part.tree_.children_left >= 0
        yield from zip(part.tree_.feature[is_split], part.tree_.threshold[is_split], strict=True)


def _histogram_splits(model: Any) -> Iterator[_Split]:
    is_category = np.isin(np.arange(model.n_features_in_), category_places(model))
    features = np.argsort(~is_category, kind="stable")  # Its trees number the categories first.
    nodes = np.concatenate([tree.nodes for trees in model._predictors for tree in trees])
    nodes = nodes[nodes["is_leaf"] == 0]
    thresholds = np.where(nodes["is_categorical"], np.nan, nodes["num_threshold"])
    yield from zip(features[nodes["feature_idx"]], thresholds, strict=True)


def _xgboost_splits(model: Any) -> Iterator[_Split]:
    booster = json.loads(model.get_booster().save_raw("json"))["learner"]["gradient_booster"]
    for tree in booster.get("gbtree", booster)["model"]["trees"]:
        is_split = np.array(tree["left_children"]) >= 0
        # XGBoost goes left where a number is below the threshold.
        below = np.nextafter(np.array(tree["split_conditions"], np.float32), np.float32(-np.inf))
        thresholds = np.where(tree["split_type"], np.nan, below)
        yield from zip(np.array(tree["split_indices"])[is_split], thresholds[is_split], strict=True)


def _lightgbm_splits(node: dict[str, Any]) -> Iterator[_Split]:
    if "split_feature" in node:
        is_plain = node["decision_type"] == "<=" and node["missing_type"] != "Zero"
        yield node["split_feature"], node["threshold"] if is_plain else np.nan
        yield from _lightgbm_splits(node["left_child"])
        yield from _lightgbm_splits(node["right_child"])


def category_places(model: Any) -> list[int]:
    """The features that the trees split as categories."""
    kind = kind_of(model)
    if kind == _HISTOGRAMS and model.is_categorical_ is not None:
        return np.flatnonzero(model.is_categorical_).tolist()
    if kind == _LIGHTGBM:
        return sorted(model.booster_._get_loaded_param().get("categorical_feature", ()))
    types = model.get_booster().feature_types if kind == _XGBOOST else None
    return [place for place, name in enumerate(types or ()) if name == "c"]


def categories_of(model: Any) -> dict[int, tuple[list[Any], bool]]:
    """For each such feature: the categories that the trees know, and whether they need a pandas category."""
    kind, places = kind_of(model), category_places(model)
    if kind == _HISTOGRAMS and places:
        lists = model._preprocessor.named_transformers_["encoder"].categories_
        return {place: ([*known], False) for place, known in zip(places, lists, strict=True)}
    if kind == _LIGHTGBM and not model.booster_.pandas_categorical:
        dumped = model.booster_.dump_model(num_iteration=1)
        infos = [dumped["feature_infos"].get(dumped["feature_names"][place], {}) for place in places]
        return {place: (info.get("values", []), False) for place, info in zip(places, infos, strict=True)}
    lists = model.booster_.pandas_categorical if kind == _LIGHTGBM else []
    if kind == _XGBOOST and places and hasattr(model.get_booster(), "get_categories"):
        stored = model.get_booster().get_categories(export_to_arrow=True).to_arrow() or []
        lists = [known.to_pylist() for _, known in stored if known is not None]
    is_matched = len(lists) == len(places)
    return {place: (known, True) for place, known in zip(places, lists, strict=False) if is_matched}
