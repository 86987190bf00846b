from mtd_tf.data.splits import Split
from mtd_tf.modalities.catalog import MODALITIES
from mtd_tf.threats.settings import ThreatSettings
from mtd_tf.training.member import MemberJob
from mtd_tf.training.settings import TrainingSettings


def job(digits, *, keyed=False, epsilon=0.1, **settings):
    train = Split(*digits[0])
    settings = TrainingSettings(**{"epochs": 20, **settings})
    parts = train.take(slice(1250)), train.take(slice(1250, None))
    return MemberJob(
        "member",
        "mlp",
        MODALITIES["image"],
        10,
        *parts,
        ThreatSettings(epsilon=epsilon),
        settings,
        (1,),
        keyed=keyed,
    )
