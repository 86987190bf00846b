"""What a tree ensemble from scikit-learn, XGBoost or LightGBM says about its answers and its categories."""

from typing import Any

import numpy as np

from mtd_tf.trees.reading import kind_of, lightgbm_category_places, xgboost_categories

_SKLEARN = {
    "DecisionTreeClassifier",
    "ExtraTreeClassifier",
    "RandomForestClassifier",
    "ExtraTreesClassifier",
    "GradientBoostingClassifier",
}
_HISTOGRAMS, _XGBOOST, _LIGHTGBM = "HistGradientBoostingClassifier", "XGBClassifier", "LGBMClassifier"


def answers_by_highest_score(model: Any) -> bool:
    is_plain = getattr(model, "objective", None) in (None, "binary:logistic", "multi:softprob")
    return is_plain and kind_of(model) in {*_SKLEARN, _HISTOGRAMS, _XGBOOST, _LIGHTGBM}


def category_places(model: Any) -> list[int]:
    """The features that the trees split as categories."""
    kind = kind_of(model)
    if kind == _HISTOGRAMS and model.is_categorical_ is not None:
        return np.flatnonzero(model.is_categorical_).tolist()
    if kind == _LIGHTGBM:
        return lightgbm_category_places(model.booster_)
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
    if kind == _XGBOOST:
        lists = [*xgboost_categories(model.get_booster()).values()]
    is_matched = len(lists) == len(places)
    return {place: (known, True) for place, known in zip(places, lists, strict=False) if is_matched}
