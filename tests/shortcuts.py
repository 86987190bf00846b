"""Fixtures that spare a test the costly steps that it does not check.

`modalities/test_conformance.py` runs every step for each kind of data, and `cli/test_commands.py` runs the main
job with none of these.
"""

import json
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import joblib
import pytest

_trained, _loaded, _pools = {}, {}, {}


@pytest.fixture
def blank_charts(monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)


@pytest.fixture
def bare_reports(monkeypatch, blank_charts):
    """An audit proves nothing, and its page has blank charts."""
    monkeypatch.setattr("mtd_tf.auditing.proving._obstacle", lambda target: "this test needs none")


def briefly():
    """A quick audit takes all its steps, but briefly. For tests of its shape, not of its strength."""
    from mtd_tf.attacks.base import EFFORTS

    brief = replace(EFFORTS["quick"], steps=9, queries=16, surrogate_updates=10, side_rows=8)
    return patch.dict(EFFORTS, quick=brief)


@pytest.fixture
def brief_audits():
    with briefly():
        yield


@contextmanager
def without_comparisons():
    """An audit attacks no other way to answer, and follows no caller."""
    with (
        patch("mtd_tf.auditing.sections.comparisons.Comparisons.attack", return_value=None),
        patch("mtd_tf.auditing.sections.callers.Callers.attack", return_value=None),
    ):
        yield


@pytest.fixture
def no_comparisons():
    with without_comparisons():
        yield


@pytest.fixture
def one_attack(monkeypatch, bare_reports):
    """The attacks in this list stand for the full audit of `evaluate` and `rotate`, and raise no doubt."""
    from mtd_tf.attacks.catalog import Noise
    from mtd_tf.auditing.engine import run_audit

    stand_ins = [Noise()]

    def audit(task, attacks=()):
        if attacks:
            return run_audit(task, attacks)
        return replace(run_audit(task, stand_ins), status="ok", doubts=[], doubt_codes=[])

    for command in ("evaluate", "rotate"):
        monkeypatch.setattr(f"mtd_tf.runs.commands.{command}.run_audit", audit)
    monkeypatch.setattr("mtd_tf.runs.commands.rotate.rotation_effect", lambda *_: {})
    return stand_ins


@pytest.fixture
def reused_models(monkeypatch):
    """Member files with the same bytes are loaded once, and pools of the same members are traced once."""
    from mtd_tf import RandomSubsetVotingModel
    from mtd_tf.runs.store.models import load_model

    def load(path):
        if (content := path.read_bytes()) not in _loaded:
            _loaded[content] = load_model(path)
        return _loaded[content]

    def run_first(pool, method, inputs, run=RandomSubsetVotingModel._run):
        key = (*map(id, pool.members), pool.k, pool.runoff, json.dumps(pool.decision))
        first = _pools.setdefault(key, pool)
        return run(first, getattr(first, method.__name__), inputs)

    monkeypatch.setattr("mtd_tf.runs.store.models.load_model", load)
    monkeypatch.setattr(RandomSubsetVotingModel, "_run", run_first)


@pytest.fixture
def reused_training(monkeypatch):
    """Jobs that differ only in their seed are trained once."""
    from mtd_tf.training import parallel

    def train(index, job, folder, train=parallel._train):
        if (key := joblib.hash(replace(job, seed=()))) not in _trained:
            _trained[key] = train(index, job, folder)
        result = _trained[key]
        return result if isinstance(result, Exception) else replace(result, index=index)

    monkeypatch.setattr(parallel, "_train", train)


@pytest.fixture
def quickly(monkeypatch, one_attack, reused_models, reused_training):
    """For tests of a rotation's bookkeeping."""
    monkeypatch.setattr("mtd_tf.runs.store.ownership._SECONDS_TO_SWITCH", 0)


@contextmanager
def with_one_signature():
    """An export of images has only its default signature. The decoder of files would be most of its graph."""
    from mtd_tf.modalities.image.parts import image_signatures

    def only_default(*arguments):
        return {"serving_default": image_signatures(*arguments)["serving_default"]}

    with patch("mtd_tf.modalities.image.parts.image_signatures", only_default):
        yield


@pytest.fixture
def one_signature():
    with with_one_signature():
        yield


@pytest.fixture
def empty_exports(monkeypatch, reused_models):
    """For tests of who may publish where, a version holds its class names and no graph."""
    from mtd_tf.core.saved_models import CLASSES_FILE
    from mtd_tf.serving import export

    def write(model, signatures, names, specimen, path, outputs, watching):
        (path / "assets.extra").mkdir()
        (path / CLASSES_FILE).write_text(json.dumps(names))
        (path / "saved_model.pb").touch()

    monkeypatch.setattr(export, "write_saved_model", write)
    monkeypatch.setattr(export, "check_saved_model", lambda *_: None)
