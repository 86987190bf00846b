"""A report as its user gets it: with inputs in their own form, and the folder that it went to."""

from dataclasses import dataclass, field, fields
from pathlib import Path

from mtd_tf.auditing.result import Report
from mtd_tf.auditing.task import AuditTask


@dataclass(frozen=True, repr=False, kw_only=True)
class OwnReport(Report):
    """A `Report` whose `x` and `examples` can be given to the user's model as they are."""

    audited: Report = field(repr=False)
    """The same report, with inputs as the attacks saw them. The page is drawn from it."""
    folder: Path | None = field(default=None, repr=False)
    """Where `evaluate` wrote it."""

    def save(self, folder: str | Path) -> None:
        self.audited.save(folder)


def in_own_form(report: Report, task: AuditTask, folder: Path | None = None) -> OwnReport:
    values = {entry.name: getattr(report, entry.name) for entry in fields(Report)}
    if task.own_form is not None:
        values |= {"x": task.own_form(report.x), "examples": task.own_form(report.examples)}
    return OwnReport(**values, audited=report, folder=folder)
