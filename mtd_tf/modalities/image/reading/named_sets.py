"""The named image sets: scikit-learn's digits, CIFAR-10, MNIST, and any other set of tensorflow-datasets."""

import os
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf
from filelock import FileLock
from sklearn.datasets import load_digits

from mtd_tf.core.errors import InputError
from mtd_tf.core.progress import log
from mtd_tf.data.folders import VARIABLE, cache_folder, downloading, local_copy
from mtd_tf.data.rows import Rows
from mtd_tf.data.settings import DataSettings
from mtd_tf.modalities.modality import Modality

_RESIZED_TO = (64, 64)


def digits(settings: DataSettings, modality: Modality) -> Rows:
    """scikit-learn's bundled 8x8 digits (Alpaydin and Kaynak), which need no network."""
    found = load_digits()
    pixels = (found.images * (255 / 16)).round().astype("uint8")
    return replace(modality.reader.convert(pixels), labels=found.target)


def cifar10(settings: DataSettings, modality: Modality) -> Rows:
    """CIFAR-10 (Krizhevsky, Nair and Hinton): a local zip file with `train/<class>/` and `test/<class>/`, or else
    the publisher's files."""
    path = local_copy("cifar10/images.zip")
    return from_tfds(settings, modality) if path is None else modality.reader.read(path, labelled=True)


def from_tfds(settings: DataSettings, modality: Modality) -> Rows:
    """MNIST, or any other image set of tensorflow-datasets."""
    builder = _prepared(settings.source.removeprefix("tfds:"))
    image_key, label_key = builder.info.supervised_keys
    size = modality.settings.size or (_RESIZED_TO if None in builder.info.features[image_key].shape else None)
    names = np.array(builder.info.features[label_key].names, object)
    x, y, part = [], [], []
    for name in filter(builder.info.splits.__contains__, ("train", "validation", "test")):
        data = builder.as_dataset(split=name, as_supervised=True, shuffle_files=False)
        if size is not None:
            data = data.map(lambda image, label: (_resized(image, size), label))
        for images, labels in data.batch(4096).as_numpy_iterator():
            known = labels >= 0  # Some sets keep their test labels secret.
            x.append(images[known])
            y.append(names[labels[known]])
            part += [name] * int(known.sum())
    return replace(modality.reader.convert(np.concatenate(x)), labels=np.concatenate(y), part=np.array(part))


def _resized(image: tf.Tensor, size: tuple[int, int]) -> tf.Tensor:
    return tf.saturate_cast(tf.round(tf.image.resize(image, size, antialias=True)), tf.uint8)


def _prepared(name: str) -> Any:
    # Left alone, tfds asks Google Cloud Storage and the cloud metadata address, even for local files.
    os.environ["NO_GCE_CHECK"] = "true"
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    tfds.disable_progress_bar()
    folder = cache_folder("tensorflow_datasets")
    try:
        builder = tfds.builder(name, data_dir=folder, try_gcs=False)
    except (tfds.core.DatasetNotFoundError, ValueError):
        raise InputError(f"tensorflow-datasets has no data set named {name!r}. See its catalog.") from None
    features = [builder.info.features[key] for key in builder.info.supervised_keys or ()]
    if [type(feature) for feature in features] != [tfds.features.Image, tfds.features.ClassLabel]:
        raise InputError(f"The data set {name!r} is not a set of images with one class each.")
    with FileLock(folder / f"{builder.name}.lock"):
        if not builder.is_prepared():
            log.info("Preparing %s. This is done once.", name)
            config = tfds.download.DownloadConfig(manual_dir=local_copy(builder.name), try_download_gcs=False)
            advice = f"Check the network, or put the original files in ${VARIABLE}/{builder.name}/."
            with downloading(f"Could not download or unpack {name} ({{}}). {advice}"):
                builder.download_and_prepare(download_config=config)
    return builder
