"""Synthetic ECG records whose beats are easy to tell apart."""

from pathlib import Path

import numpy as np
import wfdb

from mtd_tf.modalities.signal import SIGNAL
from mtd_tf.modalities.signal.settings import SignalSettings

BEATS = "NNVNANNVNN"
SECONDS_APART = 0.8
_PER_MILLIVOLT = {"mV": 1, "uV": 1000, "V": 0.001}


def trace(symbols: str, rate: float = 100, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """One lead in mV, and each beat's sample. A `V` beat is wide and points down; all others point up."""
    peaks = SECONDS_APART * (np.arange(len(symbols)) + 0.5)
    times = np.arange(round(SECONDS_APART * len(symbols) * rate)) / rate
    signal = 0.2 * np.sin((1 + seed / 17) * times + seed)
    for peak, symbol in zip(peaks, symbols, strict=True):
        height, width = (-1.5, 0.04) if symbol == "V" else (1.2, 0.015)
        signal += height * np.exp(-0.5 * ((times - peak) / width) ** 2)
    return signal, np.rint(peaks * rate).astype(int)


def write_signals(
    folder: Path,
    name: str,
    leads: dict[str, np.ndarray],
    rate: float = 100,
    unit: str = "mV",
    **header: object,
) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    factor, count = _PER_MILLIVOLT.get(unit, 1), len(leads)
    wfdb.wrsamp(
        name,
        rate,
        [unit] * count,
        list(leads),
        p_signal=np.column_stack(list(leads.values())) * factor,
        fmt=["16"] * count,
        adc_gain=[1000 / factor] * count,
        baseline=[0] * count,
        write_dir=str(folder),
        **header,
    )
    return folder / f"{name}.hea"


def write_record(
    folder: Path,
    name: str,
    symbols: str = BEATS,
    *,
    rate: float = 100,
    unit: str = "mV",
    lead: str = "II",
    annotator: str | None = "atr",
    seed: int = 0,
    comments: list[str] | None = None,
) -> Path:
    signal, samples = trace(symbols, rate, seed)
    header = write_signals(folder, name, {lead: signal}, rate, unit, comments=comments)
    if annotator:
        wfdb.wrann(name, annotator, samples, list(symbols), write_dir=str(folder))
    return header


def write_sample(folder: Path) -> Path:
    """A folder of ten patients' annotated records, with the classes N and V."""
    rng = np.random.default_rng(0)
    for patient in range(10):
        symbols = "".join(rng.permutation(list("N" * 24 + "V" * 16)))
        write_record(folder / "records", f"p{patient}", symbols, seed=patient)
    return folder / "records"


def read(path, labelled=True, **given):
    return SIGNAL.with_settings(SignalSettings(**{"context": False, **given})).reader.read(
        path, labelled=labelled
    )
