"""CIFAR-10 (Krizhevsky, Nair and Hinton): a local zip file of images, or else the publisher's own files."""

from mtd_tf.data.location import local_copy
from mtd_tf.data.rows import Rows
from mtd_tf.data.settings import DataSettings
from mtd_tf.modalities.image import tfds_images
from mtd_tf.modalities.modality import Modality


def load(settings: DataSettings, modality: Modality) -> Rows:
    """`cifar10/images.zip` holds `train/<class>/` and `test/<class>/`."""
    path = local_copy("cifar10/images.zip")
    return tfds_images.load(settings, modality) if path is None else modality.reader.read(path, labelled=True)
