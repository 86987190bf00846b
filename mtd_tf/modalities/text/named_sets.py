"""The named sets of texts: SMS and e-mail spam, airline tweets, SST-2, and the HybridMTD paper's tweets."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from mtd_tf.core.errors import InputError
from mtd_tf.core.progress import log
from mtd_tf.data.folders import VARIABLE, local_copy
from mtd_tf.data.labels import as_text
from mtd_tf.data.rows import Rows
from mtd_tf.data.settings import DataSettings
from mtd_tf.modalities.modality import Modality
from mtd_tf.modalities.text.reader import Texts, read_labelled
from mtd_tf.modalities.text.threat.lexicon import WORD

_TWITTER_FILE = "twitter/Twitter_Data.csv"
_TWITTER_PAGE = "https://www.kaggle.com/datasets/saurabhshahane/twitter-sentiment-dataset"
_SENTIMENTS = {"-1": "negative", "0": "neutral", "1": "positive", "": ""}


class NamedSet(NamedTuple):
    """One file, or those of the training and the test split, with perhaps that of the validation split between."""

    files: tuple[str, ...]
    page: str
    label: str = "label"
    text: str = "text"

    def read(self) -> list[Texts]:
        paths = [path for path in map(local_copy, self.files) if path is not None]
        if len(paths) < len(self.files):
            places = ", ".join(f"${VARIABLE}/{file}" for file in self.files)
            raise InputError(
                f"These texts are not downloaded for you. Get them from {self.page}, and put them at {places}, "
                f"with the columns {self.text} and {self.label}."
            )
        return [read_labelled(path, self.text, self.label) for path in paths]


_PARTS = ("train", "validation", "test")
_SETS = {
    "sms-spam": NamedSet(("sms_spam/messages.csv",), "https://doi.org/10.24432/C5CC84"),
    "airline": NamedSet(
        ("twitter/airline/Tweets.csv",),
        "https://www.kaggle.com/datasets/crowdflower/twitter-airline-sentiment",
        "airline_sentiment",
    ),
    "spamassassin": NamedSet(
        ("spamassassin/train.csv", "spamassassin/test.csv"),
        "https://spamassassin.apache.org/old/publiccorpus/",
    ),
    "sst2": NamedSet(tuple(f"sst2/{part}.csv" for part in _PARTS), "https://nlp.stanford.edu/sentiment/"),
}


def load(settings: DataSettings, modality: Modality) -> Rows:
    found = _SETS[settings.source].read()
    texts = np.concatenate([sheet.texts for sheet in found])
    labels = np.concatenate([np.asarray(sheet.labels) for sheet in found])
    if len(found) == 1:
        return without_copies(texts, labels, settings, modality)
    parts = _PARTS if len(found) == len(_PARTS) else ("train", "test")
    part = np.repeat(np.array(parts, object), [len(sheet.texts) for sheet in found])
    return replace(modality.reader.convert(texts), labels=labels, part=part)


def without_copies(texts: np.ndarray, labels: np.ndarray, settings: DataSettings, modality: Modality) -> Rows:
    """Under partitions copies stay: an added one must not push out a row that belongs to another member."""
    if settings.protocol == "realistic" and not settings.partition:
        # Copies that differ only in case, spacing or punctuation read alike to a member.
        words = pd.Series([" ".join(WORD.findall(text.casefold())) or text for text in texts])
        is_copy = words.where(labels != "").duplicated().to_numpy() & (labels != "")
        if is_copy.any():
            log.info("Left out %d repeated texts", is_copy.sum())
        texts, labels = texts[~is_copy], labels[~is_copy]
    return replace(modality.reader.convert(texts), labels=labels)


def twitter(settings: DataSettings, modality: Modality) -> Rows:
    """The HybridMTD paper's sentiment set: tweets on India's 2019 election, in three classes."""
    (found,) = NamedSet((_TWITTER_FILE,), _TWITTER_PAGE, "category", "clean_text").read()
    codes = pd.Series(as_text(found.labels))
    if unknown := sorted(set(codes) - set(_SENTIMENTS)):
        raise InputError(
            f"{_TWITTER_FILE}, column 'category' must hold -1, 0 or 1, and holds {unknown[0]!r}. See {_TWITTER_PAGE}."
        )
    return without_copies(found.texts, codes.map(_SENTIMENTS).to_numpy(object), settings, modality)
