"""The Twitter sentiment set of the HybridMTD paper: tweets on India's 2019 election, in three classes."""

import pandas as pd

from mtd_tf.core.errors import InputError
from mtd_tf.data.labels import as_text
from mtd_tf.data.rows import Rows
from mtd_tf.data.settings import DataSettings
from mtd_tf.modalities.modality import Modality
from mtd_tf.modalities.text.named_sets import NamedSet, without_copies

_FILE = "twitter/Twitter_Data.csv"
_PAGE = "https://www.kaggle.com/datasets/saurabhshahane/twitter-sentiment-dataset"
_CLASSES = {"-1": "negative", "0": "neutral", "1": "positive", "": ""}


def load(settings: DataSettings, modality: Modality) -> Rows:
    (found,) = NamedSet((_FILE,), _PAGE, "category", "clean_text").read()
    codes = pd.Series(as_text(found.labels))
    if unknown := sorted(set(codes) - set(_CLASSES)):
        raise InputError(
            f"{_FILE}, column 'category' must hold -1, 0 or 1, and holds {unknown[0]!r}. See {_PAGE}."
        )
    return without_copies(found.texts, codes.map(_CLASSES).to_numpy(object), settings, modality)
