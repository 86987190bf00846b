"""Where named data sets and downloads are kept, and what the names in a folder say about its splits and files."""

import io
import os
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path, PurePath

from mtd_tf.core.errors import InputError
from mtd_tf.data.sheets import name_words

VARIABLE = "MTD_TF_DATA"
_SPLIT_WORDS = {
    "train": "train(?:ing)?",
    "validation": "val|valid|validation|validate|validating|dev",
    "test": "test(?:ing)?|holdout|eval|evaluation",
}
_FILLER = r"(?:(?:data|sub)?set|data|split|images?|imgs?|photos?|files|folder|dir|\d)*"
_DATA_FILES = ".csv .tsv .xlsx .jsonl .parquet .npz .zip .gz"
_ADVICE = {
    ".wav .flac .mp3 .ogg .m4a .aac .aif .aiff .opus .wma": (
        "Sound files are not supported. Cut them into windows of one length, and give those in a .npz file."
    ),
    ".edf .bdf .mat .h5 .hdf5 .npy": "Give the arrays in one .npz file, as x and y.",
    _DATA_FILES: "Give the path of one such file, not of its folder.",
    ".txt .eml .md .html .json .pdf .doc .docx": "Give texts as one CSV file, with a row for each.",
    ".hea .dat .atr": "WFDB records must lie directly in the folder that you give, each with its .hea file.",
    ".heic .heif .avif .dcm .nii .svg .psd .raw .dng .cr2 .nef .jp2": (
        "That image format is not supported. Convert them to PNG or JPEG."
    ),
    ".mp4 .avi .mov .mkv .webm": "Videos are not supported. Save their frames as PNG or JPEG.",
}


def local_copy(name: str) -> Path | None:
    """`$MTD_TF_DATA/name`, if it exists."""
    root = os.environ.get(VARIABLE)
    path = Path(root).expanduser() / name if root else None
    return path if path is not None and path.exists() else None


def cache_folder(name: str) -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mtd-tf" / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def downloading(failure: str) -> Iterator[None]:
    """Silences a library's download. If that fails, `failure` is the message, with the error's type for `{}`."""
    try:
        with redirect_stdout(io.StringIO()):
            yield
    except Exception as error:  # Keras, tfds and wfdb raise a bare Exception, or whatever the network does.
        raise InputError(failure.format(type(error).__name__)) from error


def split_named(folder: str) -> str | None:
    """The split that a folder's name holds, as `training_set`, `TestData`, `seg_train` and `val2017` do."""
    words = name_words(folder)
    found = [
        part
        for part, spellings in _SPLIT_WORDS.items()
        if any(re.fullmatch(f"{_FILLER}(?:{spellings}){_FILLER}", word) for word in words)
    ]
    return found[0] if len(found) == 1 else None


def _flags_for_splits(folder: Path) -> str | None:
    """What to type for a folder that holds one file of training rows and one of test rows."""
    files = [file for file in folder.glob("[!.]*") if file.suffix.lower() in _DATA_FILES.split()]
    train, validation, test = (
        [file for file in files if split_named(file.stem) == part] for part in _SPLIT_WORDS
    )
    if len(train) != 1 or len(test) != 1:
        return None
    train_path, test_path = shlex.quote(str(train[0])), shlex.quote(str(test[0]))
    advice = (
        f"Name the files.\n  To train: --data {train_path} --test-data {test_path}\n"
        f"  To audit a model: --data {test_path}"
    )
    if validation:
        advice += f"\nValidation rows are drawn from {train[0].name}, so {validation[0].name} is not needed."
    return advice


def unreadable_files(path: Path, names: Iterable[str], wanted: str) -> str:
    """An error message for a folder that holds the files `names`, where `wanted` ones were expected."""
    kinds = Counter(PurePath(name).suffix.lower() for name in names).most_common(3)
    if not kinds:
        return f"{path} is empty. Give {wanted}."
    held = ", ".join(
        f"{count:,} {suffix or 'extensionless'} file{'s' * (count > 1)}" for suffix, count in kinds
    )
    if flags := _flags_for_splits(path):
        return f"{path} holds {held}. {flags}"
    advice = (text for suffixes, text in _ADVICE.items() if kinds[0][0] in suffixes.split())
    return f"{path} holds {held}. {next(advice, f'That kind of file is not supported. Give {wanted}.')}"
