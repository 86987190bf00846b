"""What `make docs` adds to the pages: the tables of settings, and examples that mkdocstrings can read."""

import json
import re
from collections.abc import Iterator
from html import escape
from textwrap import indent
from typing import Any, get_args

import griffe
from pydantic import BaseModel

from mtd_tf.runs.config.sections import Config


class Examples(griffe.Extension):
    """Our docstrings end in an unindented example, which griffe would take for a quotation."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring and (found := re.search(r"^Example(.*):\n\n(?=>>>)", obj.docstring.value, re.M)):
            text = obj.docstring.value
            remark = f"Example{found[1]}:\n\n" if found[1] else ""
            example = indent(remark + text[found.end() :], "    ")
            obj.docstring.value = f"{text[: found.start()]}Examples:\n{example}"


def _sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    for part in get_args(annotation):
        if isinstance(part, type) and issubclass(part, BaseModel):
            yield part
        yield from _sections_in(part)


def _cell(text: str) -> str:
    """Plain text or code, on one line of a table."""
    pieces = " ".join(text.split()).split("`")
    pieces[::2] = (
        escape(piece, quote=False).replace("|", r"\|").replace("*", r"\*") for piece in pieces[::2]
    )
    return "`".join(pieces)


def settings(section: type[BaseModel] = Config, prefix: str = "") -> Iterator[str]:
    """The lines of a table of the section's keys, and then those of each section inside it."""
    yield from ("| Key | Default | Meaning |", "| --- | --- | --- |")
    inner = {}
    for name, field in section.model_fields.items():
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        if isinstance(default, BaseModel):
            inner[prefix + name] = type(default)
            continue
        shown = "required" if field.is_required() else "unset"
        if default is not None:
            shown = f"`{json.dumps(default, ensure_ascii=False)}`"
        yield f"| `{prefix}{name}` | {shown} | {_cell(field.description or '')} |"
        for entry in _sections_in(field.annotation):
            inner[f"{prefix}{name}" + (".NAME" if "dict[" in str(field.annotation) else "")] = entry
    for key, kind in inner.items():
        yield from ("", f"{'###' if prefix else '##'} `{key}`", "", _cell(kind.__doc__ or ""), "")
        yield from settings(kind, f"{key}.")


def on_page_markdown(markdown: str, **_: Any) -> str:
    return re.sub(r"<!-- settings.*-->", lambda _: "\n".join(settings()), markdown)
