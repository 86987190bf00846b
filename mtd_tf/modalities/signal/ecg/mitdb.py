"""The MIT-BIH Arrhythmia Database (Moody and Mark), from PhysioNet."""

from dataclasses import replace
from pathlib import Path

import wfdb
from filelock import FileLock

from mtd_tf.core.errors import InputError
from mtd_tf.core.progress import log
from mtd_tf.data.folders import VARIABLE, cache_folder, downloading, local_copy
from mtd_tf.data.rows import Rows
from mtd_tf.data.settings import DataSettings
from mtd_tf.modalities.modality import Modality
from mtd_tf.modalities.signal.ecg.reader import cut_records, filled_in
from mtd_tf.modalities.signal.ecg.records import Record, open_record

# De Chazal, O'Dwyer and Reilly's division of the records that have no paced beats.
# fmt: off
DS1 = (101, 106, 108, 109, 112, 114, 115, 116, 118, 119, 122, 124,
       201, 203, 205, 207, 208, 209, 215, 220, 223, 230)
DS2 = (100, 103, 105, 111, 113, 117, 121, 123,
       200, 202, 210, 212, 213, 214, 219, 221, 222, 228, 231, 232, 233, 234)
# fmt: on
PACED = (102, 104, 107, 217)
RECORDS = tuple(sorted(DS1 + DS2 + PACED))

# Whole patients, with about a quarter of DS1's S and V beats. Training keeps 209 and 208, which hold most of
# the other S beats and nearly all F beats. 201 is the same man as DS2's 202, so no member may train on it.
VALIDATION = (116, 124, 201, 223)
# Members that compare a beat with the usual one need 124 and 223, whose V beats differ little from it.
CONTEXT_VALIDATION = (116, 201)
_PAGE = "https://physionet.org/content/mitdb/1.0.0/"


def load(settings: DataSettings, modality: Modality) -> Rows:
    is_paper = settings.protocol == "paper"
    folder, numbers = _folder(), RECORDS if is_paper else sorted(DS1 + DS2)
    records = [open_record(folder / f"{number}.hea") for number in numbers]
    classes = modality.settings.classes or ("symbols" if is_paper else "aami")
    context = modality.settings.context or (False if is_paper else modality.settings.context)
    signal = filled_in(modality.settings.model_copy(update={"classes": classes, "context": context}), records)
    assert signal.leads is not None
    chosen = [(record, leads) for record in records if (leads := _leads_of(record, signal.leads))]
    if not chosen:
        raise InputError(f"No record of mitdb has {' and '.join(signal.leads)}. Most have MLII and V1.")
    if len(chosen) < len(records):
        log.warning("Left out %d records that lack one of signal.leads", len(records) - len(chosen))
    rows = cut_records(chosen, signal, "atr", labelled=True)
    assert rows.ids is not None
    validation = CONTEXT_VALIDATION if signal.context else VALIDATION
    parts = dict.fromkeys(DS1, "train") | dict.fromkeys(validation, "validation") | dict.fromkeys(DS2, "test")
    return rows if is_paper else replace(rows, part=rows.ids["record"].astype(int).map(parts).to_numpy())


def _leads_of(record: Record, leads: list[str]) -> list[str] | None:
    if record.has(leads):
        return leads
    # Surgical dressings kept lead II off two paced patients, 102 and 104, who have V5 in its place.
    return ["V5"] if leads == ["MLII"] else None


def _missing(folder: Path) -> list[str]:
    names = (f"{number}.{extension}" for number in RECORDS for extension in ("hea", "dat", "atr"))
    return [name for name in names if not (folder / name).is_file()]


def _folder() -> Path:
    if (folder := local_copy("mitdb")) is not None:
        if missing := _missing(folder):
            raise InputError(
                f"{folder} lacks {len(missing)} files of the database, such as {missing[0]}. Get them from "
                f"{_PAGE}, or use the folder as it is with --data."
            )
        return folder
    folder = cache_folder("mitdb")
    # A download that was stopped leaves short files, which wfdb completes when it is run again.
    done = folder / "complete"
    with FileLock(folder / "download.lock"):
        if not done.exists() or _missing(folder):
            log.info("Downloading mitdb from PhysioNet, about 100 MB. This is done once.")
            advice = f"Check the network, or put the files of {_PAGE} in ${VARIABLE}/mitdb/."
            with downloading(f"Could not download mitdb ({{}}). {advice}"):
                wfdb.dl_database("mitdb", str(folder), annotators=["atr"])
            done.touch()
    return folder
