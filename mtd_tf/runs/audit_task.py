"""A run's pool as a case for the audit."""

from mtd_tf.auditing.task import AuditTask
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
    manifest, modality = folder.manifest(), modality_of(config)
    modality = modality.fitted_on((train or test).x, (train or test).y)
    pool = pool or manifest.pool
    model = load_pool(folder, config, pool)
    threat = (
        modality.threat(config.threat, test.x, model)
        if train is None
        else modality.threat(config.threat, train.x)
    )
    is_trained = any(record.history for record in pool.members)
    undefended = model.members[0] if is_trained and config.training.method == "plain" else None
    return AuditTask(
        model=model,
        modality=modality,
        threat=threat,
        classes=manifest.classes,
        test=test,
        settings=config.audit,
        name=config.name,
        split=split,
        train=train,
        method=config.training.method if is_trained else None,
        undefended=undefended if pool.undefended is None else load_member(folder, pool.undefended),
        partition=config.data.partition,
        histories={
            member.name: record.history for member, record in zip(model.members, pool.members, strict=True)
        },
    )
