"""The `signal` section of a config."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from mtd_tf.core.section import Section

_CONVOLUTIONAL = ("cnn", "cnn_deep", "cnn_wide", "resnet", "dilated", "multiscale")
ARCHITECTURES = (*_CONVOLUTIONAL, "mlp", "mlp_deep", "lstm", "gru")

MAX_ROW_VALUES = 1_000_000
"""The most values in one input."""
MAX_CUT_VALUES = 1_000_000_000
"""The most values, 4 GB, that are cut from records at once."""
MAX_ECG_SECONDS = 60
RATES = (50, 20_000)
"""The lowest and highest sampling rate of an ECG, in Hz."""
WINDOW_SECONDS = 3.2
"""Shows the beat before and the beat after, down to 40 beats a minute."""


class SignalSettings(Section):
    """How signals are read and encoded."""

    shape: tuple[Annotated[int, Field(ge=1, le=MAX_ROW_VALUES)], ...] | None = None
    """One input: [samples] or [samples, channels]. Unset: the arrays', 3.2 s of a record, or a beat in context."""
    ecg: bool = False
    """Inputs are ECG windows in mV, centred on a beat. Always so for WFDB records. It needs `rate`."""
    context: bool | None = None
    """For records: compare each beat with the patient's earlier ones. Unset: true, unless `shape` is set."""
    jitter: float = Field(default=0.008, ge=0, le=0.05)
    """With `context`: the attacker may also move each beat's position by this many seconds."""
    rate: float | None = Field(default=None, ge=RATES[0], le=RATES[1])
    """For ECG: samples a second. Records at other rates are resampled. Unset: the records' usual rate."""
    leads: list[str] | None = Field(default=None, min_length=1, max_length=64)
    """For records: the leads to read, by name. Unset: lead II, or else the one that most records have."""
    annotator: str | None = Field(default=None, pattern=r"^\w+$")
    """For records: the extension of the annotation files. Unset: atr, or else the only one there is."""
    classes: Literal["aami", "symbols"] | None = None
    """For records: the five AAMI classes, or one for each beat symbol. Unset: aami."""
    patient: str | None = Field(default=None, max_length=200)
    """For records: a regular expression that finds the patient in a record's name or header comments."""
    highpass: float = Field(default=0.6, ge=0, le=5)
    """For ECG windows: members remove baseline wander below this frequency, in Hz. 0 keeps it."""
    gain: float = Field(default=0.6, ge=0, le=1)
    """For ECG: training multiplies or divides each input's amplitude by up to 1 plus this."""
    stretch: float = Field(default=0.25, ge=0, le=1)
    """For ECG windows: training speeds each one up or slows it down by a factor of up to 1 plus this."""

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.shape == ():
            raise ValueError("shape is empty. Give [samples] or [samples, channels]")
        if self.leads and len({lead.strip().casefold() for lead in self.leads}) < len(self.leads):
            raise ValueError("leads names a lead twice")
        try:
            re.compile(self.patient or "")
        except re.error as error:
            raise ValueError(f"patient is not a regular expression: {error}") from None
        return self
