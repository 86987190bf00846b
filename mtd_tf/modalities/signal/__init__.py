"""Signals: float windows in their own unit, such as ECG beats in mV."""

from mtd_tf.modalities.modality import Modality
from mtd_tf.modalities.signal.settings import ARCHITECTURES, SignalSettings

SIGNAL = Modality(
    name="signal",
    settings=SignalSettings(),
    architectures=ARCHITECTURES,
    parts=f"{__name__}.parts:PARTS",
    attacks=[f"{__name__}.attack:Smooth"],
    audit=f"{__name__}.ecg.report:SignalAudit",
    layers=f"{__name__}.layers",
    named_sets={"mitdb": f"{__name__}.ecg.mitdb:load"},
)
