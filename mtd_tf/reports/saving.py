"""Saving a result as a JSON file and a page that belong together."""

import json
from pathlib import Path
from typing import Any

from mtd_tf.core.errors import InputError
from mtd_tf.core.files import json_text, locked_folder, staged

_IN_EVERY_PAGE = b"content=\"default-src 'none'; img-src data:; style-src 'unsafe-inline'\">\n<title>"
_JSON_START = b'{\n "format": '
AUDIT = "audit"


def save_pair(stem: Path, figures: dict[str, Any], page: str) -> None:
    """Writes `<stem>.json` and `<stem>.html`. If it fails, no page is left beside another result's JSON."""
    data, html = stem.with_suffix(".json"), stem.with_suffix(".html")
    with locked_folder(stem.parent):
        check_replaceable(stem, _kind(figures))
        with staged(data, json_text(figures)) as commit_data, staged(html, page) as commit_page:
            html.unlink(missing_ok=True)
            commit_data()
            commit_page()


def check_replaceable(stem: Path, kind: str = AUDIT) -> None:
    """Refuses to overwrite anything but an earlier result of this `kind`: an audit, "poisoning", or a paper."""
    data, html = stem.with_suffix(".json"), stem.with_suffix(".html")
    if data.exists() and not _is_result(data.read_bytes(), kind):
        other = data
    elif html.exists() and _IN_EVERY_PAGE not in html.read_bytes():
        other = html
    else:
        return
    raise InputError(
        f"{other} is not an earlier {kind} report of mtd-tf, so it is not overwritten. "
        "Move it, or choose another folder with --out."
    )


def _is_result(content: bytes, kind: str) -> bool:
    try:
        figures = json.loads(content)
    except ValueError:
        return content.startswith(_JSON_START)  # One of ours that was cut short.
    return isinstance(figures, dict) and "format" in figures and _kind(figures) == kind


def _kind(figures: dict[str, Any]) -> str:
    if "worst_case_accuracy" in figures:
        return AUDIT
    return "poisoning" if "training_rows" in figures else str(figures.get("paper"))
