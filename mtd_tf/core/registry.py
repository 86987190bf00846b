"""Things that are found by name, and that other packages can add to."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from importlib.metadata import entry_points
from typing import Generic, TypeVar

from mtd_tf.core.errors import InputError, suggest

Entry = TypeVar("Entry")


class Registry(Mapping[str, Entry], Generic[Entry]):
    """The built-in entries, then those of installed packages, then those added at run time.

    Args:
        kind: What an entry is called in errors.
        group: The entry-point group. Each entry point is the entry itself, which has a `name`.
        built_in: The entries that this package brings.
    """

    def __init__(self, kind: str, group: str, *built_in: Entry) -> None:
        self._kind, self._group, self._built_in = kind, group, built_in

    @cached_property
    def _entries(self) -> dict[str, Entry]:
        entries: dict[str, Entry] = {}
        for entry in (*self._built_in, *(point.load() for point in entry_points(group=self._group))):
            self._add(entries, entry)
        return entries

    def _add(self, entries: dict[str, Entry], entry: Entry) -> None:
        name = entry.name  # type: ignore[attr-defined]
        if entries.setdefault(name, entry) is not entry:
            raise InputError(f"There is already a {self._kind} named {name!r}. Give yours another name.")

    def register(self, entry: Entry) -> Entry:
        """Adds an entry, and gives it back, so that this works as a class decorator."""
        self._add(self._entries, entry)
        return entry

    def named(self, name: str) -> Entry:
        if name not in self:
            raise InputError(f"Unknown {self._kind} {name!r}. {suggest(name, self)}")
        return self[name]

    def __getitem__(self, name: str) -> Entry:
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)
