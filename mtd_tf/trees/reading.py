"""Reading a `Forest` from a fitted model of scikit-learn, XGBoost or LightGBM."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.special import logit

from mtd_tf.trees.forest import NEARLY_ZERO, Forest

_AVERAGED = {
    "DecisionTreeClassifier",
    "ExtraTreeClassifier",
    "RandomForestClassifier",
    "ExtraTreesClassifier",
}


@dataclass
class _Tree:
    """As in `Forest`, with the root at 0."""

    is_leaf: Any
    feature: Any
    threshold: Any
    left: Any
    right: Any
    gap_left: Any
    value: np.ndarray
    codes: dict[int, Iterable[int]] = field(default_factory=dict)
    """For each split between categories, the codes that it lists."""
    zero_is_gap: Any = False


def kind_of(step: Any) -> str:
    """The class's name, if a library defines it. A subclass may answer in any way."""
    is_stock = type(step).__module__.partition(".")[0] in ("sklearn", "xgboost", "lightgbm", "mtd_tf")
    return type(step).__name__ if is_stock else ""


def read_forest(model: Any) -> Forest | None:
    """The trees that a fitted classifier or booster predicts with, or `None` if it is not made of such trees.

    Example:
        >>> forest = read_forest(HistGradientBoostingClassifier().fit(x, y))
        >>> forest.scores(forest.matrix(x)).argmax(axis=1)
    """
    kind = kind_of(model)
    if kind in _AVERAGED:
        return _averaged(model)
    if kind == "GradientBoostingClassifier" and model.init in (None, "zero"):
        return _gradient_boosting(model)
    if kind == "HistGradientBoostingClassifier":
        return _histogram_boosting(model)
    if kind == "XGBClassifier" and np.isnan(model.missing):
        return _xgboost(model.get_booster())
    if kind == "LGBMClassifier":
        return _lightgbm(model.booster_)
    if kind == "Booster":
        return _xgboost(model) if hasattr(model, "save_raw") else _lightgbm(model)
    return None


def _joined(
    trees: Sequence[_Tree], base: Any, *, listed_go_left: bool = True, **settings: Any
) -> Forest | None:
    if not trees:
        return None
    sizes = [len(tree.is_leaf) for tree in trees]
    roots, nodes = np.cumsum([0, *sizes[:-1]]), np.arange(sum(sizes))

    def all_of(name: str, dtype: type) -> np.ndarray:
        parts = [np.broadcast_to(getattr(tree, name), len(tree.is_leaf)) for tree in trees]
        return np.concatenate(parts).astype(dtype)

    is_leaf, offsets, zero_is_gap = all_of("is_leaf", bool), roots.repeat(sizes), all_of("zero_is_gap", bool)
    listed = {
        root + n: [*codes] for root, t in zip(roots, trees, strict=True) for n, codes in t.codes.items()
    }
    category_set = np.full(len(nodes), -1)
    sets = np.zeros(
        (len(listed), max((max(codes, default=0) for codes in listed.values()), default=0) + 2), bool
    )
    for row, (node, codes) in enumerate(listed.items()):
        category_set[node], sets[row, codes] = row, True
    return Forest(
        roots=roots,
        feature=np.where(is_leaf, -1, all_of("feature", int)),
        threshold=np.where(is_leaf, 0, all_of("threshold", float)),
        left=np.where(is_leaf, nodes, all_of("left", int) + offsets),
        right=np.where(is_leaf, nodes, all_of("right", int) + offsets),
        gap_left=all_of("gap_left", bool),
        value=np.where(is_leaf[:, None], np.concatenate([tree.value for tree in trees]), 0.0),
        base=_by_class(base),
        category_set=category_set if listed else None,
        category_sets=sets if listed_go_left else ~sets,
        zero_is_gap=zero_is_gap if zero_is_gap.any() else None,
        **settings,
    )


def _by_class(scores: Any) -> np.ndarray:
    """A single score is that of the second of two classes."""
    scores = np.ravel(scores).astype(float)
    return np.append(0, scores) if len(scores) == 1 else scores


def _for_output(values: Any, output: int, outputs: int) -> np.ndarray:
    return np.outer(values, _by_class(np.arange(outputs) == output))


def _sklearn_tree(tree: Any, value: np.ndarray) -> _Tree:
    left, right = tree.children_left, tree.children_right
    return _Tree(left < 0, tree.feature, tree.threshold, left, right, tree.missing_go_to_left, value)


def _averaged(model: Any) -> Forest | None:
    parts = [part.tree_ for part in getattr(model, "estimators_", [model])]
    shares = [part.value[:, 0] / part.value[:, 0].sum(axis=1, keepdims=True).clip(1e-300) for part in parts]
    trees = [_sklearn_tree(part, share / len(parts)) for part, share in zip(parts, shares, strict=True)]
    is_plain = model.n_outputs_ == 1 and model.n_classes_ > 1
    return _joined(trees, np.zeros(model.n_classes_), link="probability") if is_plain else None


def _gradient_boosting(model: Any) -> Forest | None:
    outputs, to_logit = model.estimators_.shape[1], 2 if model.loss == "exponential" else 1
    rate = to_logit * model.learning_rate
    trees = [
        _sklearn_tree(part.tree_, _for_output(rate * part.tree_.value.ravel(), output, outputs))
        for (_, output), part in np.ndenumerate(model.estimators_)
    ]
    return _joined(trees, to_logit * model._raw_predict_init(np.zeros((1, model.n_features_in_))))


def _histogram_boosting(model: Any) -> Forest | None:
    is_category = (
        np.zeros(model.n_features_in_, bool) if model.is_categorical_ is None else model.is_categorical_
    )
    features = np.argsort(~is_category, kind="stable")  # Its trees number the categories first.
    known = model._preprocessor.named_transformers_["encoder"].categories_ if is_category.any() else []
    trees = []
    for predictors in model._predictors:
        for output, predictor in enumerate(predictors):
            nodes = predictor.nodes
            bits = np.unpackbits(predictor.raw_left_cat_bitsets.view(np.uint8), axis=1, bitorder="little")
            splits = np.flatnonzero(nodes["is_categorical"] & (nodes["is_leaf"] == 0)).tolist()
            trees.append(
                _Tree(
                    nodes["is_leaf"],
                    features[nodes["feature_idx"]],
                    nodes["num_threshold"],
                    nodes["left"],
                    nodes["right"],
                    nodes["missing_go_to_left"],
                    value=_for_output(nodes["value"], output, len(predictors)),
                    codes={node: np.flatnonzero(bits[nodes["bitset_idx"][node]]) for node in splits},
                )
            )
    categories = dict(zip(np.flatnonzero(is_category).tolist(), map(list, known), strict=True))
    return _joined(trees, model._baseline_prediction, dtype=np.float64, categories=categories)


def _xgboost(booster: Any) -> Forest | None:
    learner = json.loads(booster.save_raw("json"))["learner"]
    boosting, parameters = learner["gradient_booster"], learner["learner_model_param"]
    if boosting["name"] == "gblinear":
        return None
    model, outputs = boosting.get("gbtree", boosting)["model"], max(1, int(parameters["num_class"]))
    count = len(model["trees"])
    if (best := booster.attr("best_iteration")) is not None:
        count = count // booster.num_boosted_rounds() * (int(best) + 1)
    trees = []
    weights = boosting.get("weight_drop", np.ones(count))
    for tree, output, weight in zip(model["trees"][:count], model["tree_info"], weights, strict=False):
        numbers, left = np.array(tree["split_conditions"], np.float32), np.array(tree["left_children"])
        spans = zip(
            tree["categories_nodes"], tree["categories_segments"], tree["categories_sizes"], strict=True
        )
        trees.append(
            _Tree(
                left < 0,
                tree["split_indices"],
                np.nextafter(numbers, np.float32(-np.inf)),  # It goes left below the threshold.
                left,
                tree["right_children"],
                tree["default_left"],
                _for_output(weight * numbers.astype(float), output, outputs),
                {node: tree["categories"][start : start + size] for node, start, size in spans},
            )
        )
    objective = learner["objective"]["name"]
    base = np.resize(np.array(parameters["base_score"].strip("[]").split(","), float), outputs)
    is_logistic = objective in ("binary:logistic", "reg:logistic")
    has_one_value = all(int(tree["tree_param"]["size_leaf_vector"]) <= 1 for tree in model["trees"])
    is_known = has_one_value and (is_logistic or objective.startswith("multi:soft"))
    return _joined(
        trees,
        logit(base) if is_logistic else base,
        listed_go_left=False,
        link="logit" if is_known and int(parameters.get("num_target", 1)) == 1 else None,
        categories=xgboost_categories(booster),
    )


def xgboost_categories(booster: Any) -> dict[int, list[Any]]:
    """The categories that a booster remembers for each feature, as it does since XGBoost 3.1."""
    if "c" not in (booster.feature_types or ()) or not hasattr(booster, "get_categories"):
        return {}
    stored = booster.get_categories(export_to_arrow=True).to_arrow() or []
    return {place: known.to_pylist() for place, (_, known) in enumerate(stored) if known is not None}


def _lightgbm(booster: Any) -> Forest | None:
    model = booster.dump_model()
    outputs, (objective, *options) = model["num_tree_per_iteration"], model.get("objective", "custom").split()
    scale = float(dict(option.partition(":")[::2] for option in options).get("sigmoid", 1))
    scale /= len(model["tree_info"]) // outputs if model["average_output"] else 1
    trees = []
    for number, tree in enumerate(model["tree_info"]):
        nodes, left = [tree["tree_structure"]], []
        for node in nodes:
            left.append(len(nodes))
            nodes += [node[side] for side in ("left_child", "right_child") if side in node]
        if any("leaf_coeff" in node for node in nodes):
            return None
        thresholds, gap_left = zip(*map(_lightgbm_split, nodes), strict=True)
        listed = {
            place: node["threshold"] for place, node in enumerate(nodes) if node.get("decision_type") == "=="
        }
        trees.append(
            _Tree(
                ["split_feature" not in node for node in nodes],
                [node.get("split_feature", -1) for node in nodes],
                thresholds,
                left,
                np.add(left, 1),
                gap_left,
                _for_output([scale * node.get("leaf_value", 0) for node in nodes], number % outputs, outputs),
                {place: map(int, str(codes).split("||")) for place, codes in listed.items()},
                [node.get("missing_type") == "Zero" and node["decision_type"] == "<=" for node in nodes],
            )
        )
    link = "logit" if objective in ("binary", "multiclass", "cross_entropy") else None
    places, known = lightgbm_category_places(booster), booster.pandas_categorical or []
    categories = dict(zip(places, known, strict=True)) if len(places) == len(known) else {}
    return _joined(
        trees, np.zeros(outputs), dtype=np.float64, link=link, categories=categories, pandas_categories=known
    )


def lightgbm_category_places(booster: Any) -> list[int]:
    return sorted(booster._get_loaded_param().get("categorical_feature", ()))


def _lightgbm_split(node: dict[str, Any]) -> tuple[float, bool]:
    """A node's threshold, and whether a gap goes left."""
    if node.get("decision_type") != "<=":
        return 0.0, False
    threshold = np.inf if node["threshold"] >= 1e300 else node["threshold"]  # JSON has no infinity.
    if abs(threshold) <= NEARLY_ZERO:
        threshold = NEARLY_ZERO if threshold >= 0 else np.nextafter(-NEARLY_ZERO, -1)
    return threshold, threshold >= 0 if node["missing_type"] == "None" else node["default_left"]
