"""The models that an attacker who knows the data would train."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from mtd_tf.attacks.base import Effort
from mtd_tf.attacks.classifier import Classifier
from mtd_tf.attacks.joint_calls import JoinedMembers
from mtd_tf.attacks.target import Target
from mtd_tf.auditing.task import AuditTask
from mtd_tf.core.errors import InputError
from mtd_tf.core.threads import in_threads
from mtd_tf.defense.classifiers import members_of
from mtd_tf.defense.vote_rule import VoteRule
from mtd_tf.measuring.attack_log import NoSurrogates
from mtd_tf.subjects.network import Network
from mtd_tf.threats.base import ContinuousThreat
from mtd_tf.training.member import MemberJob, train_member
from mtd_tf.training.settings import TrainingSettings

_MOST_ROWS = 20_000


def surrogates_for(task: AuditTask, effort: Effort) -> Callable[[bool], Target] | None:
    """Gives a function that trains the surrogates when it is first called.

    They are hardened like the pool, since attacks transfer best between similar models. If the model's training is
    unknown, every second one is.
    """
    if task.train is None:
        return None
    train, modality = task.train.sample(_MOST_ROWS), task.modality
    defaults = modality.builder.defaults(train.x, train.y)
    architectures, recipe = defaults["pool"]["architectures"], defaults.get("training", {})
    is_keras = isinstance(task.subject, Network)
    alike = modality.builder.surrogate_recipe(members_of(task.subject.network)) if is_keras else None
    architectures, overrides = alike or (architectures, {})
    batch_size = recipe.get("batch_size", TrainingSettings().batch_size)
    effort_share = min(effort.surrogate_updates * batch_size / len(train), 100)

    def surrogate(keyed: bool, slot: int) -> Classifier | None:
        if (quick := modality.builder.surrogate(train.x, train.y, len(task.classes), slot)) is not None:
            return Classifier(quick, task.threat, task.test.x)
        method = "plain" if keyed else task.method or ("plain", "pgd")[slot % 2]
        method = "pgd" if method in ("interval", "n-fgsm") else method
        settings = recipe | {"method": method, "epochs": 1, "effort": effort_share, "balance": 0.5}
        job = MemberJob(
            name=f"surrogate_{slot}",
            architecture=architectures[slot % len(architectures)],
            modality=modality,
            classes=len(task.classes),
            train=train,
            validation=train.sample(64),
            threat=task.threat,
            settings=TrainingSettings.model_validate(settings | overrides),
            seed=(int(keyed), slot),
            keyed=keyed and train.x.dtype == np.uint8,
        )
        try:
            return Classifier(train_member(job)[0], task.threat, task.test.x)
        except InputError:
            return None

    @cache
    def trained(keyed: bool) -> Target:
        # Hardening against edits is Python's work, and gains nothing from threads.
        each: Any = in_threads if isinstance(task.threat, ContinuousThreat) else map
        members = [*filter(None, each(partial(surrogate, keyed), range(effort.surrogates)))]
        if not members:
            raise NoSurrogates
        return Target(members, VoteRule(len(members)), task.threat, joined=JoinedMembers(members))

    return trained
