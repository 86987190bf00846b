"""From labels as people type them to class numbers. A rare label that is probably a typo is refused."""

import math
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from mtd_tf.core.errors import InputError, suggest
from mtd_tf.core.progress import log
from mtd_tf.data.settings import MAX_CLASSES

MISSING = -1
_TIMES_RARER = 10
_FEW_ROWS = 3
_RARE_SHARE = 0.01


def as_text(y: Any) -> np.ndarray:
    """One label per row, as text. It takes numbers, strings and one-hot rows."""
    y = np.asarray(y)
    if y.ndim == 2 and y.shape[1] > 1 and y.dtype.kind in "biuf" and np.allclose(y.sum(axis=1), 1):
        y = y.argmax(axis=1)
    if y.ndim == 0 or y.size != len(y):
        raise InputError(
            f"Expected one label per input, or one-hot rows. Received labels of shape {y.shape}."
        )
    codes, values = pd.factorize(y.ravel())
    return np.array([*map(_spelling, values), ""], object)[codes]


def _number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) and "_" not in text and "e" not in text.lower() else None


def _spelling(value: Any) -> str:
    text = " ".join((value.decode() if isinstance(value, bytes) else str(value)).split())
    whole, _, decimals = text.replace(",", ".").partition(".")
    is_whole = _number(whole) is not None and set(decimals) == {"0"} and len(decimals) < 3
    return whole if is_whole else text


def label_key(label: str) -> str:
    """What spellings have in common that differ only in letter case, or in how accents are encoded."""
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", label).casefold())


def find_classes(labels: np.ndarray, *, join_accents: bool = True) -> list[str]:
    """The classes in order. Spellings with the same `label_key` are one class, under the commonest."""
    spellings: dict[str, str] = {}
    counts = pd.Series(labels[labels != ""]).value_counts()
    if join_accents:
        counts = counts.groupby(lambda name: unicodedata.normalize("NFC", name)).sum()
    for name in sorted(counts.index, key=lambda name: (-counts[name], name)):
        if spellings.setdefault(name.casefold(), name) != name:
            log.warning("Read the label %r as %r", name, spellings[name.casefold()])
    names = list(spellings.values())
    if len(names) < 2:
        raise InputError(f"A classifier needs at least two classes, and the labels hold only {names}.")
    if len(names) > MAX_CLASSES or len(names) > max(20, len(labels) // 2):
        raise InputError(
            f"The labels have {len(names):,} different values in {len(labels):,} rows, which looks like ids or "
            f"measurements. Classes need several rows each, and there may be at most {MAX_CLASSES:,}. "
            "Choose another column with --label."
        )
    is_numeric = all(_number(name) is not None for name in names)
    # Keras numbers class folders in plain sorted order, and a user's own network will expect that.
    return sorted(names, key=float) if is_numeric else sorted(names)


def class_ids(labels: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    """Each label's place in `classes`, or `MISSING` for an empty one."""
    # A stored run may have two classes with one key, so the closer match comes first.
    places = {"": MISSING} | {
        key(name): place for key in (label_key, str.casefold) for place, name in enumerate(classes)
    }
    codes, values = pd.factorize(labels)
    found = [places.get(value.casefold(), places.get(label_key(value))) for value in values]
    if None in found:
        value = values[found.index(None)]
        raise InputError(f"The model has no class {value!r}. {suggest(value, classes)}")
    return np.array(found, np.int32)[codes]


def class_number(name: str, classes: Sequence[str]) -> int:
    """The place in `classes` of a class that a user names."""
    number = int(class_ids(as_text([name]), classes)[0])
    if number == MISSING:
        raise InputError(f"{name!r} names no class. The classes are: {', '.join(classes)}.")
    return number


def classes_for_outputs(labels: np.ndarray, outputs: int) -> list[str]:
    """Names for a model that has none: labels that are output numbers stay so, and others go in order."""
    numbers = [str(place) for place in range(outputs)]
    if set(labels) <= {"", *numbers}:
        return numbers
    names = find_classes(labels)
    if len(names) != outputs:
        raise InputError(
            f"The model gives {outputs} classes and the labels hold {len(names)}, so they cannot be matched. "
            f"Label the data with the model's class numbers, from 0 to {outputs - 1}."
        )
    log.info("The model names no classes. Taking its outputs in this order: %s", ", ".join(names[:20]))
    return names


def refuse_typos(y: np.ndarray, classes: Sequence[str], row_numbers: pd.Index) -> None:
    """Names each rare class that is spelled nearly like a far commoner one, with its rows."""
    counts = np.bincount(y, minlength=len(classes))
    bare, by_size = [*map(_bare, classes)], np.argsort(-counts, kind="stable")
    typos = []
    for rare in np.flatnonzero(counts <= max(_FEW_ROWS, _RARE_SHARE * len(y))).tolist():
        commoner = by_size[counts[by_size] >= _TIMES_RARER * counts[rare]]
        meant = next((other for other in commoner if _is_typo(bare[rare], bare[other])), None)
        if meant is not None:
            rows = [*map(str, row_numbers[y == rare])]
            where = f"row{'s' * (len(rows) > 1)} {', '.join(rows[:5])}{', ...' if len(rows) > 5 else ''}"
            typos.append(f"{classes[rare]!r} for {classes[meant]!r} in {where}")
    if typos:
        raise InputError(
            f"These labels are likely slips: {'; '.join(typos[:10])}. Correct them. If they are classes of "
            "their own, use --set data.check_labels=false."
        )


def _bare(label: str) -> str:
    """Without letter case, accents, spaces and punctuation. A sign at either end stays, as in `A-`."""
    return re.sub(r"[^\w+#-]|_|(?<=\w)-(?=\w)", "", unicodedata.normalize("NFKD", label.casefold()))


def _is_typo(rare: str, common: str) -> bool:
    if re.sub(r"[^\W\d]", "", rare) != re.sub(r"[^\W\d]", "", common) or not re.search(r"[^\W\d]", rare):
        return False
    if rare == common or (rare, common) in (("y", "yes"), ("n", "no"), ("t", "true"), ("f", "false")):
        return True
    if max(len(rare), len(common)) < 3:
        return False
    while rare and common and rare[0] == common[0]:
        rare, common = rare[1:], common[1:]
    # `type_a` and `type_b` are a series. Any other one letter added, lost, changed or exchanged is a typo.
    if len(rare) == len(common) == 1:
        return False
    while rare and common and rare[-1] == common[-1]:
        rare, common = rare[:-1], common[:-1]
    return max(len(rare), len(common)) == 1 or (len(rare) == 2 and rare == common[::-1])
