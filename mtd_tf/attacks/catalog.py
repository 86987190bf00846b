"""Every attack, by class and by name. Another package adds one with the entry point `mtd_tf.attacks`.

This index also lists the attacks that each modality declares, so no other module of `attacks` may import it.
"""

from pkgutil import resolve_name
from typing import Any

from mtd_tf.attacks.base import AimedAttack, Attack
from mtd_tf.attacks.gradient.apgd import APGD, SmoothedGradients
from mtd_tf.attacks.gradient.carlini_wagner import CarliniWagner
from mtd_tf.attacks.gradient.few_pixels import FewPixels
from mtd_tf.attacks.gradient.generator import Generator
from mtd_tf.attacks.gradient.jsma import JSMA
from mtd_tf.attacks.gradient.per_byte import PerByte
from mtd_tf.attacks.gradient.pgd import BIM, FGSM, PGD
from mtd_tf.attacks.gradient.transfer import OwnKeys, Transfer
from mtd_tf.attacks.gradient.vote import VoteAttack
from mtd_tf.attacks.query.differences import Differences
from mtd_tf.attacks.query.edits import EditSearch
from mtd_tf.attacks.query.label_only import LabelOnly
from mtd_tf.attacks.query.local_search import LocalSearch
from mtd_tf.attacks.query.random_search import Noise, Square
from mtd_tf.attacks.settings import usual_name
from mtd_tf.core.errors import InputError
from mtd_tf.core.registry import Registry
from mtd_tf.modalities.catalog import BUILT_IN, MODALITIES

_OF_MODALITIES = [resolve_name(path) for modality in BUILT_IN for path in modality.attacks]
ATTACKS = Registry[type[Attack]](
    "attack",
    "mtd_tf.attacks",
    Noise,
    Transfer,
    OwnKeys,
    LabelOnly,
    Square,
    LocalSearch,
    FGSM,
    BIM,
    PGD,
    APGD,
    PerByte,
    SmoothedGradients,
    Differences,
    VoteAttack,
    EditSearch,
    FewPixels,
    JSMA,
    CarliniWagner,
    Generator,
    *_OF_MODALITIES,
)


def __getattr__(name: str) -> type[Attack]:
    """Gives a modality's attack, for `from mtd_tf.attacks.catalog import Smooth`."""
    for kind in _OF_MODALITIES:
        if kind.__name__ == name:
            return kind
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def all_attacks() -> Registry[type[Attack]]:
    """Gives `ATTACKS`, with those of the modalities that other packages have added."""
    for modality in MODALITIES.values():
        for path in modality.attacks:
            ATTACKS.register(resolve_name(path))
    return ATTACKS


def register_attack(kind: type[Attack]) -> type[Attack]:
    """Makes an `Attack` subclass known by its `name`, wherever attacks are named. Use it as a class decorator.

    An installed package does the same with an entry point in the group `mtd_tf.attacks`.

    Example:

    >>> @mtd_tf.register_attack
    ... class Unchanged(mtd_tf.Attack):
    ...     name = "unchanged"
    ...
    ...     def propose(self, target, batch, rng):
    ...         return batch.x
    >>> outcome = mtd_tf.attack(mtd_tf.load("saved_models/digits"), x_test, y_test, "unchanged", epsilon=0.1)
    >>> np.array_equal(outcome.x_adv, x_test)
    True
    """
    return ATTACKS.register(kind)


def attack_named(
    name: str, *, aim: str | None = None, targeted: bool = False, target_class: int | None = None
) -> Attack:
    name = usual_name(name)
    kind = all_attacks().named(name)
    options: dict[str, Any] = {"targeted": targeted or target_class is not None, "target_class": target_class}
    if aim is not None and issubclass(kind, AimedAttack):
        options["aim"] = aim
    elif aim not in (None, "pool"):
        raise InputError(f"The attack {name!r} always aims at the whole pool, so it takes no aim.")
    return kind(**options)
