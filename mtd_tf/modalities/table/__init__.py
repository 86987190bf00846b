"""Tables: named columns of numbers and categories."""

from mtd_tf.modalities.modality import Modality
from mtd_tf.modalities.table.settings import ARCHITECTURES, TableSettings

TABLE = Modality(
    name="table",
    settings=TableSettings(),
    architectures=ARCHITECTURES,
    parts=f"{__name__}.parts:PARTS",
    attacks=[f"{__name__}.attack:ColumnSearch"],
    audit=f"{__name__}.report:TableAudit",
    layers=f"{__name__}.members.layers",
    threat_keys=("columns", "norm", "max_columns", "relations", "one_hot", "benign_attacks"),
    default_threats={
        norm: {"epsilon": epsilon, "benign_attacks": False}
        for norm, epsilon in (("linf", 0.05), ("l2", 0.5), ("l0", 1))
    },
    pool_keys=("split",),
    named_sets={
        "kdd99": f"{__name__}.reading.named_sets:kdd99",
        "url-phishing": f"{__name__}.reading.named_sets:url_phishing",
        "ethereum": f"{__name__}.reading.named_sets:ethereum",
    },
)
