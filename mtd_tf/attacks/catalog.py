"""Every attack, by class and by name. Another package adds one with the entry point `mtd_tf.attacks`."""

from typing import Any

from mtd_tf.attacks.base import AimedAttack, Attack
from mtd_tf.attacks.columns import ColumnSearch
from mtd_tf.attacks.disguise import Disguise
from mtd_tf.attacks.every_edit import EveryEdit
from mtd_tf.attacks.gradient.apgd import APGD
from mtd_tf.attacks.gradient.carlini_wagner import CarliniWagner
from mtd_tf.attacks.gradient.few_pixels import FewPixels
from mtd_tf.attacks.gradient.generator import Generator
from mtd_tf.attacks.gradient.jsma import JSMA
from mtd_tf.attacks.gradient.per_byte import PerByte
from mtd_tf.attacks.gradient.pgd import BIM, FGSM, PGD
from mtd_tf.attacks.gradient.smoothed_gradients import SmoothedGradients
from mtd_tf.attacks.gradient.transfer import OwnKeys, Transfer
from mtd_tf.attacks.gradient.vote import VoteAttack
from mtd_tf.attacks.query.differences import Differences
from mtd_tf.attacks.query.edits import EditSearch
from mtd_tf.attacks.query.label_only import LabelOnly
from mtd_tf.attacks.query.local_search import LocalSearch
from mtd_tf.attacks.query.noise import Noise
from mtd_tf.attacks.query.square import Square
from mtd_tf.attacks.smooth import Smooth
from mtd_tf.core.errors import InputError
from mtd_tf.core.registry import Registry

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
    Smooth,
    VoteAttack,
    EditSearch,
    EveryEdit,
    Disguise,
    ColumnSearch,
    FewPixels,
    JSMA,
    CarliniWagner,
    Generator,
)
_OTHER_NAMES = {"igsm": "bim", "c&w": "cw", "carlini-wagner": "cw", "arc": "vote"}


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
    name = name.lower().replace("_", "-")
    kind = ATTACKS.named(_OTHER_NAMES.get(name, name))
    options: dict[str, Any] = {"targeted": targeted or target_class is not None, "target_class": target_class}
    if aim is not None and issubclass(kind, AimedAttack):
        options["aim"] = aim
    elif aim not in (None, "pool"):
        raise InputError(f"The attack {name!r} always aims at the whole pool, so it takes no aim.")
    return kind(**options)
