"""Text: one string per input."""

from mtd_tf.modalities.modality import Modality
from mtd_tf.modalities.text.settings import ARCHITECTURES, TextSettings

TEXT = Modality(
    name="text",
    settings=TextSettings(),
    architectures=ARCHITECTURES,
    parts=f"{__name__}.parts:PARTS",
    layers=f"{__name__}.layers",
    threat_keys=(),
    named_sets={"twitter": f"{__name__}.twitter:load"},
)
