"""Every general section of a report. Another package adds one with the entry point `mtd_tf.sections`."""

from dataclasses import fields

from mtd_tf.auditing.detection import DetectionSection, ThresholdSection
from mtd_tf.auditing.poisoning import CertificateSection
from mtd_tf.auditing.report import Report
from mtd_tf.auditing.sections.attacks import Attackers, AttackList, UnboundedAttacks
from mtd_tf.auditing.sections.callers import Callers
from mtd_tf.auditing.sections.classes import Classes, Examples
from mtd_tf.auditing.sections.comparisons import Comparisons, TransferSection
from mtd_tf.auditing.sections.next_step import NextStep
from mtd_tf.auditing.sections.overview import Overview, ProofSection
from mtd_tf.auditing.sections.review import ReviewSection
from mtd_tf.auditing.sections.training import BackboneSection, HeldOutSection, Training
from mtd_tf.core.errors import InputError
from mtd_tf.core.registry import Registry
from mtd_tf.measuring.section import ReportSection
from mtd_tf.modalities.modality import Modality

_BUILT_IN = (
    Overview,
    NextStep,
    ProofSection,
    HeldOutSection,
    BackboneSection,
    UnboundedAttacks,
    ThresholdSection,
    DetectionSection,
    ReviewSection,
    Comparisons,
    Callers,
    Attackers,
    CertificateSection,
    Examples,
    AttackList,
    Classes,
    TransferSection,
    Training,
)
SECTIONS = Registry[type[ReportSection]]("report section", "mtd_tf.sections", *_BUILT_IN)
_TAKEN = {"format", *(entry.name for entry in fields(Report))} - {section.name for section in _BUILT_IN}


def register_section(section: type[ReportSection]) -> type[ReportSection]:
    """Adds a section to every audit in this process. A package does the same with the entry point `mtd_tf.sections`.

    Args:
        section: A subclass of `mtd_tf.measuring.section.ReportSection`. Its `name` becomes a key of `report.json`
            and of `report.sections`. It may `attack`, `measure`, and give `sentences` and `blocks`.

    Example:

    >>> from mtd_tf.measuring.section import ReportSection
    >>> @mtd_tf.register_section
    ... class Survivors(ReportSection):
    ...     name = "survivors"
    ...
    ...     def measure(self, audit):
    ...         return int((audit.board.best.chance == 1).sum())
    ...
    ...     def sentences(self, report):
    ...         return [f"{report.sections['survivors']} inputs are always answered right."]
    """
    _check_name(section, _TAKEN)
    return SECTIONS.register(section)


def sections_for(modality: Modality) -> list[ReportSection]:
    """Gives the sections of an audit, in order. Among those of one place, the modality's come first."""
    auditing = modality.auditing
    for section in SECTIONS.values():
        _check_name(section, _TAKEN | {other.name for other in auditing.sections})
    kinds = sorted([*auditing.sections, *SECTIONS.values()], key=lambda kind: kind.place)
    return [kind(auditing) for kind in kinds]


def _check_name(section: type[ReportSection], taken: set[str]) -> None:
    if section.name in taken:
        raise InputError(
            f"A report already has a key named {section.name!r}. Give your section another name."
        )
