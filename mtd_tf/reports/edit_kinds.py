"""The worst case under each kind of edit to a text, as a table."""

from mtd_tf.auditing.result import Report
from mtd_tf.reports.blocks import percent


def edit_table(report: Report) -> list[list[str]]:
    """The header and the rows; nothing for other data than text."""
    if not report.by_edit:
        return []
    has_rate = any(row["detection_rate"] is not None for row in report.by_edit.values())
    rates = report.detection if has_rate else None
    clean = (
        report.clean_accuracy,
        report.metrics["clean"]["macro_recall"],
        rates and rates["clean_detection_rate"],
    )
    worst = (report.worst_case_accuracy, report.figure("macro-recall"), rates and rates["detection_rate"])
    rows = [
        ("none", clean, True),
        *(
            (kind, (row["accuracy"], row["macro_recall"], row["detection_rate"]), row["exact"])
            for kind, row in report.by_edit.items()
        ),
        *[("all together", worst, report.exhaustive)] * (len(report.by_edit) > 1),
    ]
    shown = 3 if rates else 2
    header = ["Kind of edit", *("accuracy", "macro-recall", "detected")[:shown], "figure"]
    return [
        header,
        *([kind, *map(percent, own[:shown]), "exact" if exact else "at most"] for kind, own, exact in rows),
    ]
