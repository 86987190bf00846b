"""`manifest.json`: what a run folder holds. Replacing this one file commits every change to a run."""

from __future__ import annotations

from typing import Any

from mtd_tf.section import Section

FORMAT = 1


class MemberRecord(Section):
    serial: int
    """Counts up through the run's life, so the lowest is the oldest."""
    slot: int
    architecture: str
    file: str
    sha256: str
    history: list[dict[str, float]] = []
    seconds: float = 0.0


class Pool(Section):
    """A set of members, and the data that they are judged on."""

    source: str
    """A named set, an absolute path, or a file in the run folder."""
    fingerprint: str
    members: list[MemberRecord] = []

    def with_member(self, record: MemberRecord) -> Pool:
        others = [member for member in self.members if member.slot != record.slot]
        return self.model_copy(update={"members": sorted([*others, record], key=lambda member: member.slot)})


class Version(Section):
    """A published export."""

    base: str
    """An absolute path, or a folder in the run folder."""
    number: int
    k: int
    pool: Pool


class Manifest(Section):
    format: int = FORMAT
    classes: list[str]
    trained_with: dict[str, Any]
    networks: dict[str, str] = {}
    """The SHA-256 of each of the user's own `.keras` files."""
    pool: Pool
    baseline: MemberRecord | None = None
    """The undefended model, where no member is one."""
    versions: list[Version] = []
