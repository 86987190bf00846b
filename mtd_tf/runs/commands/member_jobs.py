"""From a config to the training jobs for its members."""

import re
from collections.abc import Sequence
from pathlib import Path

from mtd_tf.core.errors import InputError
from mtd_tf.data.splits import partition
from mtd_tf.defense.classifiers import declared_classes, is_pool
from mtd_tf.defense.masks import behind_masks
from mtd_tf.modalities.loading import Dataset
from mtd_tf.runs.config.resolving import needs_new_head
from mtd_tf.runs.config.sections import Config, modality_of, network_files
from mtd_tf.runs.store.manifest import BACKBONE, UNDEFENDED
from mtd_tf.serving.export import check_exportable
from mtd_tf.subjects.tree_networks import load_network
from mtd_tf.training import model_files
from mtd_tf.training.feature_split import Share, split_features
from mtd_tf.training.member import MemberJob
from mtd_tf.training.pretrained import for_plain_tuning, with_new_head

_UNDEFENDED_EPOCHS, _UNDEFENDED_ROWS = 3, 100_000
_HEAD_EFFORT, _HEAD_RATE, _FEWEST_HEAD_UPDATES = 0.03, 0.25, 16
_ROWS_TO_CHECK = 32
_last_split: dict[tuple[str, int], list[Share]] = {}


def architecture_at(config: Config, slot: int) -> str:
    """A ready member's file, or what to train. The undefended model has the first architecture."""
    ready, architectures = config.pool.members, config.pool.architectures or []
    if slot == UNDEFENDED:
        ordinary = modality_of(config).builder.undefended_forms
        return config.pool.baseline or ordinary.get(architectures[0], architectures[0])
    if slot == BACKBONE:
        return architectures[0]
    return ready[slot] if slot < len(ready) else architectures[(slot - len(ready)) % len(architectures)]


def is_ready(config: Config, slot: int, serial: int) -> bool:
    """Whether a model is taken as it is. A ready member's successors are trained from scratch from its network."""
    if slot == UNDEFENDED:
        return config.pool.baseline is not None
    return 0 <= slot < len(config.pool.members) and serial == slot


def needs_undefended(config: Config) -> bool:
    """Whether the first member cannot stand for the undefended model."""
    pool = config.pool
    is_defended = config.training.method != "plain" or any((pool.keyed, pool.split, config.data.partition))
    return pool.baseline is not None or (len(pool.members) < pool.n and is_defended)


def masks_of(config: Config) -> tuple[int, int] | None:
    """With `pool.split: masks`: the sticker's side, and the most masks."""
    return (config.threat.sticker or 0, config.pool.masks) if config.pool.split == "masks" else None


def short_name(architecture: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]+", "_", Path(architecture).stem)[:40]


def member_name(slot: int, serial: int, architecture: str) -> str:
    kind = {UNDEFENDED: "undefended", BACKBONE: "backbone"}.get(slot) or short_name(architecture)
    return kind if serial < 0 else f"{serial:03d}_{kind}"


def adapted(file: str, config: Config, dataset: Dataset) -> bytes:
    """A user's network behind the run's raw input, as a `.keras` file."""
    model = load_network(Path(file))
    if is_pool(model):
        raise InputError(f"{file} is a whole pool. Save each of its `members` to a file, and name those.")
    if needs_new_head(config, model, len(dataset.classes), dataset.modality):
        model = with_new_head(model, len(dataset.classes))
    classes = declared_classes(model)
    if classes not in (None, len(dataset.classes)):
        raise InputError(f"{file} gives {classes} classes, and the data has {len(dataset.classes)}.")
    member = dataset.modality.adapter.as_member(model, dataset.train.x, dataset.train.y, config.threat.range)
    return model_files.to_bytes(member)


def ready_member(file: str, config: Config, dataset: Dataset) -> bytes:
    """As `adapted`, and behind the pool's masks if it has any."""
    content, masks = adapted(file, config, dataset), masks_of(config)
    return model_files.to_bytes(behind_masks(model_files.from_bytes(content), *masks)) if masks else content


def check_networks(config: Config, dataset: Dataset) -> None:
    """Refuses a user's network that no export would take, before any member is trained."""
    used = {architecture_at(config, slot) for slot in range(config.pool.n)}
    for file in (file for file in network_files(config) if file in used):
        member = model_files.from_bytes(ready_member(file, config, dataset))
        try:
            check_exportable(member, dataset.modality, dataset.train.sample(_ROWS_TO_CHECK).x)
        except InputError as error:
            raise InputError(f"{file}: {error}") from None


def _shares(dataset: Dataset, n: int) -> list[Share]:
    """The split of the features, which is worked out once for all the members."""
    if (key := (dataset.fingerprint, n)) not in _last_split:
        _last_split.clear()
        _last_split[key] = split_features(dataset.train, n, dataset.modality.builder.owners(dataset.train.x))
    return _last_split[key]


def job_for(
    config: Config,
    dataset: Dataset,
    slot: int,
    serial: int,
    seed: int,
    imports: Sequence[str],
    backbone: bytes | None = None,
) -> MemberJob:
    """With the trained `backbone`, the job is for the layers after it."""
    architecture, is_member = architecture_at(config, slot), slot != UNDEFENDED
    modality, train, validation = dataset.modality, dataset.train, dataset.validation
    settings = config.training if is_member else config.training.with_values(method="plain")
    if config.data.partition and is_member:
        # Its checkpoint, vocabulary and word swaps come from its own rows too.
        train = validation = partition(train, config.data, config.pool.n, slot)
        modality = modality.fitted_on(train.x, train.y)
    elif config.data.partition:
        # The epochs were chosen for a partition, and would take n times as long on all the data.
        settings = settings.with_values(effort=settings.effort * min(1, 4 / config.pool.n))
    elif not is_member and (config.training.method in ("interval", "n-fgsm") or masks_of(config)):
        # Their long schedules are for robustness, which this model is not trained for.
        epochs = max(_UNDEFENDED_EPOCHS, _UNDEFENDED_ROWS / len(train))
        settings = settings.with_values(effort=settings.effort * min(1.0, epochs / (settings.epochs or 1)))
    if not is_member and config.pool.start == "weights":
        settings = for_plain_tuning(settings)
    if backbone is not None:
        least = _FEWEST_HEAD_UPDATES * settings.batch_size / ((settings.epochs or 1) * len(train))
        effort, rate = max(least, settings.effort * _HEAD_EFFORT), settings.learning_rate * _HEAD_RATE
        settings = settings.with_values(effort=effort, learning_rate=rate, ramp=0, averaging=0)
    is_file = architecture in network_files(config)
    network = backbone or (adapted(architecture, config, dataset) if is_file else None)
    return MemberJob(
        name=member_name(slot, serial, architecture),
        architecture=architecture,
        modality=modality,
        classes=len(dataset.classes),
        train=train,
        validation=validation,
        threat=config.threat,
        settings=settings,
        seed=(seed, serial - UNDEFENDED) if serial != BACKBONE else (seed, 0, 1),
        keyed=config.pool.keyed and is_member,
        shared_encoder=config.pool.shared_encoder,
        network=network,
        from_weights=config.pool.start == "weights" and network is not None,
        backbone=(config.pool.backbone or None) if backbone else None,
        imports=tuple(imports),
        share=_shares(dataset, config.pool.n)[slot]
        if config.pool.split == "features" and is_member
        else None,
        masks=masks_of(config) if is_member else None,
    )
