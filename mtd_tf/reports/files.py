"""Writing an audit to disk."""

import io
from pathlib import Path

import numpy as np

from mtd_tf.auditing.result import Report
from mtd_tf.core.files import write_atomically
from mtd_tf.data.arrays import packed
from mtd_tf.reports.page import page
from mtd_tf.reports.saving import save_pair


def write_report(report: Report, folder: Path) -> None:
    save_pair(folder / "report", report.to_dict(), page(report))


def write_examples(report: Report, path: Path) -> None:
    content = io.BytesIO()
    np.savez_compressed(
        content, x=packed(report.x), y=report.y, x_adv=packed(report.examples), chance=report.chances
    )
    write_atomically(path, content.getvalue())
