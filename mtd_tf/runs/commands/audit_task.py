"""A run's pool as an audit's task."""

from mtd_tf.auditing.task import AuditTask
from mtd_tf.data.splits import Split
from mtd_tf.runs.config.resolving import modality_of
from mtd_tf.runs.config.sections import Config
from mtd_tf.runs.store.folder import RunFolder
from mtd_tf.runs.store.manifest import Pool
from mtd_tf.runs.store.models import load_member, load_pool
from mtd_tf.subjects.base import Scenario
from mtd_tf.subjects.network import Network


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
    scenario = Scenario.under(
        config.threat,
        Network(model),
        modality,
        manifest.classes,
        test,
        train,
        config.audit.benign,
        is_training_data=train is not None,
    )
    is_trained = any(record.history for record in pool.members)
    undefended = model.members[0] if is_trained and config.training.method == "plain" else None
    histories = {member.name: kept.history for member, kept in zip(model.members, pool.members, strict=True)}
    return AuditTask.of(
        scenario,
        config.audit,
        name=config.name,
        split=split,
        method=config.training.method if is_trained else None,
        undefended=undefended if pool.undefended is None else load_member(folder, pool.undefended),
        partition=config.data.partition,
        histories=histories,
        served=config.served(),
    )
