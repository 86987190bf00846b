"""`mtd_tf.audit` and `mtd_tf.attack`, for models and data in memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mtd_tf import inputs
from mtd_tf.attacks.base import Attack
from mtd_tf.attacks.catalog import attack_named
from mtd_tf.auditing.black_box import BlackBox
from mtd_tf.auditing.case import Case
from mtd_tf.auditing.engine import open_board, run_audit, with_surrogates
from mtd_tf.auditing.result import Report
from mtd_tf.auditing.scoreboard import Outcome
from mtd_tf.auditing.settings import AuditSettings
from mtd_tf.datasets.arrays import from_memory
from mtd_tf.datasets.labels import MISSING, as_text, class_ids, classes_for_outputs
from mtd_tf.datasets.splits import Split
from mtd_tf.defense.classifiers import as_tensors, declared_classes, scores_of
from mtd_tf.errors import InputError, suggest
from mtd_tf.modalities import registry
from mtd_tf.runs.loading import read_threat, validated
from mtd_tf.threats.base import Threat
from mtd_tf.threats.settings import ThreatSettings, check_threat

ThreatLike = Threat | ThreatSettings | Mapping[str, Any] | str | Path | None


def audit(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    epsilon: float | str | None = None,
    threat: ThreatLike = None,
    effort: str = "standard",
    attacks: Sequence[Attack | str] = (),
    samples: int | None = None,
    train: Any = None,
    undefended: keras.Model | None = None,
    class_names: Sequence[str] | None = None,
    benign: str | int | None = None,
    all_k: bool = False,
    modality: str | None = None,
) -> Report:
    """Attacks a voting model or any Keras classifier, and reports the worst case.

    Args:
        model: It may take uint8 or floats, and give logits, a softmax or one sigmoid.
        x: Held-out inputs: an array, a DataFrame, strings, or a `tf.data.Dataset` of pairs.
        y: Their labels: class numbers, one-hot rows, or names.
        epsilon: The budget. For images a share of the pixel range, such as `0.3` or `"8/255"`.
        threat: A `Threat`, or the keys of a config's `threat` section as a mapping or a YAML file.
        effort: `"quick"`, `"standard"` or `"thorough"`.
        attacks: Run only these, each on every input. The result is then inconclusive.
        samples: Attack a fixed random subset of this size. `None`: all of `x`.
        train: `(x, y)` to train surrogates on. Without it, transfer attacks are listed as not run.
        undefended: A model to show beside this one.
        class_names: In the order of the model's outputs.
        benign: For a detector, the class that raises no alarm.
        all_k: Also attack the pool at every k.
        modality: `"image"` or `"signal"`, where an array could be either. It decides the unit of `epsilon`.

    Example:

    >>> report = mtd_tf.audit(model, x_test, y_test, epsilon=0.3)
    >>> report.worst_case_accuracy, report.resend["100"]
    """
    asked = {
        "effort": effort,
        "samples": 2**62 if samples is None else samples,
        "benign": benign,
        "all_k": all_k,
    }
    settings = validated(AuditSettings, asked, "these options")
    case = case_for(
        model,
        x if y is None else (x, y),
        threat_from(threat, epsilon),
        settings,
        train,
        class_names,
        modality,
    )
    chosen = [attack_named(attack) if isinstance(attack, str) else attack for attack in attacks]
    return run_audit(replace(case, undefended=undefended), chosen)


def attack(
    model: keras.Model,
    x: Any,
    y: Any,
    method: Attack | str,
    *,
    epsilon: float | str | None = None,
    threat: ThreatLike = None,
    train: Any = None,
    modality: str | None = None,
) -> Outcome:
    """Runs one attack on every input, and gives its proposals with their exact scores. Arguments as for `audit`.

    Example:

    >>> from mtd_tf.attacks.catalog import PGD
    >>> outcome = mtd_tf.attack(model, x, y, PGD(aim="four", targeted=True), epsilon=0.1)
    >>> outcome.x_adv, outcome.success
    """
    case = case_for(
        model, (x, y), threat_from(threat, epsilon), AuditSettings(samples=2**62), train, None, modality
    )
    chosen = with_surrogates(attack_named(method) if isinstance(method, str) else method, case)
    board = open_board(case)
    if obstacle := chosen.obstacle(board.target):
        raise InputError(f"Cannot run {chosen.name}: {obstacle}.")
    return board.run_on(chosen, np.arange(len(board.goal)))


def threat_from(threat: ThreatLike, epsilon: float | str | None) -> Threat | ThreatSettings:
    if isinstance(threat, Threat):
        if epsilon is not None:
            raise InputError("Give `epsilon` or a `Threat`, which has its own, and not both.")
        return threat
    if isinstance(threat, ThreatSettings):
        threat = threat.model_dump(exclude_unset=True)
    values = read_threat(Path(threat)) if isinstance(threat, str | Path) else dict(threat or {})
    return validated(
        ThreatSettings, values if epsilon is None else values | {"epsilon": epsilon}, "the threat"
    )


def case_for(
    model: keras.Model | BlackBox,
    data: Any,
    threat: Threat | ThreatSettings,
    settings: AuditSettings,
    train: Any = None,
    class_names: Sequence[str] | None = None,
    modality_name: str | None = None,
) -> Case:
    """Brings a ready model and data in memory together."""
    if not isinstance(model, keras.Model | BlackBox):
        raise InputError(f"`model` must be a Keras model. Received: {type(model).__name__}")
    if isinstance(threat, ThreatSettings) and threat.epsilon is None:
        raise InputError(
            "Say how much the attacker may change: give an epsilon, such as 0.1 or 8/255 for images."
        )
    network = model.stand_in() if isinstance(model, BlackBox) else model
    given = [from_memory(part, None, labelled=True) for part in ([data] if train is None else [data, train])]
    if modality_name not in (None, *registry.NAMES):
        raise InputError(f"Unknown modality {modality_name!r}. {suggest(str(modality_name), registry.NAMES)}")
    modality = registry.for_model(network, given[0].x, modality_name)
    labels = [as_text(part.y) for part in given]
    classes = _class_names(model, given[0].x, np.concatenate(labels), class_names)
    ys = [_class_numbers(part.y, text, classes) for part, text in zip(given, labels, strict=True)]
    stated = threat.range if isinstance(threat, ThreatSettings) else getattr(threat, "value_range", None)
    test, *rest = (
        Split(modality.feed(network, part.x, y, stated), y) for part, y in zip(given, ys, strict=True)
    )
    training = rest[0] if rest else None
    modality = modality.knowing((training or test).x, (training or test).y)
    if isinstance(threat, ThreatSettings):
        check_threat(threat, modality.name)
        if modality_name is None and modality.name == "signal" and not getattr(model, "class_names", None):
            _refuse_unclear_unit(threat, test.x)
        if modality.name == "image" and training is not None:
            known = inputs.join([test.x, training.sample(2000).x])
        else:
            known = (training or test).x
        threat = modality.threat(threat, known, network)
    if not threat.allows(*[test.sample(2000).x] * 2).all():
        raise InputError(
            f"Some clean inputs lie outside the threat's own range. The attacker may {threat.describe()}."
        )
    return Case(model, modality, threat, classes, test, settings, name=network.name, train=training)


def _refuse_unclear_unit(threat: ThreatSettings, x: np.ndarray) -> None:
    """A share of the range, read as an absolute budget, would make any model look robust."""
    span = float(np.ptp(x))
    if threat.epsilon is not None and threat.epsilon < min(1, span / 100):
        raise InputError(
            f"These values span {span:g}, so an epsilon of {threat.epsilon:g} could be a share of that range or "
            "an amount in their own unit. Give the modality: image for a share, signal for an amount "
            "(modality= in Python, --set data.modality= on the command line)."
        )


def _class_names(model: Any, x: Any, labels: np.ndarray, given: Sequence[str] | None) -> list[str]:
    if names := (getattr(model, "class_names", None) if given is None else list(given)):
        return [str(name) for name in names]
    outputs = model.outputs if isinstance(model, BlackBox) else declared_classes(model)
    if outputs is None and isinstance(model, BlackBox):
        raise InputError(f"{model.path} names no classes. Audit its run folder or .keras file.")
    if outputs is None:
        row = tf.nest.map_structure(lambda column: column[:1], inputs.each(np.asarray, x))
        outputs = max(2, scores_of(model, as_tensors(row)).shape[-1])
    return classes_for_outputs(labels, outputs)


def _class_numbers(y: Any, labels: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    """Labels are class names wherever they can be; otherwise whole numbers are places among the outputs."""
    places = [str(place) for place in range(len(classes))]
    is_one_hot = np.ndim(y) == 2 and np.shape(y)[1] > 1
    used = set(labels)
    are_places = is_one_hot or (used <= set(places) and not used <= set(classes))
    could_be_both = np.asarray(y).dtype.kind in "iuf" and not are_places and used <= set(places)
    if could_be_both and any(classes[int(label)] != label for label in used):
        raise InputError(
            f"The labels {sorted(used)} could be class names or places among {list(classes)}. "
            "Give the names as strings."
        )
    numbers = class_ids(labels, places if are_places else classes)
    if (numbers == MISSING).any():
        raise InputError(f"Input {np.flatnonzero(numbers == MISSING)[0]} (counted from 0) has no label.")
    return numbers
