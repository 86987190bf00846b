from dataclasses import replace

import pytest


@pytest.fixture
def quickly(monkeypatch):
    """For tests of a rotation's bookkeeping, the audit gives way to a single attack."""
    from mtd_tf.attacks.catalog import Noise
    from mtd_tf.runs.commands import rotate as rotating

    audit = rotating.run_audit
    monkeypatch.setattr(rotating, "run_audit", lambda task: replace(audit(task, [Noise()]), doubts=[]))
    monkeypatch.setattr(rotating, "rotation_effect", lambda *_: {})
    monkeypatch.setattr("mtd_tf.runs.store.ownership._SECONDS_TO_SWITCH", 0)


@pytest.fixture
def empty_exports(monkeypatch):
    """For tests of who may publish where, a version holds its class names and no graph."""
    import json

    from mtd_tf.core.saved_models import CLASSES_FILE
    from mtd_tf.serving import export

    def write(model, signatures, names, specimen, path, outputs):
        (path / "assets.extra").mkdir()
        (path / CLASSES_FILE).write_text(json.dumps(names))
        (path / "saved_model.pb").touch()

    monkeypatch.setattr(export, "write_saved_model", write)
    monkeypatch.setattr(export, "check_saved_model", lambda *_: None)
