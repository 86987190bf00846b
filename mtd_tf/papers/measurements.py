"""Measurements of one pool, a cell of a paper's table each, cached in its run folder so that work resumes."""

import json
from collections.abc import Callable
from typing import Any

from mtd_tf.core.files import json_text, read_json, write_atomically
from mtd_tf.core.progress import log
from mtd_tf.runs.store.folder import RunFolder

_FILE = "reproduction.json"


def _stored(folder: RunFolder) -> dict[str, Any]:
    """The stored measurements, or none if the members have changed since or the file is damaged."""
    members = [record.sha256 for record in folder.manifest().pool.records]
    path = folder.path / _FILE
    stored = read_json(path) or {}
    return stored if stored.get("members") == members else {"members": members, "cells": {}, "conditions": {}}


def measured(folder: RunFolder) -> dict[str, Any]:
    """The cells that were measured under the same conditions as the last "setup" cell."""
    if not folder.exists():
        return {}
    stored = _stored(folder)
    latest = stored["conditions"].get("setup")
    return {name: cell for name, cell in stored["cells"].items() if stored["conditions"][name] == latest}


def measure_once(folder: RunFolder, name: str, conditions: Any, measure: Callable[[], Any]) -> None:
    """Measures a cell, unless it was measured under the same conditions. The caller holds the folder's lock."""
    stored, conditions = _stored(folder), json.loads(json.dumps(conditions))
    if stored["conditions"].get(name) != conditions:
        log.info("Measuring %s on %s", name, folder.path.name)
        stored["cells"][name], stored["conditions"][name] = measure(), conditions
        write_atomically(folder.path / _FILE, json_text(stored))
