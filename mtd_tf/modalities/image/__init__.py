"""Images: uint8 pixels, optionally behind a secret XOR key."""

from mtd_tf.modalities.image.settings import ARCHITECTURES, ImageSettings
from mtd_tf.modalities.modality import Modality

IMAGE = Modality(
    name="image",
    settings=ImageSettings(),
    architectures=ARCHITECTURES,
    parts=f"{__name__}.parts:PARTS",
    layers=f"{__name__}.layers",
    named_sets={
        "digits": f"{__name__}.digits:load",
        "mnist": f"{__name__}.tfds_images:load",
        "cifar10": f"{__name__}.cifar10:load",
        "tfds:": f"{__name__}.tfds_images:load",
    },
)
