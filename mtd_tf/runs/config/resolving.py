"""Reads a config's data, and fills in everything that depends on it or on the user's network."""

import hashlib
import math
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
import numpy as np
from scipy.optimize import linear_sum_assignment

from mtd_tf.attacks.target import Target
from mtd_tf.auditing.report import SEEN_TEST_ROWS
from mtd_tf.core.confusion import beats_majority, confusion
from mtd_tf.core.errors import InputError, suggest
from mtd_tf.core.progress import log
from mtd_tf.data.labels import classes_for_outputs, label_key
from mtd_tf.data.splits import Split, few_sources, split_in_words
from mtd_tf.defense.classifiers import declared_classes
from mtd_tf.defense.keyed_xor import KeyedXOR
from mtd_tf.modalities.catalog import named_modality
from mtd_tf.modalities.loading import Dataset, make_dataset, read_for_splitting
from mtd_tf.modalities.modality import Modality
from mtd_tf.runs.config.loading import Overrides, load_config, merged, nested, validated
from mtd_tf.runs.config.sections import Config, is_model_file, modality_of, network_files
from mtd_tf.subjects.tree_networks import load_network
from mtd_tf.threats.box import BoxThreat
from mtd_tf.threats.settings import ThreatSettings
from mtd_tf.training.member import MemberJob
from mtd_tf.training.pretrained import classifier_of, is_for_another_task, is_trained, tuning_recipe

_FEWEST_TYPICAL_ROWS = 200
_ROWS_TO_SEE = 150_000


def network_hashes(config: Config) -> dict[str, str]:
    return {file: hashlib.sha256(Path(file).read_bytes()).hexdigest() for file in network_files(config)}


def config_for(
    config: Any, data: Any, *, label: str | None, model: str | Path | None = None, overrides: Overrides
) -> tuple[Config, Any]:
    """The config for a command's arguments, and `data` again if that is in memory."""
    if data is None or isinstance(data, str | Path):
        return load_config(config, data=data, label=label, model=model, overrides=overrides), None
    from_memory = merged(nested(overrides), {"data": {"source": "data.npz"}})
    config = {} if config is None else config
    return load_config(config, label=label, model=model, overrides=from_memory), data


def resolve(
    config: Config, in_memory: Any = None, stored_classes: Sequence[str] = ()
) -> tuple[Config, Dataset]:
    """The config with nothing left to infer, and its data. A run that resumes keeps its `stored_classes`."""
    if config.pool.split == "features" and not {"norm", "max_columns"} & config.threat.model_fields_set:
        config = load_config(config, overrides={"threat.norm": "l0"})
    network = next((load_network(Path(file)) for file in network_files(config)), None)

    def modality_for(name: str) -> Modality:
        modality = replace(config.configured(name), classes=stored_classes)
        return modality if network is None else modality.with_settings(modality.adapter.settings_for(network))

    source = config.data.source if in_memory is None else in_memory
    modality, rows = read_for_splitting(source, config.data, modality_for)
    assert rows.labels is not None
    if config.data.split and rows.part is None:
        columns = [] if rows.details is None else rows.details.columns
        raise InputError(
            f"data.split: the data has no column {config.data.split!r}. {suggest(config.data.split, columns)}"
        )
    if config.data.partition and (
        choices := modality.reader.settings_for_partitions(rows.x, config.data.partition_column)
    ):
        configs = [load_config(config, overrides={modality.name: each.model_dump()}) for each in choices]
        return _first_that_resolves(configs, in_memory, stored_classes)
    names = config.data.classes or set(rows.labels) - {""}
    keeps_head = network is not None and keeps_its_head(config, network, names, modality)
    outputs = declared_classes(network) if keeps_head else None
    is_named = config.data.classes or len(rows.classes or []) == outputs
    classes = classes_for_outputs(rows.labels, outputs) if outputs and not is_named else None
    if set(map(label_key, set(rows.labels) - {""})) <= set(map(label_key, stored_classes)):
        classes = list(stored_classes)
    dataset = make_dataset(modality, rows, config.data, classes)
    modality = modality.with_benign(config.audit.benign, dataset.classes)
    dataset = replace(dataset, modality=dataset.modality.with_benign(config.audit.benign, dataset.classes))

    typical = dataset.train
    found: dict[str, Any] = {"modality": modality.name, "label": dataset.label_column}
    for key, name in (("group", rows.group_column), ("split", rows.split_column)):
        if getattr(config.data, key) is None:
            # Rows that are added later, and may be poisoned, must not decide how all the others are split.
            found[key] = name or (False if config.data.partition else None)
    if rows.classes:
        found["classes"] = dataset.classes
    if config.data.partition:
        typical = typical.sample(max(_FEWEST_TYPICAL_ROWS, len(typical) // config.pool.n))
        sources = config.data.partition_sources
        found["classes"] = dataset.classes
        found["partition_sources"] = few_sources(dataset.train, config.pool.n) if sources is None else sources
    if chosen := _chosen_by_trial(config, dataset):
        config = load_config(config, overrides=chosen)
        own = nested(chosen).get(modality.name, {})
        modality = modality.with_settings(modality.settings.with_values(**own))
    start = start_of(config, network, modality)
    trained = network if start == "weights" else None
    defaults = defaults_for(config, modality, typical, dataset.train.y, trained)
    given = config.model_dump(exclude_unset=True, exclude_none=True)
    values = merged(merged(defaults, given), {"data": found})
    values[modality.name] = modality.settings.model_dump() | defaults.get(modality.name, {})
    values = merged(values, {"pool": {"n": config.pool.n, "k": config.pool.k}})
    values["pool"]["start"] = start
    if network is not None and (start == "weights" or not keeps_head):
        dataset = replace(dataset, is_test_known=may_know_test_rows(config, network, dataset))
        is_baseline = config.pool.baseline in (config.pool.architectures or [])
        if is_baseline and not knows_task(config, network, dataset):
            values["pool"]["baseline"] = None  # It is no model to compare with, so one is tuned plainly.
    resolved = validated(Config, values)
    modality.check_new_threat(resolved.threat)
    return resolved, replace(dataset, modality=dataset.modality.with_settings(modality_of(resolved).settings))


def states_any(config: Config, keys: Sequence[str]) -> bool:
    """Whether the config gives a value for any of these dotted keys."""
    stated = config.model_dump(exclude_unset=True, exclude_none=True)
    return any(name in stated.get(section, {}) for section, name in (key.split(".") for key in keys))


def _chosen_by_trial(config: Config, dataset: Dataset) -> dict[str, Any]:
    """Lets the modality try its kinds of member, unless the config already implies one."""
    pool, builder = config.pool, dataset.modality.builder
    is_special = pool.members or pool.split or pool.shared_encoder or config.data.partition
    if pool.architectures or is_special or states_any(config, builder.trial_keys):
        return {}
    threat = ThreatSettings(epsilon=1.0, norm=config.threat.norm)
    data = dataset.modality, len(dataset.classes), dataset.train, dataset.validation
    return builder.choose(MemberJob("trial", "", *data, threat, config.training, seed=(0,)))


def _first_that_resolves(
    configs: Sequence[Config], in_memory: Any, stored_classes: Sequence[str]
) -> tuple[Config, Dataset]:
    for config in configs[:-1]:
        with suppress(InputError):
            return resolve(config, in_memory, stored_classes)
    return resolve(configs[-1], in_memory, stored_classes)


def refuse_inferred(given: Config, resolved: Config) -> None:
    """A setting that is worked out from all the data would let one poisoned row change every member."""
    stated = given.model_dump(mode="json")
    stated["data"]["modality"] = given.modality
    stated["data"] |= {"group": given.data.group or False, "split": given.data.split or False}
    inferred = [
        f"{section}.{key}"
        for section, values in resolved.model_dump(mode="json", exclude=resolved.unused_sections).items()
        if isinstance(values, dict)
        for key, value in values.items()
        if value != stated.get(section, {}).get(key)
    ]
    if inferred:
        raise InputError(
            "A partitioned pool may take no setting from data that could be poisoned, and these would be: "
            f"{', '.join(inferred)}. Run `mtd-tf init` with the same arguments to write them all down, check "
            "them, and train from that file."
        )


def announce(config: Config, dataset: Dataset) -> None:
    """Says what was read and inferred. Building the threat here also checks it before any training."""
    threat = dataset.threat(config.threat)
    # A config that `init` or a run wrote holds the default, whether or not it is used.
    if config.threat.epsilon != dataset.modality.default_threats.get(config.threat.norm, {}).get("epsilon"):
        threat.check_uses_epsilon()
    source = config.data.source if named_modality(config.data.source) else Path(config.data.source).name
    classes = ", ".join(dataset.classes[:12]) + (", ..." if len(dataset.classes) > 12 else "")
    column = f" in column {dataset.label_column!r}" if dataset.label_column else ""
    method = {
        "plain": "trained plainly",
        "pgd": "hardened by training on attacks",
        "trades": "hardened by TRADES",
        "n-fgsm": "hardened by N-FGSM training",
        "interval": "trained on bounds",
    }
    sizes = (f"{len(split):,}" for split in (dataset.train, dataset.validation, dataset.test))
    pool = config.pool
    log.info("Data     %s: %s", source, dataset.modality.reader.summary())
    log.info("Classes  %d%s: %s", len(dataset.classes), column, classes)
    how = f", as column {config.data.split!r} says" if config.data.split else ""
    if config.data.time or config.data.test:
        how = f"; the test rows are {split_in_words(config.data)}"
    if config.data.group:
        how += f"; rows that share a value of {config.data.group!r} stay together (data.group)"
    log.info("Split    %s train, %s validation, %s test%s", *sizes, how)
    log.info("Threat   the attacker may %s", threat.in_brief())
    details = [method[config.training.method]]
    if config.data.partition:
        details.append(f"each on its own {config.data.partition}s")
    if pool.split == "masks":
        details = ["trained behind pairs of masks"]
    elif pool.split:
        details.append("each on its own features")
    if pool.runoff:
        details.append("in a run-off")
    if pool.start == "weights":
        details.append("from your weights")
    if pool.backbone:
        details.append(f"sharing the layers up to {pool.backbone!r}")
    trained, ready = ", ".join(details), len(pool.members)
    if ready == pool.n:
        trained = "taken from your files as they are" + (", in a run-off" if pool.runoff else "")
    elif ready:
        trained = f"{ready} taken from your files as they are and {pool.n - ready} {trained}"
    log.info("Pool     %d of %d%s members vote, %s", pool.k, pool.n, " keyed" if pool.keyed else "", trained)
    if dataset.is_test_known:
        log.warning("%s", SEEN_TEST_ROWS)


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
    if config.pool.split == "masks":
        recipe = _pool_recipe(config, modality, typical, trained)
        recipe.get("pool", {}).pop("backbone", None)
        defaults = merged(merged(defaults, recipe), {"training": {"method": "plain", "ramp": 0.5}})
    elif config.pool.split:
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
        recipe["training"] |= tuning_recipe(trained, hardens=config.training.method != "plain")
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
    numbers = {*map(str, range(outputs or 0))}
    are_numbers = outputs and len(network.outputs[0].shape) == 2 and set(labels) <= numbers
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
