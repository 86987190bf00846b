"""`mtd_tf.audit` and `mtd_tf.attack`, for models and data in memory."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
import numpy as np

from mtd_tf.attacks.base import Attack
from mtd_tf.attacks.catalog import attack_named
from mtd_tf.auditing.attacking import open_board, with_surrogates
from mtd_tf.auditing.engine import run_audit
from mtd_tf.auditing.report import Report
from mtd_tf.auditing.task import AuditTask
from mtd_tf.core.errors import InputError
from mtd_tf.measuring.scoreboard import Outcome
from mtd_tf.measuring.settings import AuditSettings
from mtd_tf.modalities.image.settings import ImageSettings
from mtd_tf.runs.commands.arguments import check_threshold
from mtd_tf.runs.config.loading import read_threat, validated
from mtd_tf.subjects.catalog import open_subject
from mtd_tf.subjects.intake import read_scenario
from mtd_tf.subjects.network import Network
from mtd_tf.threats.base import Threat
from mtd_tf.threats.settings import ThreatSettings, ThreatWithTransforms

ThreatLike = Threat | ThreatSettings | Mapping[str, Any] | str | Path | None
_EVERY_INPUT = 2**62


def audit(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    epsilon: float | str | None = None,
    threat: ThreatLike = None,
    transforms: Sequence[Callable[..., Any]] = (),
    effort: str = "standard",
    attacks: Sequence[Attack | str] = (),
    samples: int | None = None,
    train: Any = None,
    undefended: keras.Model | None = None,
    baseline: Any = None,
    class_names: Sequence[str] | None = None,
    benign: str | int | None = None,
    sticker_class: str | int | None = None,
    all_k: bool = False,
    queries: int | None = None,
    modality: str | None = None,
    output: str | int | None = None,
    preprocess: str | Mapping[str, Any] | None = None,
    threshold: float | None = None,
    false_alarms: float | None = None,
) -> Report:
    """Attacks a voting model, a Keras classifier, an estimator or a function, and reports its worst-case accuracy.

    Every attack that suits the model and the threat proposes changed inputs. Proposals outside the threat's
    budget are discarded, and each input keeps the most harmful of the rest. A random vote is scored by its
    exact odds, not by sampling. The result is an upper bound: a stronger attack could only lower it. If a
    sanity check suggests that the attacks failed, the report's `status` is `"inconclusive"`.

    Args:
        model: The classifier. It may take uint8 or floats, and give logits, a softmax or one sigmoid. A fitted
            scikit-learn classifier or pipeline, a `Booster` of XGBoost or LightGBM, or a function from a batch in
            the form of `x` to labels or scores has no gradients: it is `"ok"` only if every allowed input is covered.
        x: Held-out inputs: an array, a list or dict of arrays, a DataFrame, strings, or a `tf.data.Dataset` of
            `(input, label)` pairs.
        y: Their labels: class numbers, one-hot rows or names. Omit it if `x` is a dataset.
        epsilon: The attacker's budget. A run's pool carries a threat, of which this and `threat` replace
            only the keys that they give. For images, a share of the pixel range, such as `0.3` or `"8/255"`.
            A table has the default of a run.
        threat: A `Threat`, or the keys of a config's `threat` section as a mapping or a YAML file.
        transforms: For images, your own changes. Each is a function, not random, from a float32 array of shape
            (rows, height, width, channels), from 0 to 1, to another. An attacker may apply any of them, in order.
        effort: `"quick"`, `"standard"` or `"thorough"`.
        attacks: Run only these, each on every input. The result is then inconclusive.
        samples: Attack a fixed random subset of this size. `None`: all of `x`.
        train: `(x, y)` to train surrogate models on. Without it, transfer attacks are listed as not run.
        undefended: A model to audit beside this one, for comparison.
        baseline: The model that you run today, to show beside this one: any `model`, a model's file or a URL.
        class_names: The names of the classes, in the order of the model's outputs.
        benign: For a detector, the class that raises no alarm. A table's rows of that class do not change.
        sticker_class: Under a sticker threat, the class that one sticker for all images aims at.
        queries: Follow a caller for this many queries on every sampled input.
        all_k: Also attack the pool at every number of voters.
        modality: `"image"` or `"signal"`, where an array could be either. It decides the unit of `epsilon`.
        output: The name or index of the output that holds the class scores, if the model has several.
        preprocess: What an image network expects: `"imagenet"`, `"caffe"`, `"tf"`, or its `"mean"` and `"std"` for
            pixels from 0 to 1. Give plain pixels, of whose range `epsilon` is then a share.
        threshold: For an estimator or a `Booster`: the probability from which it answers its second class. With more
            classes, that of all but `benign` together.
        false_alarms: Set that threshold so that at most this share of the `benign` rows of `x` raise an alarm.

    Returns:
        A `Report`. Nothing is written until you call its `save`.

    Raises:
        InputError: If the data does not fit the model, or the threat does not fit the data.

    Example:

    >>> model = mtd_tf.load("saved_models/digits")
    >>> report = mtd_tf.audit(model, x_test, y_test, epsilon=0.1, effort="quick")
    >>> report.resend["100"] <= report.worst_case_accuracy <= report.clean_accuracy
    True
    >>> report.save("audit")
    """
    samples = _EVERY_INPUT if samples is None else samples
    asked = {"effort": effort, "samples": samples, "benign": benign, "all_k": all_k, "queries": queries}
    settings = validated(AuditSettings, asked | {"sticker_class": sticker_class}, "these options")
    check_threshold(threshold, false_alarms, settings.benign)
    image = None
    if preprocess is not None:
        declared = {"preprocess": preprocess} if isinstance(preprocess, str) else dict(preprocess)
        image = validated(ImageSettings, declared, "`preprocess`")
    limits, subject = threat_from(threat, epsilon, transforms), open_subject(model)
    if threshold or false_alarms:
        subject.check_takes_threshold()
    current = None if baseline is None else open_subject(baseline)
    plain = None if undefended is None else Network(undefended)
    scenario = read_scenario(
        subject,
        x if y is None else (x, y),
        limits,
        settings.samples,
        benign=settings.benign,
        train=train,
        class_names=class_names,
        modality=modality,
        output=output,
        image=image,
        others=[current, plain],
    )
    if epsilon is not None:
        scenario.threat.check_uses_epsilon()
    if threshold or false_alarms:
        subject.set_threshold(scenario, threshold and float(threshold), false_alarms, None)
    task = AuditTask.of(scenario, settings, undefended=plain and plain.match(scenario).network)
    task = task.beside(current, x, getattr(limits, "range", None))
    chosen = [attack_named(attack) if isinstance(attack, str) else attack for attack in attacks]
    return run_audit(task, chosen)


def attack(
    model: Any,
    x: Any,
    y: Any,
    method: Attack | str,
    *,
    epsilon: float | str | None = None,
    threat: ThreatLike = None,
    transforms: Sequence[Callable[..., Any]] = (),
    train: Any = None,
    modality: str | None = None,
    output: str | int | None = None,
) -> Outcome:
    """Runs one attack on every input. The other arguments are those of `audit`.

    Args:
        method: An `Attack`, or the name of one, such as `"pgd"`.

    Returns:
        An `Outcome`: the changed inputs as `x_adv`, and the attack's exact `success` on each.

    Example:

    >>> model = mtd_tf.load("saved_models/digits")
    >>> outcome = mtd_tf.attack(model, x_test, y_test, "fgsm", epsilon=0.1)
    >>> outcome.x_adv.shape == x_test.shape
    True
    """
    limits, settings = threat_from(threat, epsilon, transforms), AuditSettings(samples=_EVERY_INPUT)
    given: dict[str, Any] = {"train": train, "modality": modality, "output": output}
    scenario = read_scenario(open_subject(model), (x, y), limits, settings.samples, **given)
    if epsilon is not None:
        scenario.threat.check_uses_epsilon()
    task = AuditTask.of(scenario, settings)
    chosen = with_surrogates(attack_named(method) if isinstance(method, str) else method, task)
    board = open_board(task)
    if obstacle := chosen.obstacle(board.target):
        raise InputError(f"Cannot run {chosen.name}: {obstacle}.")
    outcome = board.run_on(chosen, np.arange(len(board.goal)))
    return replace(outcome, x_adv=task.subject.to_user(outcome.x_adv))


def threat_from(
    threat: ThreatLike, epsilon: float | str | None, transforms: Sequence[Callable[..., Any]] = ()
) -> Threat | ThreatSettings:
    if isinstance(threat, Threat):
        if epsilon is not None:
            raise InputError("Give `epsilon` or a `Threat`, which includes one, and not both.")
        if transforms:
            raise InputError("Give `transforms` with the threat's keys, and not with a `Threat`.")
        return threat
    if isinstance(threat, ThreatSettings):
        threat = threat.model_dump(exclude_unset=True)
    values = read_threat(Path(threat)) if isinstance(threat, str | Path) else dict(threat or {})
    budget = {} if epsilon is None else {"epsilon": epsilon}
    if transforms:
        values["transforms"] = [transforms] if callable(transforms) else transforms
    values |= budget
    limits = validated(
        ThreatWithTransforms if "transforms" in values else ThreatSettings, values, "the threat"
    )
    if "epsilon" not in values:  # A 0 that a physical key implies must not override a pool's own budget.
        limits.model_fields_set.discard("epsilon")
    return limits
