"""Images: uint8 pixels, optionally behind a secret XOR key."""

from mtd_tf.modalities.image.settings import ARCHITECTURES, ImageSettings
from mtd_tf.modalities.modality import Modality
from mtd_tf.threats.settings import PHYSICAL_KEYS

IMAGE = Modality(
    name="image",
    settings=ImageSettings(),
    architectures=ARCHITECTURES,
    parts=f"{__name__}.parts:PARTS",
    attacks=(f"{__name__}.physical.attack:Physical",),
    audit=f"{__name__}.report:ImageAudit",
    layers=f"{__name__}.layers",
    threat_keys=("norm", "range", *PHYSICAL_KEYS),
    pool_keys=("keyed", "backbone", "split", "start"),
    named_sets={
        "digits": f"{__name__}.reading.named_sets:digits",
        "mnist": f"{__name__}.reading.named_sets:from_tfds",
        "cifar10": f"{__name__}.reading.named_sets:cifar10",
        "tfds:": f"{__name__}.reading.named_sets:from_tfds",
    },
)
