"""scikit-learn's bundled 8x8 digits (Alpaydin and Kaynak), which need no network."""

from dataclasses import replace

from sklearn.datasets import load_digits

from mtd_tf.data.rows import Rows
from mtd_tf.data.settings import DataSettings
from mtd_tf.modalities.modality import Modality


def load(settings: DataSettings, modality: Modality) -> Rows:
    digits = load_digits()
    pixels = (digits.images * (255 / 16)).round().astype("uint8")
    return replace(modality.reader.convert(pixels), labels=digits.target)
