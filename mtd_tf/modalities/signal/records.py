"""One WFDB record: its header, and its leads in mV."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import numpy as np
import wfdb
from scipy.signal import resample_poly

from mtd_tf.errors import InputError

_MILLIVOLTS = {"v": 1000.0, "mv": 1.0, "uv": 0.001, "nv": 1e-6}
# An ambulatory recorder's modified lead II stands for the standard one.
LEAD_II = ("mlii", "ii", "ml2")


@dataclass(frozen=True)
class Record:
    header: Path
    rate: float
    leads: list[str]
    comments: list[str]
    signal_files: list[str]
    segments: list[str]

    @property
    def name(self) -> str:
        return self.header.stem

    @property
    def base(self) -> str:
        return _base(self.header)

    def file(self, extension: str) -> Path:
        return self.header.with_suffix(f".{extension}")

    def channel(self, lead: str) -> int | None:
        names, wanted = [name.strip().casefold() for name in self.leads], lead.strip().casefold()
        spellings = (wanted, *LEAD_II) if wanted in LEAD_II else (wanted,)
        return next((names.index(name) for name in spellings if name in names), None)

    def has(self, leads: Sequence[str]) -> bool:
        return all(self.channel(lead) is not None for lead in leads)


def _base(header: Path) -> str:
    """Absolute, so that wfdb cannot take it for the address of a cloud store."""
    return str(header.absolute().with_suffix(""))


@contextmanager
def reading(file: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        missing = Path(error.filename).name if error.filename else "a file"
        raise InputError(f"{file} needs {missing}, which is missing. Put it in the same folder.") from None
    except Exception as error:  # wfdb has no error of its own for most faults in a file.
        raise InputError(
            f"{file} cannot be read as WFDB: it, or a file that it names, is damaged or cut short. "
            "Replace or remove it."
        ) from error


def open_record(header: Path) -> Record:
    with reading(header):
        found = wfdb.rdheader(_base(header), rd_segments=True)
        leads = [name or f"signal {number}" for number, name in enumerate(found.sig_name or [])]
        files, segments = (getattr(found, field, None) or [] for field in ("file_name", "seg_name"))
    if not found.fs > 0:
        raise InputError(f"{header} gives a sampling rate of {found.fs}. Correct its first line.")
    return Record(header, float(found.fs), leads, found.comments or [], files, segments)


def find_records(path: Path) -> list[Record]:
    """The records of a folder, by name, or the one that a file belongs to."""
    headers = sorted(path.glob("[!.]*.hea")) if path.is_dir() else [path.with_suffix(".hea")]
    if not headers or not headers[0].is_file():
        raise InputError(
            f"{path} holds no WFDB record. Give a .hea file, a folder of them, or windows in a .npz file."
        )
    records = [open_record(header) for header in headers]
    segments = {name for record in records for name in record.segments}
    return [record for record in records if record.name not in segments]


def read_leads(record: Record, leads: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """(samples, leads) in mV, with straight lines across invalid samples, and where those were."""
    with reading(record.header):
        found = wfdb.rdrecord(record.base, channels=[record.channel(lead) for lead in leads])
    signal = found.p_signal
    invalid = ~np.isfinite(signal)
    for column, (lead, unit) in enumerate(zip(leads, _units(record, found.units), strict=True)):
        if unit.casefold() not in _MILLIVOLTS:
            raise InputError(
                f"{record.header}: {lead} is in {unit!r}, which is not a voltage. Choose an ECG lead with "
                "signal.leads, or give the lead's gain in mV."
            )
        gaps, known = np.flatnonzero(invalid[:, column]), np.flatnonzero(~invalid[:, column])
        signal[gaps, column] = np.interp(gaps, known, signal[known, column]) if len(known) else 0
        signal[:, column] *= _MILLIVOLTS[unit.casefold()]
    return signal, invalid.any(axis=1)


def _units(record: Record, units: Sequence[str] | None) -> Sequence[str]:
    """wfdb drops a header's non-ASCII characters, and would turn microvolts with a Greek mu into volts."""
    if not units:
        raise InputError(f"The segments of {record.header} differ in their units. Give them all the same.")
    if "V" in units:
        lines = record.header.read_bytes().splitlines()
        if not all(b"".join(line.split(b"#")[0].split()[2:3]).isascii() for line in lines):
            raise InputError(f"{record.header} has a unit that is not plain ASCII. Write microvolts as uV.")
    return units


def resampled(signal: np.ndarray, rate: float, wanted: float) -> tuple[np.ndarray, float]:
    """The signal at the `wanted` rate, and what to multiply a sample's number by to find it there."""
    ratio = Fraction(wanted / rate).limit_denominator(2000)
    if ratio == 1:
        return signal, 1.0
    # The filter's ripple would turn a constant offset into a tone.
    offset = signal.mean(axis=0)
    return offset + resample_poly(signal - offset, *ratio.as_integer_ratio(), padtype="edge"), float(ratio)
