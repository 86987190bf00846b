"""Cuts WFDB records into inputs, one for each beat."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError
from mtd_tf.core.progress import log
from mtd_tf.data.rows import Rows
from mtd_tf.modalities.signal.ecg import strips
from mtd_tf.modalities.signal.ecg.context import Layout
from mtd_tf.modalities.signal.ecg.records import LEAD_II, Record, find_records, read_leads
from mtd_tf.modalities.signal.settings import MAX_CUT_VALUES, RATES, WINDOW_SECONDS, SignalSettings

RecordLeads = tuple[Record, Sequence[str]]

_FASTEST_CONTEXT_RATE = 1000.0
_STRETCHES = 10
_VALUES_AT_ONCE = 8_000_000
_IDS = ["record", "sample"]
# A comment such as "patient 12", or the line that MIT-BIH's two records of one man, 201 and 202, share.
_PATIENT = r"(?i)^(?:patient|subject)\W*(?:id\W*)?(\S*\d\S*)|^68 M 1960 2851 x1$"


@dataclass(frozen=True)
class _Beats:
    """All the beats of a record."""

    strip: strips.Strip
    table: pd.DataFrame
    """For each beat: record, header, patient, sample at the leads' own rate, and label."""


def read_records(path: Path, settings: SignalSettings, *, labelled: bool) -> Rows:
    rows = cut_records(*_chosen(path, settings, labelled), labelled=labelled)
    return _splittable(rows) if labelled else rows


def record_chunks(path: Path, settings: SignalSettings) -> Iterator[Rows]:
    """The rows of `read_records` without labels, with one record's signal and a few of its windows in memory."""
    chosen, settings, annotator = _chosen(path, settings, labelled=False)
    assert settings.shape is not None
    has_beats, at_once = False, max(1, _VALUES_AT_ONCE // math.prod(settings.shape))
    for record, leads in chosen:
        beats = _beats_of(record, leads, settings, annotator, labelled=False)
        for batch in inputs.batches(len(beats.table), at_once):
            has_beats = True
            x = beats.strip.inputs(settings, batch, for_threat=False)
            yield Rows(x, settings, ids=beats.table[_IDS].iloc[batch])
    if not has_beats:
        raise _no_beats(chosen)


def _no_beats(records: Sequence[RecordLeads]) -> InputError:
    return InputError(f"Found no beats in {_names([record for record, _ in records])}.")


def _chosen(
    path: Path, settings: SignalSettings, labelled: bool
) -> tuple[list[RecordLeads], SignalSettings, str | None]:
    """The records to read, the filled-in settings and the annotator."""
    records = find_records(path)
    annotator = settings.annotator or strips.choose_annotator(records)
    if labelled:
        records = _annotated(records, annotator, path)
    settings = filled_in(settings, records)
    assert settings.leads is not None
    if lacking := [record for record in records if not record.has(settings.leads)]:
        leads = " and ".join(settings.leads)
        if not labelled or len(lacking) == len(records):
            others = ", ".join(lacking[0].leads) or "no signal"
            raise InputError(
                f"{lacking[0].header} does not have {leads}. It has: {others}. "
                "Leave it out, or train on a lead that it has, with signal.leads."
            )
        log.warning("Left out %d records that do not have %s: %s", len(lacking), leads, _names(lacking))
    return [(record, settings.leads) for record in records if record.has(settings.leads)], settings, annotator


def _names(records: Sequence[Record]) -> str:
    return ", ".join(record.name for record in records[:8]) + (", ..." if len(records) > 8 else "")


def _annotated(records: list[Record], annotator: str | None, path: Path) -> list[Record]:
    bare = [record for record in records if annotator is None or not record.file(annotator).is_file()]
    if len(bare) == len(records):
        raise InputError(
            f"{path} has no annotation files, such as {records[0].file(annotator or 'atr').name}, so its "
            "beats have no labels. Add them, or name their extension with signal.annotator."
        )
    if bare:
        log.warning("Left out %d records that have no .%s file: %s", len(bare), annotator, _names(bare))
    return [record for record in records if record not in bare]


def filled_in(settings: SignalSettings, records: Sequence[Record]) -> SignalSettings:
    """The settings with the rate, leads and shape that suit the records, wherever those were unset."""
    if settings.shape and not settings.ecg and not settings.rate:
        log.warning(
            "signal.rate is unset, so the window is cut at the records' own rate. Check that it fits."
        )
    context = settings.shape is None if settings.context is None else settings.context
    leads = settings.leads or _usual_leads(records, 1 if context else math.prod((settings.shape or ())[1:]))
    holders = [record for record in records if record.has(leads)] or records
    rate = settings.rate or Counter(record.rate(leads) for record in holders).most_common(1)[0][0]
    if not RATES[0] <= rate <= RATES[1]:
        raise InputError(
            f"The records have {rate:g} samples a second. An ECG needs {RATES[0]} to {RATES[1]:,}."
        )
    shape = settings.shape or (round(WINDOW_SECONDS * rate), len(leads))
    if context:
        rate = settings.rate or min(rate, _FASTEST_CONTEXT_RATE)
        shape = Layout(rate, len(leads)).shape
    elif math.prod(shape[1:]) != len(leads):
        raise InputError(
            f"Inputs of shape {shape} need {math.prod(shape[1:])} leads, last in the shape. "
            f"The leads are: {', '.join(leads)}. Set signal.leads or signal.shape to match."
        )
    found = {"ecg": True, "context": context, "rate": rate, "leads": leads, "shape": shape}
    return settings.model_copy(update=found)


def _usual_leads(records: Sequence[Record], wanted: int) -> list[str]:
    names = dict.fromkeys(lead for record in records for lead in record.leads)
    if not names:
        raise InputError(f"{records[0].header} lists no signal.")
    holders = {name: sum(record.has([name]) for record in records) for name in names}

    def merit(name: str) -> tuple[bool, int]:
        return name.casefold() in LEAD_II and 2 * holders[name] >= len(records), holders[name]

    # A model that takes several leads was most likely trained on them in the records' own order.
    return [max(names, key=merit)] if wanted == 1 else records[0].leads[:wanted]


def cut_records(
    records: Sequence[RecordLeads], settings: SignalSettings, annotator: str | None, *, labelled: bool
) -> Rows:
    """A row for each beat of each record, from the given leads. `settings` are filled in."""
    assert settings.shape is not None
    found, values = [], 0
    for record, leads in records:
        found.append(_beats_of(record, leads, settings, annotator, labelled))
        values += len(found[-1].table) * math.prod(settings.shape)
        if values > MAX_CUT_VALUES:
            raise InputError(
                f"The windows up to {record.header} take more than {4 * MAX_CUT_VALUES / 1e9:g} GB. "
                "Give fewer records at once, or train with a lower signal.rate."
            )
    # A beat that is not trained on is still the context of others.
    kept = [~(beats.strip.is_spoilt & labelled) for beats in found]
    tables = [beats.table[is_kept] for beats, is_kept in zip(found, kept, strict=True)]
    table = pd.concat(tables, ignore_index=True)
    if table.empty:
        raise _no_beats(records)
    x = np.empty((len(table), *settings.shape), np.float32)
    pieces = np.split(x, np.cumsum([is_kept.sum() for is_kept in kept])[:-1])
    for piece, beats, is_kept in zip(pieces, found, kept, strict=True):
        piece[:] = beats.strip.inputs(settings)[is_kept]
    labels = table["label"].to_numpy(object) if labelled else None
    ids, details, groups = table[_IDS], table[["record", "patient"]], table["patient"].to_numpy()
    origins = np.asarray(table[["header", "sample"]].to_records(index=False))
    return Rows(x, settings, labels, groups=groups, ids=ids, details=details, origins=origins)


def _beats_of(
    record: Record, leads: Sequence[str], settings: SignalSettings, annotator: str | None, labelled: bool
) -> _Beats:
    assert settings.rate is not None
    signal, invalid = read_leads(record, leads)
    rate = record.rate(leads)
    samples, symbols = np.zeros(0, int), None
    if annotator is not None and record.file(annotator).is_file():
        samples, symbols = strips.annotated_beats(record, annotator, rate)
    if symbols is None or not (labelled or len(samples)):  # Some files mark only rhythms.
        samples, symbols = strips.detected_beats(signal[:, 0], rate), None
        message = "Record %s has no annotations of beats. Found %d beats in %s."
        log.info(message, record.name, len(samples), leads[0])
    if not len(samples):
        log.warning("Record %s has no beats", record.name)
    labels = None if symbols is None else [strips.class_name(symbol, settings.classes) for symbol in symbols]
    source = {"record": record.name, "header": record.header, "patient": patient_of(record, settings.patient)}
    table = pd.DataFrame({"sample": samples, "label": labels, **source})

    inside = (samples >= 0) & (samples < len(signal))
    if rate > record.frame_rate and (~inside).sum() > max(1, len(samples) // 10):
        raise InputError(
            f"{(~inside).sum()} of {len(samples)} beats are marked past the end of {record.header}. Its annotations "
            f"may count samples in place of frames. If so, write them with their rate, as in wfdb.wrann(fs={rate:g})."
        )
    if not inside.all():
        log.warning("Left out %d beats marked past the end of record %s", (~inside).sum(), record.name)
        table = table[inside]
    strip = strips.Strip.of(signal, invalid, table["sample"].to_numpy(), rate, settings.rate)
    spoilt = strip.is_spoilt
    if spoilt.any() and labelled:
        log.warning("Left out %d beats of record %s that have invalid samples", spoilt.sum(), record.name)
    elif spoilt.any():
        log.warning(
            f"{spoilt.sum()} beats of record {record.name} have invalid samples, so their labels are guesses. "
            f"The first is at sample {table['sample'][spoilt].iloc[0]}."
        )
    return _Beats(strip, table)


def patient_of(record: Record, pattern: str | None) -> str:
    """What the pattern, or its first group, matches. A record that it does not match is its own patient."""
    texts = [record.name, *record.comments] if pattern else record.comments
    for text in texts:
        if match := re.search(pattern or _PATIENT, text):
            return f"patient {next(filter(None, match.groups()), match[0])}"
    return f"record {record.name}"


def _splittable(rows: Rows) -> Rows:
    """With too few patients for three splits, stretches of time are kept apart instead."""
    assert rows.ids is not None and rows.labels is not None and rows.groups is not None
    # Groups are held out among those of the same middle class, and one of each stays for training.
    middles = pd.Series(pd.factorize(rows.labels, sort=True)[0]).groupby(rows.groups).median().round()
    if len(middles) - middles.nunique() >= 2:
        return rows
    log.warning(
        "Too few patients (%d) to keep some out of training. If a pool is trained on these records, its "
        "figures hold for these patients only, and will be lower for new ones.",
        len(middles),
    )
    by_record = rows.ids.groupby("record")["sample"]
    stretch = by_record.cumcount() * _STRETCHES // by_record.transform("size")
    return replace(rows, groups=(rows.ids["record"] + " " + stretch.astype(str)).to_numpy())
