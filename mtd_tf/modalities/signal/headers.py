"""WFDB headers as people save them. Versions of wfdb differ in what they refuse or misread, so it gets a plain copy."""

import codecs
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from mtd_tf.core.errors import InputError

_RECORD_LINE = re.compile(
    r"[^\s/]+(?P<segments>/\d+)?\s+(?P<signals>\d+)"
    r"(?:\s+(?P<rate>\+?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)(?:/\S*)?(?:\s+(?P<frames>\d+)(?:\.0*)?(?:\s.*)?)?)?",
    re.IGNORECASE,
)
_MICROVOLTS = re.compile("/[\u00b5\u03bc](?=[Vv])")
_USUAL_RATE = 250
_NO_FILE = "~"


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
    lines = [
        line.strip() for line in re.split("[\r\n]", re.sub("[\ufeff\0\x1a]", "", text).replace("\xa0", " "))
    ]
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
