"""Keeping a pool that has learned nothing from going live."""

import numpy as np

from mtd_tf.auditing.metrics import beats_majority, confusion, rare_classes
from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError, Refused
from mtd_tf.core.progress import log
from mtd_tf.defense.classifiers import as_tensors
from mtd_tf.defense.voting import RandomSubsetVotingModel
from mtd_tf.runs.config.sections import Config
from mtd_tf.runs.store.folder import RunFolder
from mtd_tf.runs.store.models import load_data


def check_beats_majority(
    folder: RunFolder, config: Config, model: RandomSubsetVotingModel, *, force: bool
) -> None:
    """Measures the pool on the run's clean test split. Where that data is gone, the run's report decides."""
    try:
        test = load_data(folder, config).test
    except InputError as error:
        if force:
            return
        is_useful = _as_reported(folder, error)
    else:
        names = folder.manifest().classes
        classes = len(names)
        matrix = np.zeros((classes, classes))
        for rows in inputs.batches(len(test), inputs.batch_size(test.x, 4096)):
            labels = model.member_labels(as_tensors(inputs.take(test.x, rows)))
            matrix += confusion(model.rule.odds(labels, classes), test.y[rows])
        is_useful = beats_majority(matrix)
        if rare := ", ".join(names[label] for label in rare_classes(np.bincount(test.y))):
            log.info(
                "The check of the macro-recall leaves out %s, with too few test inputs to judge by", rare
            )
    if is_useful:
        return
    fault = "On its test data this pool is not measurably better than always answering the commonest class"
    if not force:
        raise Refused(
            f"{fault}, so it was not exported. Check the labels, give it more data, or lower threat.epsilon. "
            "To export it all the same, add --force."
        )
    log.warning("%s.", fault)


def _as_reported(folder: RunFolder, missing: InputError) -> bool:
    report = folder.report()
    if report is None:
        raise InputError(
            "Before an export, the pool is checked against always answering the commonest class. That needs "
            f"its data or a report, or --force to go without. {missing}"
        )
    if "beats_majority" in report:
        return bool(report["beats_majority"])
    return beats_majority(np.array(report["metrics"]["clean"]["confusion"]))
