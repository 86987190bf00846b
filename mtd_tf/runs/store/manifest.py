"""`manifest.json`: what a run folder holds. Replacing this one file commits every change to a run."""

from typing import Any, Literal, Self

from mtd_tf.core.section import Section

FORMAT = 3
DATA_COPY = "data-"
"""Starts the name under which a rotation keeps data from memory. A user's path is stored absolute."""
UNDEFENDED = -1
"""The slot of the undefended model."""
BACKBONE = -2
"""The slot of the network whose first layers the members share."""
EARLIER_VALUES: dict[str, Any] = {
    "data.group": False,
    "data.split": False,
    "data.check_labels": False,
    "pool.start": "fresh",
    "threat.max_columns": "all",
    "threat.benign_attacks": True,
    "signal.context": False,
    "table.spelling": "exact",
    "table.infinity": "refuse",
    "text.longest": 5,
    "text.leave_out_over": 20_000,
}
"""What a stored run did in place of a setting that is newer than it, by dotted key. Only settings whose default
would read, split or attack the data otherwise are listed."""


class MemberRecord(Section):
    serial: int
    """Counts up through the run's life, so the lowest is the oldest."""
    slot: int
    architecture: str
    file: str
    sha256: str
    history: list[dict[str, float]] = []
    seconds: float = 0.0
    came_hardened: bool = False
    """In the undefended model's slot: whether the user gave a `Hardened`, which no report may call undefended."""


class Pool(Section):
    """A set of members, and the data that they are judged on."""

    source: str
    """A named set, an absolute path, or a file in the run folder."""
    fingerprint: str
    members: list[MemberRecord] = []
    undefended: MemberRecord | None = None
    """The model that the pool is compared with, where no member can stand for it."""
    backbone: MemberRecord | None = None
    """Where there is one, the members' files hold only the layers after `pool.backbone`."""
    may_know_test_rows: bool = False
    """Whether members started from a network that was perhaps trained on them."""
    decision: dict[str, Any] | None = None
    """The threshold, flag and calibration that were fitted for these very members."""

    @property
    def records(self) -> list[MemberRecord]:
        return [*self.members, *filter(None, [self.undefended, self.backbone])]

    def with_record(self, record: MemberRecord) -> Self:
        if record.slot == UNDEFENDED:
            return self.with_values(undefended=record)
        if record.slot == BACKBONE:  # The members fit the old one only.
            return self.with_values(backbone=record, members=[], decision=None)
        members = [record, *(member for member in self.members if member.slot != record.slot)]
        return self.with_values(members=sorted(members, key=lambda member: member.slot), decision=None)

    def with_decision(self, decision: dict[str, Any] | None) -> Self:
        return self.with_values(decision=decision)


class Version(Section):
    """An export."""

    base: str
    """An absolute path, or a folder in the run folder."""
    number: int
    k: int
    pool: Pool
    state: Literal["published", "withdrawn", "barred"] = "published"
    served: dict[str, Any] = {}
    """See `Config.served`."""

    @property
    def overrides(self) -> dict[str, Any]:
        """The config values under which the run answers as this version does."""
        unset: dict[str, Any] = {"decision.false_alarms": None, "decision.review": None, "export.outputs": []}
        return {"pool.k": self.k, "pool.runoff": False, **unset, **self.served}


class Baseline(Section):
    """The validation figures that every rotation must keep up."""

    conditions: dict[str, Any]
    """The k, threat and audit settings that they were measured under."""
    figures: dict[str, float]


class Candidate(Section):
    """A rotation in progress."""

    serials: dict[int, int]
    """The slots that it replaces, with their new serials."""
    pool: Pool


class Manifest(Section):
    format: int = FORMAT
    classes: list[str]
    trained_with: dict[str, Any]
    networks: dict[str, str] = {}
    """The SHA-256 of each of the user's `.keras` files."""
    pool: Pool
    versions: list[Version] = []
    publishing: Version | None = None
    """Set just before an export is renamed into place, so that a crash there can be finished or undone."""
    standard: Baseline | None = None
    candidate: Candidate | None = None
    leaked: bool = False
    """The pool is known to an attacker, and has not yet been replaced."""
    unused: list[str] = []
    """Files that the run made and no longer needs. No others are ever deleted."""

    @property
    def pools(self) -> list[Pool]:
        others = (*self.versions, self.publishing, self.candidate)
        return [self.pool, *(entry.pool for entry in others if entry)]

    @property
    def files(self) -> set[str]:
        """The members, and the copies of a rotation's data, that some pool needs."""
        copies = {pool.source for pool in self.pools if pool.source.startswith(DATA_COPY)}
        return copies | {record.file for pool in self.pools for record in pool.records}


def earlier_settings(trained_with: dict[str, Any]) -> dict[str, Any]:
    """The earlier values of the settings that a run's record lacks, by dotted key."""

    def is_lacking(section: str, key: str) -> bool:
        return section in trained_with and key not in trained_with[section]

    earlier = {key: value for key, value in EARLIER_VALUES.items() if is_lacking(*key.split("."))}
    if is_lacking("threat", "max_columns"):  # The other kinds of edit came together with that key.
        earlier["threat.edits"] = ["swap", "character"]
    if is_lacking("table", "date_order"):  # Such a run's dates, counters and ids may now be typed otherwise.
        earlier["table.columns"] = trained_with["table"]["columns"]
    return earlier
