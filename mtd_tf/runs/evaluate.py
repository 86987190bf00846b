"""`mtd-tf evaluate`: audits a run folder, a `.keras` file or a SavedModel."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mtd_tf import inputs
from mtd_tf.attacks.base import Attack
from mtd_tf.attacks.catalog import attack_named
from mtd_tf.auditing.api import case_for
from mtd_tf.auditing.black_box import BlackBox
from mtd_tf.auditing.case import Case
from mtd_tf.auditing.engine import run_audit
from mtd_tf.auditing.result import Report
from mtd_tf.datasets.labels import as_text, class_ids
from mtd_tf.datasets.loading import as_arrays, read_rows, with_class_ids
from mtd_tf.datasets.settings import named_modality
from mtd_tf.datasets.splits import Split, row_hashes
from mtd_tf.errors import InputError
from mtd_tf.modalities import registry
from mtd_tf.progress import log
from mtd_tf.reports.files import write_examples
from mtd_tf.runs.cases import run_case
from mtd_tf.runs.config import Config
from mtd_tf.runs.folder import RunFolder, report_folder
from mtd_tf.runs.loading import Overrides, load_config, read_threat
from mtd_tf.runs.models import load_data
from mtd_tf.runs.resolving import modality_of
from mtd_tf.serving.inspection import saved_model_in
from mtd_tf.training.model_files import import_modules, load_model


def evaluate(
    subject: str | Path,
    *,
    data: Any = None,
    label: str | None = None,
    split: str = "test",
    threat: str | Path | None = None,
    overrides: Overrides = (),
    attacks: Sequence[Attack | str] = (),
    aim: str | None = None,
    targeted: bool = False,
    target_class: str | None = None,
    out: str | Path | None = None,
    save_examples: str | Path | None = None,
    imports: Sequence[str] = (),
) -> Report:
    """Audits a run folder, a `.keras` file or a SavedModel, and writes `report.json` and `report.html`.

    Args:
        subject: What to audit.
        data: Labelled data to attack, as a path or in memory. A run has its own by default.
        label: The column of `data` that holds the class.
        split: `"validation"` audits a run on that split, for choosing settings without touching the test data.
        threat: A YAML file with the keys of the `threat` section, in place of the run's own.
        overrides: Config values, such as `{"threat.epsilon": 0.2, "audit.effort": "thorough", "pool.k": 5}`.
        attacks: Run only these. `aim`, `targeted` and `target_class` (a name) apply to those given by name.
        out: Where the report goes.
        save_examples: A `.npz` file for the inputs, their labels and the worst change found for each.
        imports: Trusted modules that define custom layers.
    """
    if not attacks and (aim or targeted or target_class):
        raise InputError("An aim or a target applies to chosen attacks. Add --attack NAME.")
    for name in attacks:
        if isinstance(name, str):
            attack_named(name, aim=aim)
    stated = None if threat is None else read_threat(Path(threat))
    import_modules(imports)
    path, destination = Path(subject), report_folder(subject, out)
    is_run = RunFolder(path).exists() or not (path.suffix or saved_model_in(path))
    folder = RunFolder.open(path) if is_run else None
    # A report in the run folder must describe the pool that is there when it is written.
    with folder.locked() if folder is not None and out is None else nullcontext():
        if folder is not None:
            case = _case_of_run(folder, folder.config(overrides, stated), data, label, split)
        else:
            case = _case_of_model(
                path, data, load_config({"threat": stated or {}}, label=label, overrides=overrides)
            )
        wanted = None if target_class is None else int(class_ids(as_text([target_class]), case.classes)[0])
        options: dict[str, Any] = {"aim": aim, "targeted": targeted, "target_class": wanted}
        chosen = [attack_named(name, **options) if isinstance(name, str) else name for name in attacks]
        # A place that cannot be written to should fail now, and not after the audit.
        for place in (destination, Path(save_examples or destination / "x").parent):
            place.mkdir(parents=True, exist_ok=True)
        log.info("Auditing %s: the attacker may %s", case.name, case.threat.describe())
        report = run_audit(case, chosen)
        report.save(destination)
    if save_examples is not None:
        write_examples(report, Path(save_examples))
    return report


def _source(data: Any) -> Any:
    return Path(data) if isinstance(data, str) and Path(data).exists() else data


def _test_part(part: np.ndarray | None, rows: int) -> np.ndarray:
    """The source's own test split if it has one, and otherwise all of it."""
    return part == "test" if part is not None and (part == "test").any() else np.ones(rows, bool)


def _case_of_run(folder: RunFolder, config: Config, data: Any, label: str | None, split: str) -> Case:
    if data is None:
        dataset = load_data(folder, config)
        return run_case(folder, config, dataset.train, getattr(dataset, split), split=split)
    settings = config.data.model_copy(update={"label": label or config.data.label})
    _, rows = read_rows(_source(data), settings, lambda name: modality_of(config))
    rows, y = with_class_ids(rows, folder.manifest().classes)
    test = Split(rows.x, y).take(_test_part(rows.part, len(y)))
    try:
        train = load_data(folder, config).train
    except InputError as error:
        log.warning("Going on without the training data. %s", error)
        return run_case(folder, config, None, test)
    seen = np.isin(row_hashes(test.x), row_hashes(train.x))
    if seen.all():
        raise InputError(
            "The pool was trained on every one of these inputs, so they would flatter it. Give others."
        )
    if seen.any():
        log.warning("Left out %d inputs that the pool was trained on", seen.sum())
    return run_case(folder, config, train, test.take(~seen))


def _case_of_model(path: Path, data: Any, config: Config) -> Case:
    saved = saved_model_in(path)
    model = load_model(path) if saved is None else BlackBox(saved)
    if data is None:
        raise InputError(f"{path} is a model without data. Give labelled test data with --data.")
    if "k" in config.pool.model_fields_set:
        raise InputError("pool.k can be changed for a run folder only.")
    # Arrays go to the model as they are, with no rounding to bytes on the way.
    arrays = as_arrays(_source(data), config.data.label, labelled=True)
    if arrays is not None:
        x, labels, part = arrays.x, np.asarray(arrays.y), arrays.part
    else:
        network = model.stand_in() if isinstance(model, BlackBox) else model
        name = config.data.modality or registry.for_model(network).name
        if name == "signal" and not config.data.modality:  # Plain floats may come from any kind of file.
            name = named_modality(str(data)) or registry.name_for_path(Path(data), config.data.label)
        settings = registry.modality(name, getattr(config, name)).settings_for(network)
        source = config.data.model_copy(update={"modality": name})
        _, rows = read_rows(_source(data), source, lambda name: registry.modality(name, settings))
        assert rows.labels is not None
        x, labels, part = rows.x, rows.labels, rows.part
        config = config.model_copy(update={"data": source})
    has_label = as_text(labels) != ""
    if not has_label.all():
        log.warning("Left out %d rows that have no label", (~has_label).sum())

    def pick(rows: np.ndarray) -> Any:
        rows = rows & has_label
        return (inputs.take(x, rows), labels[rows]) if rows.any() else None

    is_test = _test_part(part, len(labels))
    case = case_for(
        model, pick(is_test), config.threat, config.audit, pick(~is_test), None, config.data.modality
    )
    return replace(case, name=path.name)
