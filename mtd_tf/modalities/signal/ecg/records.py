"""One WFDB record: its header as people save it, and its leads in mV.

Versions of wfdb differ in which headers they refuse or misread, so it gets a plain copy.
"""

import codecs
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import numpy as np
import wfdb
from scipy.signal import resample_poly

from mtd_tf.core.errors import InputError
from mtd_tf.data.folders import unreadable_files

_RECORD_LINE = re.compile(
    r"[^\s/]+(?P<segments>/\d+)?\s+(?P<signals>\d+)"
    r"(?:\s+(?P<rate>\+?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)(?:/\S*)?(?:\s+(?P<frames>\d+)(?:\.0*)?(?:\s.*)?)?)?",
    re.IGNORECASE,
)
_MICROVOLTS = re.compile("/[\u00b5\u03bc](?=[Vv])")
_USUAL_RATE = 250
_NO_FILE = "~"
_MILLIVOLTS = {"v": 1000.0, "mv": 1.0, "uv": 0.001, "nv": 1e-6}
# An ambulatory recorder's modified lead II stands for the standard one.
LEAD_II = ("mlii", "ii", "ml2")
_GAP = "~"  # The name of a segment with no signal.


@contextmanager
def reading(file: Path) -> Iterator[None]:
    """Turns whatever wfdb raises into an error that names `file`."""
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError as error:
        missing = Path(error.filename).name if error.filename else "a file"
        raise InputError(f"{file} needs {missing}, which is missing. Put it in the same folder.") from None
    except Exception as error:  # wfdb has no error of its own for most faults in a file.
        raise InputError(
            f"{file} cannot be read as WFDB: it, or a file that it names, is damaged or cut short. "
            "Replace or remove it."
        ) from error


@contextmanager
def plain_copy(header: Path, annotator: str | None = None) -> Iterator[str]:
    """The name that wfdb takes for a temporary copy of `header`, beside links to its signals and annotations."""
    (first, *lines), comments = _lines(header)
    record_line = _record_line(header, first)
    with tempfile.TemporaryDirectory() as folder:
        base, links = Path(folder, "record"), {}
        if "/" not in record_line:  # Otherwise the lines name segments.
            names = [name for name in dict.fromkeys(signal_files(header)) if name != _NO_FILE]
            links = {name: f"signals{number}.dat" for number, name in enumerate(names)}
            lines = [_signal_line(line, links) for line in lines]
        text = "\n".join([record_line, *lines, *comments, ""])
        base.with_suffix(".hea").write_bytes(text.encode("ascii", "ignore"))
        if annotator:
            links = {f"{header.stem}.{annotator}": f"{base.name}.{annotator}"}
        for name, link in links.items():
            Path(folder, link).symlink_to(header.with_name(name).absolute())
        yield str(base)


def signal_files(header: Path) -> list[str]:
    return [line.split()[0] for line in _lines(header)[0][1:]]


def _lines(header: Path) -> tuple[list[str], list[str]]:
    """The lines that hold fields, and the comments."""
    content = header.read_bytes()
    try:
        text = content.decode("utf-16" if content[:2] in (codecs.BOM_LE, codecs.BOM_BE) else "utf-8")
    except UnicodeDecodeError:
        text = content.removeprefix(codecs.BOM_UTF8).decode("latin-1")
    text = re.sub("[\ufeff\0\x1a]", "", text).replace("\xa0", " ")
    lines = [line.strip() for line in re.split("[\r\n]", text)]
    fields = [line for line in lines if line and not line.startswith("#")]
    if not fields:
        raise InputError(f"{header} cannot be read as WFDB: it is empty, or holds only comments.")
    return fields, [line for line in lines if line.startswith("#")]


def _record_line(header: Path, line: str) -> str:
    """Without the name, the counter and the starting time, which are not needed and are written in many ways."""
    found = _RECORD_LINE.fullmatch(re.sub(r"\s+#.*", "", line))
    if found is None:
        raise InputError(
            f"{header} starts with {line[:60]!r}. Its first line must give the record's name, the number of signals, "
            "the sampling rate and the length, as in '100 2 360 650000'. A comment must start with #."
        )
    if not (rate := float(found["rate"] or _USUAL_RATE)):
        raise InputError(f"{header} gives a sampling rate of 0. Correct its first line.")
    frames = int(found["frames"] or 0) or ""  # A length of 0 means that it is not given.
    return f"record{found['segments'] or ''} {found['signals']} {np.format_float_positional(rate, trim='-')} {frames}"


def _signal_line(line: str, links: dict[str, str]) -> str:
    """With its file's link, and microvolts as uV. Any other sign in a unit is marked, since `kΩ` is not `k`."""
    name, *fields = _MICROVOLTS.sub("/u", line).split(maxsplit=3)
    fields[:2] = [field.encode("ascii", "replace").decode() for field in fields[:2]]
    return " ".join([links.get(name, name), *fields])


@dataclass(frozen=True)
class Record:
    """What a record's header says. A frame holds one or more samples of each lead."""

    header: Path
    frame_rate: float
    leads: list[str]
    samples_per_frame: list[int]
    comments: list[str]
    signal_files: list[str]
    segments: list[str]

    @property
    def name(self) -> str:
        return self.header.stem

    def file(self, extension: str) -> Path:
        return self.header.with_suffix(f".{extension}")

    def channel(self, lead: str) -> int | None:
        names, wanted = [name.strip().casefold() for name in self.leads], lead.strip().casefold()
        spellings = (wanted, *LEAD_II) if wanted in LEAD_II else (wanted,)
        return next((names.index(name) for name in spellings if name in names), None)

    def has(self, leads: Sequence[str]) -> bool:
        return all(self.channel(lead) is not None for lead in leads)

    def per_frame(self, lead: str) -> int:
        """How many samples of the lead a frame holds: 1 if the record lacks it."""
        channel = self.channel(lead)
        return 1 if channel is None else self.samples_per_frame[channel]

    def rate(self, leads: Sequence[str]) -> float:
        """The samples a second of the fastest of `leads`, at which `read_leads` gives them all."""
        return self.frame_rate * max(map(self.per_frame, leads))


class _Trace(NamedTuple):
    """One lead at its own rate and in its own unit, with NaN for invalid samples."""

    values: np.ndarray
    millivolts_per_unit: float


def open_record(header: Path) -> Record:
    with reading(header), plain_copy(header) as base:
        found = wfdb.rdheader(base)
    segments, comments, layout = getattr(found, "seg_name", None) or [], found.comments or [], found
    if segments:
        # A record whose leads vary lists them all in its first segment.
        with reading(header):
            named = (header.with_name(f"{name}.hea") for name in segments if name != _GAP)
            headers = [path.resolve(strict=True) for path in named]
            with plain_copy(headers[0]) as base:
                layout = wfdb.rdheader(base)
    leads = [name or f"signal {number}" for number, name in enumerate(layout.sig_name or [])]
    files = [] if segments else signal_files(header)
    return Record(header, float(found.fs), leads, layout.samps_per_frame or [], comments, files, segments)


def find_records(path: Path) -> list[Record]:
    """The records of a folder, by name, or the one that a file belongs to."""
    headers = sorted(path.glob("[!.]*.hea")) if path.is_dir() else [path.with_suffix(".hea")]
    wanted = "a .hea file, a folder of them, or windows in a .npz file"
    if not headers:
        names = (file.name for file in path.rglob("[!.]*") if file.is_file())
        raise InputError(unreadable_files(path, names, wanted))
    if not headers[0].is_file():
        raise InputError(f"{path} holds no WFDB record. Give {wanted}.")
    records = [open_record(header) for header in headers]
    segments = {name for record in records for name in record.segments}
    return [record for record in records if record.name not in segments]


def read_leads(record: Record, leads: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """(samples, leads) in mV at `record.rate(leads)`, with lines across invalid samples, and where those were."""
    fastest = max(map(record.per_frame, leads))
    columns, invalid = [], []
    traces = _joined_traces(record, leads) if record.segments else _traces(record, leads)
    for lead, (signal, millivolts_per_unit) in zip(leads, traces, strict=True):
        is_gap, per_frame = ~np.isfinite(signal), record.per_frame(lead)
        columns.append(resampled(bridged(signal) * millivolts_per_unit, per_frame, fastest)[0])
        invalid.append(is_gap[np.arange(len(columns[-1])) * per_frame // fastest])
    return np.column_stack(columns), np.any(invalid, axis=0)


def bridged(lead: np.ndarray) -> np.ndarray:
    """The lead with a straight line across each run of invalid samples."""
    is_known, lead = np.isfinite(lead), lead.copy()
    gaps, known = np.flatnonzero(~is_known), np.flatnonzero(is_known)
    lead[gaps] = np.interp(gaps, known, lead[known]) if len(known) else 0
    return lead


def _joined_traces(record: Record, leads: Sequence[str]) -> list[_Trace]:
    """Joins the segments, since wfdb would take the first one's unit for all, and fails on some gaps."""
    with reading(record.header), plain_copy(record.header) as base:
        lengths = wfdb.rdheader(base).seg_len
    # The record's own spellings, since a segment may hold II where MLII is wanted and the record has both.
    names = [record.leads[channel] for channel in map(record.channel, leads) if channel is not None]
    segments = [
        (frames, _segment_traces(record, segment, names, frames))
        for segment, frames in zip(record.segments, lengths, strict=True)
    ]
    traces = []
    for name in names:
        unit = next((held[name].millivolts_per_unit for _, held in segments if name in held), 1.0)
        pieces = [
            held[name].values * (held[name].millivolts_per_unit / unit)
            if name in held
            else np.full(frames * record.per_frame(name), np.nan)
            for frames, held in segments
        ]
        traces.append(_Trace(np.concatenate(pieces), unit))
    return traces


def _segment_traces(record: Record, name: str, leads: Sequence[str], frames: int) -> dict[str, _Trace]:
    """Those of `leads` that one segment holds."""
    if name == _GAP or not frames:
        return {}
    segment = open_record(record.header.with_name(f"{name}.hea"))
    spellings = {lead.casefold() for lead in segment.leads}
    held = [lead for lead in leads if lead.casefold() in spellings]
    if any(segment.rate([lead]) != record.rate([lead]) for lead in held):
        raise InputError(f"{segment.header} has another sampling rate than {record.header}. Correct one.")
    return dict(zip(held, _traces(segment, held, frames), strict=True)) if held else {}


def _traces(record: Record, leads: Sequence[str], frames: int | None = None) -> list[_Trace]:
    """The leads of a record without segments."""
    with reading(record.header), plain_copy(record.header) as base:
        for name in set(record.signal_files) - {_GAP}:
            record.header.with_name(name).stat()  # wfdb would name the link to a missing file.
        channels = [record.channel(lead) for lead in leads]
        found = wfdb.rdrecord(base, sampto=frames, channels=channels, smooth_frames=False)
    traces = []
    for lead, signal, unit, skew in zip(leads, found.e_p_signal, found.units, found.skew, strict=True):
        if unit.casefold() not in _MILLIVOLTS:
            raise InputError(
                f"{record.header}: {lead} is in {unit!r}, which is not a voltage. Choose an ECG lead with "
                "signal.leads, or give the lead's gain in mV."
            )
        traces.append(_Trace(signal, _MILLIVOLTS[unit.casefold()]))
        # A skewed lead ends some frames early. wfdb marks only one sample for each, and invents the rest.
        if skew:
            signal[-skew * record.per_frame(lead) :] = np.nan
    return traces


def resampled(signal: np.ndarray, rate: float, wanted: float) -> tuple[np.ndarray, float]:
    """The signal at the `wanted` rate, and what to multiply a sample's number by to find it there."""
    ratio = Fraction(wanted / rate).limit_denominator(2000)
    if ratio == 1:
        return signal, 1.0
    # The filter's ripple would turn a constant offset into a tone.
    offset = signal.mean(axis=0)
    return offset + resample_poly(signal - offset, *ratio.as_integer_ratio(), padtype="edge"), float(ratio)
