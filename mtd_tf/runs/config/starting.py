"""Where members start when the user gives a network, and what that means for the test split."""

from collections.abc import Collection

import keras
import numpy as np
from scipy.optimize import linear_sum_assignment

from mtd_tf.attacks.target import Target
from mtd_tf.auditing.metrics import beats_majority, confusion
from mtd_tf.core.errors import InputError
from mtd_tf.defense.classifiers import declared_classes
from mtd_tf.defense.keyed_xor import KeyedXOR
from mtd_tf.modalities.loading import Dataset
from mtd_tf.runs.config.sections import Config, is_model_file
from mtd_tf.threats.box import BoxThreat
from mtd_tf.training.pretrained import classifier_of, is_for_another_task, is_trained


def _trains_from_file(config: Config) -> bool:
    return any(map(is_model_file, config.pool.architectures or []))


def start_of(config: Config, network: keras.Model | None, modality: str) -> str | None:
    """`pool.start`, where members are trained from a file."""
    if network is None or not _trains_from_file(config):
        return config.pool.start
    # Each member gets a key of its own, behind which the old weights mean nothing.
    is_keyed = any(isinstance(layer, KeyedXOR) for layer in network._flatten_layers())
    if is_keyed and config.pool.start == "weights":
        raise InputError("pool.start cannot be weights for a keyed network: all members would share its key.")
    suits = modality == "image" and is_trained(network) and not is_keyed
    return config.pool.start or ("weights" if suits else "fresh")


def needs_new_head(config: Config, network: keras.Model, classes: int, modality: str) -> bool:
    """A near miss in the number of classes is more likely a mistake, unless the user asked for the weights."""
    if modality != "image" or config.pool.members or not _trains_from_file(config):
        return False
    is_asked = config.pool.start == "weights" and declared_classes(network) not in (None, classes)
    return is_asked or is_for_another_task(network, classes)


def keeps_own_head(config: Config, network: keras.Model, labels: Collection[str], modality: str) -> bool:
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
    if needs_new_head(config, network, len(dataset.classes), dataset.modality.name):
        return False
    train, sample = dataset.train, dataset.train.sample(200).loaded()
    member = dataset.modality.adapter.as_member(network, train.x, train.y, config.threat.range)
    if declared_classes(member) not in (None, len(dataset.classes)):
        return False
    labels = Target.of(member, BoxThreat(1), sample.x).labels(sample.x)[:, 0]
    matrix = confusion(np.eye(len(dataset.classes))[labels], sample.y)
    return beats_majority(matrix[:, linear_sum_assignment(-matrix)[1]] if in_any_order else matrix)
