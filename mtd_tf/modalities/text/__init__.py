"""Text: one string per input."""

from mtd_tf.modalities.modality import Modality
from mtd_tf.modalities.text.settings import ARCHITECTURES, TextSettings

TEXT = Modality(
    name="text",
    settings=TextSettings(),
    architectures=ARCHITECTURES,
    parts=f"{__name__}.parts:PARTS",
    attacks=[f"{__name__}.every_edit:EveryEdit", f"{__name__}.attacks:Disguise"],
    audit=f"{__name__}.report.audit:TextAudit",
    layers=f"{__name__}.ngrams.layers",
    threat_keys=("edits",),
    default_threats={"linf": {"epsilon": 1}},
    has_tokens=True,
    named_sets={
        "twitter": f"{__name__}.named_sets:twitter",
        **dict.fromkeys(("sms-spam", "spamassassin", "airline", "sst2"), f"{__name__}.named_sets:load"),
    },
)
