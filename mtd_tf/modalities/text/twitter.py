"""The Twitter sentiment set of the HybridMTD paper: tweets on India's 2019 election, in three classes."""

from dataclasses import replace

import pandas as pd

from mtd_tf.core.errors import InputError
from mtd_tf.core.progress import log
from mtd_tf.data.labels import as_text
from mtd_tf.data.location import VARIABLE, local_copy
from mtd_tf.data.rows import Rows
from mtd_tf.data.settings import DataSettings
from mtd_tf.modalities.modality import Modality
from mtd_tf.modalities.text.lexicon import WORD
from mtd_tf.modalities.text.reader import read_labelled

_FILE = "twitter/Twitter_Data.csv"
_PAGE = "https://www.kaggle.com/datasets/saurabhshahane/twitter-sentiment-dataset"
_CLASSES = {"-1": "negative", "0": "neutral", "1": "positive", "": ""}


def load(settings: DataSettings, modality: Modality) -> Rows:
    path = local_copy(_FILE)
    if path is None:
        raise InputError(
            f"The tweets are not downloaded for you. Get Twitter_Data.csv from {_PAGE}, and put it at "
            f"${VARIABLE}/{_FILE}."
        )
    found = read_labelled(path, "clean_text", "category")
    codes = pd.Series(as_text(found.labels))
    if unknown := sorted(set(codes) - set(_CLASSES)):
        raise InputError(
            f"{path}, column 'category' must hold -1, 0 or 1, and holds {unknown[0]!r}. See {_PAGE}."
        )
    texts, labels = found.texts, codes.map(_CLASSES).to_numpy(object)
    # Under partitions, an added copy must not push out a row that belongs to another member.
    if settings.protocol == "realistic" and not settings.partition:
        # Copies that differ only in case, spacing or punctuation read alike to a member.
        words = pd.Series([" ".join(WORD.findall(text.casefold())) or text for text in texts])
        is_copy = words.where(labels != "").duplicated().to_numpy() & (labels != "")
        if is_copy.any():
            log.info("Left out %d repeated tweets", is_copy.sum())
        texts, labels = texts[~is_copy], labels[~is_copy]
    return replace(modality.reader.convert(texts), labels=labels)
