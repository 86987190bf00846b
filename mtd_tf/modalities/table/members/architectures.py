"""Bodies for tables of any width, a detector in two parts, and the threat and training that they get by default.

`settings.py` lists the bodies. They are sized so that a pool trains in minutes on a CPU.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import keras
import numpy as np
from keras import KerasTensor, layers

from mtd_tf.core import inputs
from mtd_tf.data.delimited import name_key
from mtd_tf.defense.member import Member
from mtd_tf.modalities.base import Architecture
from mtd_tf.modalities.table import TABLE
from mtd_tf.modalities.table.members.layers import EitherAlarm, EmbedNumbers, SharedEnsemble
from mtd_tf.modalities.table.reading.reader import Columns
from mtd_tf.modalities.table.settings import TREES, TableSettings
from mtd_tf.threats.settings import ThreatSettings

_MOST_EMBEDDED = 800
"""Features that a wide table's numbers share."""
_HARDENED = "hardened_logits"
_MOST_AT_ONCE, _SHARE_AT_ONCE = 3, 1 / 4
_ROWS_FOR_LARGE_BATCHES = 2000
NETWORK_POOL = ("piecewise", "periodic", "tabm")
_RARE = 10


def centred(x: KerasTensor) -> KerasTensor:
    """Features lie from 0 to 1, and are mostly 0: stretching them speeds up learning."""
    return layers.Rescaling(3.0, offset=-0.5)(x)


def dense(x: KerasTensor, *widths: int) -> KerasTensor:
    for width in widths:
        x = layers.Dense(width, activation="relu")(x)
    return x


def mlp(x: KerasTensor, widths: tuple[int, ...] = (128, 64)) -> KerasTensor:
    return dense(centred(x), *widths)


def _bins(x: KerasTensor, bins: int) -> KerasTensor:
    """Gives each stretch of a feature its own weights: Gorishniy et al.'s piecewise linear encoding."""
    # Hinges span the same functions as clipped bins, and leave a gradient at 0 and 1.
    hinges = [layers.ReLU()(layers.Rescaling(bins, offset=-step)(x)) for step in range(1, bins)]
    return layers.Concatenate()([centred(x), *hinges])


def binned(x: KerasTensor) -> KerasTensor:
    return dense(_bins(x, 4), 64, 64)


def tabm(x: KerasTensor) -> KerasTensor:
    return SharedEnsemble((64, 64), 4, 0.1)(centred(x))


def _embedded(
    x: KerasTensor, numbers: int | None = None, *, kind: Literal["piecewise", "periodic"], size: int
) -> KerasTensor:
    """A wider `tabm`, which also reads an embedding of the first `numbers` features. `None`: of all."""
    numbers, features = x.shape[-1] if numbers is None else numbers, centred(x)
    if numbers:
        size = int(np.clip(_MOST_EMBEDDED // numbers, 2, size))
        features = layers.Concatenate()([features, EmbedNumbers(kind, size, numbers)(x)])
    return SharedEnsemble((96, 96), 4, 0.15)(features)


def anchored(x: KerasTensor, anchors: Sequence[bool] | None = None) -> KerasTensor:
    """Linear in the numbers, with weights that a network chooses from the `anchors`: yes/no columns and categories.

    A small L2 budget cannot move those. The worst move of the rest then follows from one gradient, so hardening
    meets the true worst case, and cannot learn to mislead its own attack.
    """
    mask = np.zeros(x.shape[-1], np.float32) if anchors is None else np.array(anchors, np.float32)
    context = dense(centred(layers.Rescaling(mask.tolist())(x)), 64, 48)
    numbers = layers.Dense(32)(layers.Rescaling((8 * (1 - mask)).tolist())(x))
    gates = layers.Dense(32, activation="sigmoid")(context)
    return layers.Concatenate()([context, layers.Multiply()([gates, numbers])])


piecewise = partial(_embedded, kind="piecewise", size=12)
periodic = partial(_embedded, kind="periodic", size=8)


def two_part_detector(
    encoder: keras.Model, hardened: Architecture, typical: np.ndarray, benign: int, name: str
) -> Member:
    """A hardened part that holds under attack, and a free one that can only add alarms.

    There are two classes, of which `benign` does not attack. `typical` holds encoded training rows.
    Most harmful rows are not disguised, and columns that an attacker could move give them away. The free part
    reads those. Hardening never attacks it, so it has no attack to mislead, and no reason to give them up.
    """
    features = keras.Input(encoder.output.shape[1:])
    holding = layers.Dense(2, name=_HARDENED)(hardened(features))
    scales = 0.5 / (typical.std(axis=0) + 1e-3)
    x = layers.Rescaling(scales.tolist(), (-scales * typical.mean(axis=0)).tolist())(features)
    # Softsign tames a skewed column, and unlike tanh leaves an audit some gradient far out.
    x = layers.Rescaling(3.0)(layers.Activation("softsign")(x))
    for width in (96, 64):
        x = layers.Dropout(0.1)(layers.Dense(width, activation="relu")(x))
    logits = EitherAlarm(benign, name="logits")(layers.Concatenate()([holding, layers.Dense(2)(x)]))
    return Member(encoder, keras.Model(features, logits, name="body"), name)


def hardened_part(member: keras.Model) -> Member | None:
    """The part of a two-part detector that is hardened, with the same weights. `None` for any other member."""
    if not isinstance(member, Member) or not isinstance(member.body.layers[-1], EitherAlarm):
        return None
    body = keras.Model(member.body.input, member.body.get_layer(_HARDENED).output, name="body")
    return Member(member.encoder, body, member.name)


def for_labels(y: np.ndarray) -> dict[str, Any]:
    """Config values, whatever the threat."""
    counts = np.bincount(y)
    # Favouring a class moves the boundary to where rows are dense, and an attacker tips them over it.
    balance = 0.5 if counts.max() > _RARE * counts[counts > 0].min() else 0.0
    return {
        "threat": {"epsilon": TABLE.default_threats["linf"]["epsilon"]},
        "pool": {"architectures": list(NETWORK_POOL)},
        # A threat may leave little that is robust to learn from. The clean share
        # keeps the pool useful then, and the audit shows how little it holds.
        "training": {"clean_weight": 0.7, "balance": balance},
    }


def for_pool(architectures: Sequence[str], rows: int) -> dict[str, Any]:
    """`training` values. The default members learn quickly, and would soon know a small table by heart."""
    if set(architectures) == {TREES}:  # Trees learn a rare class without being made to favour it.
        return {"balance": 0.0}
    if set(architectures) != set(NETWORK_POOL):
        return {}
    shared = {"weight_decay": 0.3, "attack_steps": 2}
    if rows >= _ROWS_FOR_LARGE_BATCHES:
        return shared | {"batch_size": 256, "learning_rate": 0.015}
    return shared | {"epochs": int(np.clip(20_000 // rows, 25, 100)), "learning_rate": 0.007}


def for_threat(stated: ThreatSettings, table: TableSettings, x: Columns) -> dict[str, Any]:
    """Config values. The attacker nudges a few numbers, since a category or a yes/no column has no small change."""
    threat = dict(TABLE.default_threats[stated.norm])
    is_large = inputs.count(x) >= _ROWS_FOR_LARGE_BATCHES
    found = {"threat": threat, "training": {"batch_size": 128, "learning_rate": 0.005} if is_large else {}}
    if stated.norm == "l0":
        return found
    if stated.norm == "l2":
        # Behind quantiles, a tiny share of a skewed column's range would pass most of its values.
        scaling = {"scaling": table.scaling or "range"}
        pool = {"architectures": ["anchored"]}
        return found | {"table": scaling, "pool": pool}
    if stated.columns is None and stated.max_columns != "all":
        graded = {name for name, column in x.items() if _is_graded(column)}
        dates = table.dates
        sent = {dates.get(name, name) for name in graded}
        graded |= {name for name, date in dates.items() if date in sent}
        grouped = {name_key(name) for names in stated.one_hot.values() for name in names}
        graded |= {name for name in x if name_key(name) in grouped}
        threat["max_columns"] = int(np.clip(np.ceil(_SHARE_AT_ONCE * len(sent)), 1, _MOST_AT_ONCE))
        threat["columns"] = {name: {"direction": "any" if name in (graded or x) else "none"} for name in x}
    return found


def _is_graded(column: np.ndarray) -> bool:
    return column.dtype != object and len(np.unique(column[np.isfinite(column)])) > 2
