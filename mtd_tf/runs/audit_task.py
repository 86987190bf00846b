"""A run's pool as an audit's task."""

from dataclasses import replace

from mtd_tf.auditing.task import AuditTask, build_task
from mtd_tf.data.splits import Split
from mtd_tf.runs.config import Config
from mtd_tf.runs.folder import RunFolder
from mtd_tf.runs.manifest import Pool
from mtd_tf.runs.models import load_member, load_pool
from mtd_tf.runs.resolving import modality_of


def run_task(
    folder: RunFolder,
    config: Config,
    train: Split | None,
    test: Split,
    *,
    split: str = "test",
    pool: Pool | None = None,
) -> AuditTask:
    manifest = folder.manifest()
    pool = pool or manifest.pool
    model, modality = load_pool(folder, config, pool), modality_of(config)
    classes, threat, has_train = manifest.classes, config.threat, train is not None
    task = build_task(
        model, modality, threat, classes, test, config.audit, train, is_own_training_data=has_train
    )
    is_trained = any(record.history for record in pool.members)
    undefended = model.members[0] if is_trained and config.training.method == "plain" else None
    histories = {member.name: kept.history for member, kept in zip(model.members, pool.members, strict=True)}
    return replace(
        task,
        name=config.name,
        split=split,
        method=config.training.method if is_trained else None,
        undefended=undefended if pool.undefended is None else load_member(folder, pool.undefended),
        partition=config.data.partition,
        histories=histories,
        served=config.served(),
    )
