"""A run's threshold, flag and calibration: fitted on its validation data, and stored with the members."""

from collections.abc import Callable

from mtd_tf.core.errors import InputError
from mtd_tf.core.progress import log
from mtd_tf.data.labels import class_number
from mtd_tf.defense.decision import Decision
from mtd_tf.defense.voting import RandomSubsetVotingModel
from mtd_tf.modalities.loading import Dataset
from mtd_tf.runs.config.sections import Config
from mtd_tf.runs.store.manifest import Pool

_MOST_LOGITS = 20_000_000


def is_current(pool: Pool, config: Config, classes: list[str]) -> bool:
    """Whether the pool's stored decision is the one that `config` asks for."""
    if pool.decision is None:
        return False
    stored, asked = Decision(**pool.decision), config.decision
    benign = None if asked.false_alarms is None else class_number(config.audit.benign or "", classes)
    fitted_for = stored.k, stored.false_alarms, stored.review, stored.readings[0].benign
    return fitted_for == (config.pool.k, asked.false_alarms, asked.review, benign)


def fitted(model: RandomSubsetVotingModel, config: Config, dataset: Dataset) -> RandomSubsetVotingModel:
    rows = dataset.validation.sample(_MOST_LOGITS // (len(model.members) * len(dataset.classes)))
    return model.calibrated(rows.x, rows.y, benign=dataset.modality.benign, **config.decision.model_dump())


def refitted(
    model: RandomSubsetVotingModel, config: Config, data: Callable[[], Dataset]
) -> RandomSubsetVotingModel:
    """Without the data, a pool that needs a fit only for its scores still gives labels."""
    try:
        dataset = data()
    except InputError as error:
        if config.served():
            raise InputError(
                f"A new threshold, flag or score is fitted on the run's validation data. {error}"
            ) from None
        log.warning("There are no scores, since they are calibrated on the run's validation data. %s", error)
        return model
    return fitted(model, config, dataset)
