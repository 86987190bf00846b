"""Finds out whether spaces and punctuation carry a data set's labels.

Where they do, as in source code or with emoticons, to change them is to change the label. Members must then see them,
and so the default threat cannot let an attacker change them without limit.
"""

from typing import Any, get_args

import numpy as np

from mtd_tf.core.progress import log
from mtd_tf.data.splits import Split
from mtd_tf.modalities.text.ngrams.start import fitted_start
from mtd_tf.modalities.text.ngrams.vocabulary import Vocabulary
from mtd_tf.modalities.text.settings import TextSettings
from mtd_tf.reports.blocks import percent
from mtd_tf.threats.settings import EditName

_MOST_TEXTS, _MOST_CHARACTERS, _LONGEST_TEXT = 6000, 600_000, 1000
_FEWEST_TEXTS, _FOLDS = 100, 5
_LEAST_LEAD = 0.02
"""Punctuation gains a point or so on most posts, which is not worth the defense against spacing."""
_LEAST_ERRORS = 2.0
"""How many standard errors the lead must be."""


def spacing_settings(train: Split, classes: int, text: TextSettings) -> dict[str, Any]:
    """Config values that let members see spaces and punctuation, if cross-validation shows a clear gain."""
    rows = train.sample(_MOST_TEXTS)
    rows = rows.take(np.random.default_rng(0).permutation(len(rows)))
    texts = np.array([one[:_LONGEST_TEXT] for one in rows.x], object)
    fits = np.cumsum([*map(len, texts)]) <= _MOST_CHARACTERS
    if fits.sum() < _FEWEST_TEXTS:
        return {}
    blind, seeing = (
        _held_out_hits(texts[fits], rows.y[fits], classes, text, spaces=spaces) for spaces in (False, True)
    )
    gains = seeing - blind
    if gains.mean() <= max(_LEAST_LEAD, _LEAST_ERRORS * gains.std() / len(gains) ** 0.5):
        return {}
    log.info(
        "Spacing  Spaces and punctuation carry the label: a short trial is %s accurate with them, and %s without. "
        "So members see them, and do not withstand `spacing`. To defend against it, set text.spaces=false",
        percent(seeing.mean()),
        percent(blind.mean()),
    )
    edits = [kind for kind in get_args(EditName) if kind not in ("spacing", "append")]
    return {"text.spaces": True, "threat.edits": edits}


def _held_out_hits(
    texts: np.ndarray, y: np.ndarray, classes: int, text: TextSettings, *, spaces: bool
) -> np.ndarray:
    """1 for each text that a member's start gets right without having trained on it, and otherwise 0."""
    options = {"min_count": text.min_count, "most": text.ngrams, "longest": text.longest}
    vocabulary = Vocabulary.fitted(texts, spaces=spaces, undone=("leet", "markup"), **options)
    hits = np.zeros(len(y))
    if not vocabulary.size:
        return hits
    presence = vocabulary.presence(texts)
    for fold in range(_FOLDS):
        is_held = np.arange(len(y)) % _FOLDS == fold
        weights, offsets = fitted_start(presence[~is_held], y[~is_held], classes)
        hits[is_held] = (presence[is_held] @ weights + offsets).argmax(axis=1) == y[is_held]
    return hits
