"""The config values that a new run takes from its data and from the user's network, where the config has none."""

import math
from collections.abc import Collection
from typing import Any

import keras
import numpy as np
from scipy.optimize import linear_sum_assignment

from mtd_tf.attacks.target import Target
from mtd_tf.core.confusion import beats_majority, confusion
from mtd_tf.core.errors import InputError
from mtd_tf.data.splits import Split
from mtd_tf.defense.classifiers import declared_classes
from mtd_tf.defense.keyed_xor import KeyedXOR
from mtd_tf.modalities.loading import Dataset
from mtd_tf.modalities.modality import Modality
from mtd_tf.runs.config.loading import merged
from mtd_tf.runs.config.sections import Config, is_model_file
from mtd_tf.threats.box import BoxThreat
from mtd_tf.training.pretrained import classifier_of, is_for_another_task, is_trained, tuning_rate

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


def _trains_from_file(config: Config) -> bool:
    return any(map(is_model_file, config.pool.architectures or []))


def start_of(config: Config, network: keras.Model | None, modality: Modality) -> str | None:
    """`pool.start`, where members are trained from a file."""
    if network is None or not _trains_from_file(config):
        return config.pool.start
    # Each member gets a key of its own, behind which the old weights mean nothing.
    is_keyed = any(isinstance(layer, KeyedXOR) for layer in network._flatten_layers())
    if is_keyed and config.pool.start == "weights":
        raise InputError("pool.start cannot be weights for a keyed network: all members would share its key.")
    suits = "start" in modality.pool_keys and is_trained(network) and not is_keyed
    return config.pool.start or ("weights" if suits else "fresh")


def needs_new_head(config: Config, network: keras.Model, classes: int, modality: Modality) -> bool:
    """A near miss in the number of classes is more likely a mistake, unless the user asked for the weights."""
    if "start" not in modality.pool_keys or config.pool.members or not _trains_from_file(config):
        return False
    is_asked = config.pool.start == "weights" and declared_classes(network) not in (None, classes)
    return is_asked or is_for_another_task(network, classes)


def keeps_its_head(config: Config, network: keras.Model, labels: Collection[str], modality: Modality) -> bool:
    """Labels that are the network's output numbers may be only some of them, unless it is pretrained on others."""
    outputs = declared_classes(network)
    are_numbers = (
        outputs and len(network.outputs[0].shape) == 2 and set(labels) <= {*map(str, range(outputs))}
    )
    is_copied_whole = config.pool.start == "fresh" and classifier_of(network) is not None
    if are_numbers and (is_copied_whole or not is_for_another_task(network, len(labels))):
        return True
    return not needs_new_head(config, network, len(labels), modality)


def may_know_test_rows(config: Config, network: keras.Model, dataset: Dataset) -> bool:
    """Whether test rows that were drawn from the user's data may be among those that trained `network`."""
    return dataset.is_test_drawn and knows_task(config, network, dataset, in_any_order=True)


def knows_task(config: Config, network: keras.Model, dataset: Dataset, *, in_any_order: bool = False) -> bool:
    """Whether the network already does this task, as it would if it was trained on such data."""
    if needs_new_head(config, network, len(dataset.classes), dataset.modality):
        return False
    train, sample = dataset.train, dataset.train.sample(200).loaded()
    member = dataset.modality.adapter.as_member(network, train.x, train.y, config.threat.range)
    if declared_classes(member) not in (None, len(dataset.classes)):
        return False
    labels = Target.of(member, BoxThreat(1), sample.x).labels(sample.x)[:, 0]
    matrix = confusion(np.eye(len(dataset.classes))[labels], sample.y)
    return beats_majority(matrix[:, linear_sum_assignment(-matrix)[1]] if in_any_order else matrix)
