"""Writing an audit to disk."""

import io
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from mtd_tf.auditing.result import Report
from mtd_tf.auditing.task import AuditTask
from mtd_tf.core.files import write_atomically
from mtd_tf.data.arrays import packed
from mtd_tf.reports.page import framed_page, page
from mtd_tf.reports.saving import save_pair


def write_report(report: Report, folder: Path) -> None:
    save_pair(folder / "report", report.to_dict(), page(report))


def for_user(report: Report, task: AuditTask, folder: Path | None = None) -> Report:
    """`report` with its inputs in the form that the user's model takes, and ready to `save`."""
    write = partial(write_report, report)  # The page shows the inputs as the attacks saw them.
    return replace(
        report,
        x=task.subject.to_user(report.x),
        examples=task.subject.to_user(report.examples),
        folder=folder,
        _write=write,
        _draw=partial(framed_page, report),
    )


def write_examples(report: Report, path: Path) -> None:
    content = io.BytesIO()
    np.savez_compressed(
        content, x=packed(report.x), y=report.y, x_adv=packed(report.examples), chance=report.chances
    )
    write_atomically(path, content.getvalue())
