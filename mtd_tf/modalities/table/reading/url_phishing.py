"""Features of phishing and legitimate URLs (Hannousse and Yahiouche), in the 63 columns that TabularBench uses."""

from dataclasses import replace

import numpy as np
import pandas as pd

from mtd_tf.core.errors import InputError
from mtd_tf.data.location import VARIABLE, local_copy
from mtd_tf.data.rows import Rows
from mtd_tf.data.settings import DataSettings
from mtd_tf.data.sheets import find_column, read_sheet
from mtd_tf.modalities.modality import Modality

_PARTS = ("train", "test")


def load(settings: DataSettings, modality: Modality) -> Rows:
    """Both files, each as its own split."""
    frames, labels = [], []
    for part in _PARTS:
        if (path := local_copy(f"url_phishing/{part}.csv")) is None:
            raise InputError(
                f"url-phishing needs train.csv and test.csv in ${VARIABLE}/url_phishing/. Get Hannousse and "
                "Yahiouche's table from https://doi.org/10.17632/c2gw7fy2j4, keep `status` and the 63 columns of "
                "TabularBench's URL task, and put a fifth of the rows in test.csv."
            )
        frames.append(read_sheet(path, ["status"]))
        labels.append(frames[-1].pop(find_column(frames[-1], "status", path)).to_numpy(object))
    if set(frames[0]) != set(frames[1]):
        raise InputError(f"train.csv and test.csv in ${VARIABLE}/url_phishing/ must have the same columns.")
    table = pd.concat(frames, ignore_index=True)
    parts = np.array(_PARTS, object).repeat([*map(len, frames)])
    return replace(modality.reader.convert(table), labels=np.concatenate(labels), part=parts, details=table)
