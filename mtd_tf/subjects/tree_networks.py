"""A user's fitted trees as a Keras model, so that they can be stored without pickle and join a pool."""

from pathlib import Path
from typing import Any

import keras

from mtd_tf.core.errors import InputError
from mtd_tf.modalities.model_files import load_model
from mtd_tf.modalities.table.members.trees import tree_network
from mtd_tf.subjects.boosters import Booster, library_of_file
from mtd_tf.subjects.settings import EndpointLimits
from mtd_tf.trees.reading import read_forest


def from_trees(model: Any) -> keras.Model:
    """Gives a Keras model that answers as fitted trees do. Save it, and name the file in `pool.members`.

    Args:
        model: A tree, forest or boosting classifier of scikit-learn, XGBoost or LightGBM, a `Booster`, or its file.
            It must split on numbers alone.

    Returns:
        A model from a float32 matrix, with `NaN` for a missing number, to a score for each class.

    Example:

    >>> from sklearn.ensemble import RandomForestClassifier
    >>> forest = RandomForestClassifier(5, bootstrap=False).fit([[0.0], [1.0]], [0, 1])
    >>> mtd_tf.from_trees(forest)(np.float32([[0.9]])).numpy().argmax(axis=1).tolist()
    [1]
    """
    booster = Booster.open(model, EndpointLimits())
    estimator, name = booster._estimator if booster else model, getattr(booster, "name", type(model).__name__)
    forest = read_forest(getattr(estimator, "booster_", estimator))
    if forest is None or forest.link is None:
        raise InputError(
            "Only a tree, forest or boosting classifier of scikit-learn, XGBoost or LightGBM that gives "
            f"probabilities can join a pool, without a pipeline around it. Received: {name}"
        )
    has_categories = forest.categories or forest.pandas_categories or forest.category_set is not None
    if has_categories or forest.zero_is_gap is not None:
        raise InputError(
            f"{name} splits on categories, or reads zero as missing, so it cannot join a pool. Fit it on numbers "
            "or one-hot columns, or let `pool.architectures: [trees]` fit the trees."
        )
    names = getattr(estimator, "feature_names_in_", None)
    return tree_network(forest, estimator.n_features_in_, None if names is None else [*map(str, names)])


def load_network(path: Path) -> keras.Model:
    """Opens a `.keras` file, or a model file of XGBoost or LightGBM."""
    return from_trees(path) if library_of_file(path) else load_model(path)
