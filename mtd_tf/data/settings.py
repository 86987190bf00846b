"""The `data` section of a config."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from mtd_tf.core.section import Section

MAX_CLASSES = 2000

MAX_FILE_PIXELS = 50_000_000
"""The largest image file that is read, or accepted by an export."""
DateOrder = Literal["dmy", "mdy", "ymd"]


class DataSettings(Section):
    """Where the data comes from, and how it is split."""

    source: str = "digits"
    """A named set (digits, mnist, cifar10, kdd99, ethereum, mitdb, sms-spam, sst2, ...), tfds:NAME, or a path."""
    modality: str | None = None
    """image, signal, table or text. Unset: worked out from the data."""
    label: str | None = None
    """The column that holds the class. Unset: worked out from the names."""
    check_labels: bool = True
    """Refuse rare labels that look like slips, and join labels that differ only in how accents are encoded."""
    group: str | Literal[False] | None = None
    """A column, such as a customer's id, whose rows stay in one split. Unset: an id that repeats. false: none."""
    split: str | Literal[False] | None = None
    """A column that says train, validation or test. Unset: one that holds such words. false: none."""
    time: str | None = None
    """A column of dates or numbers: train on the earliest rows, and test on the latest."""
    test: str | None = None
    """A file or folder of your own test rows, in the form of the source."""
    protocol: Literal["realistic", "paper"] = "realistic"
    """With `paper`, rows are split at random as in the HybridMTD paper, even where that flatters a model."""
    test_share: float = Field(default=0.2, gt=0, lt=1)
    """Held out for the audit, unless the source has its own test split."""
    validation_share: float = Field(default=0.1, gt=0, lt=1)
    """Of the rest, held out for choosing checkpoints."""
    limit: int | None = Field(default=None, ge=10)
    """Train on at most this many rows."""
    classes: list[str] | None = Field(default=None, min_length=2, max_length=MAX_CLASSES)
    """The classes, in order. Any other label is an error. Unset: those that the data has."""
    partition: Literal["sample", "source"] | None = None
    """Give each member its own part of the data, by sample or by source, for a poisoning certificate."""
    partition_column: str | None = None
    """For `source`: the column, or .npz array, that names each row's source. For WFDB: patient or record."""
    partition_sources: list[str] | None = None
    """For `source`: these are dealt to the members in turn. Any other goes by a hash of its name."""

    @field_validator("group", "split", mode="before")
    @classmethod
    def _may_be_off(cls, value: Any) -> Any:
        if value is True:
            raise ValueError("must be a column's name, or false")
        return False if isinstance(value, str) and value.lower() in ("false", "no", "off", "none") else value

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.classes and len({name.casefold() for name in self.classes} - {""}) < len(self.classes):
            raise ValueError("classes holds a name twice, or an empty one")
        if (self.partition == "source") != (self.partition_column is not None):
            raise ValueError("partition: source and partition_column go together")
        if self.time and (self.test or self.split or self.group):
            raise ValueError("time decides the split alone, so it cannot go with test, split or group")
        if self.partition and self.time:
            raise ValueError("time cannot go with partition: one added row would move the boundary")
        if self.partition and self.limit:
            raise ValueError("limit cannot go with partition: one added row would change which are kept")
        return self
