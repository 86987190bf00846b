"""Writing an audit to disk."""

from __future__ import annotations

import io
import json
from pathlib import Path

import numpy as np

from mtd_tf.auditing.result import Report
from mtd_tf.datasets.arrays import packed
from mtd_tf.files import write_atomically
from mtd_tf.reports.page import page


def write_report(report: Report, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / "report.json", json.dumps(report.to_dict(), indent=1, allow_nan=False))
    write_atomically(folder / "report.html", page(report))


def write_examples(report: Report, path: Path) -> None:
    content = io.BytesIO()
    np.savez_compressed(
        content, x=packed(report.x), y=report.y, x_adv=packed(report.examples), chance=report.chances
    )
    write_atomically(path, content.getvalue())
