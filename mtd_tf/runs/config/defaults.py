"""The config values that a new run takes from its data, where the user gives none."""

import math
from typing import Any

import keras
import numpy as np

from mtd_tf.data.splits import Split
from mtd_tf.modalities.modality import Modality
from mtd_tf.runs.config.loading import merged
from mtd_tf.runs.config.sections import Config
from mtd_tf.training.pretrained import tuning_rate

_ROWS_TO_SEE = 150_000


def defaults_for(
    config: Config, modality: Modality, typical: Split, labels: np.ndarray, trained: keras.Model | None
) -> dict[str, Any]:
    """`typical` is what one member trains on, `labels` are those of all the training rows, and `trained` is the
    network that members start from."""
    counts = np.bincount(labels)
    general = {
        "epochs": int(np.clip(math.ceil(_ROWS_TO_SEE / len(typical)), 3, 100)),
        "balance": 0.5 if counts.max() > 4 * counts[counts > 0].min() else 0.0,
    }
    defaults = merged({"training": general}, modality.builder.defaults(typical.x, typical.y))
    if not config.data.partition:  # A partitioned pool takes no setting from its data.
        defaults = merged(defaults, modality.builder.defaults_under(config.threat, typical.x))
    if config.pool.split:
        defaults = merged(defaults, {"pool": {"architectures": ["mlp"]}, "training": {"method": "plain"}})
    elif config.training.method == "interval" and modality.builder.for_intervals:
        defaults = merged(defaults, {"pool": {"architectures": [*modality.builder.for_intervals]}})
    networks = [*config.pool.members, *(config.pool.architectures or defaults["pool"]["architectures"])]
    defaults = merged(defaults, {"training": modality.builder.recipe(networks, typical.x)})
    is_special = config.pool.split or config.pool.keyed or config.data.partition or config.pool.members
    if not is_special and config.training.method != "interval":
        defaults = merged(defaults, _pool_recipe(config, modality, typical, trained))
    return defaults


def _pool_recipe(
    config: Config, modality: Modality, train: Split, trained: keras.Model | None
) -> dict[str, Any]:
    networks = config.pool.architectures
    recipe = modality.builder.pool_recipe(networks, train.x, train.y, pretrained=trained is not None)
    if trained is not None and "training" in recipe:
        recipe["training"]["learning_rate"] = tuning_rate(trained, hardens=config.training.method != "plain")
    if config.threat.norm != "linf" and "method" in recipe.get("training", {}):
        recipe["training"]["method"] = "pgd"
    if config.pool.n == 1:
        recipe.get("pool", {}).pop("backbone", None)
    return recipe
