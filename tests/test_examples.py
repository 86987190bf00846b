"""Every public name has a docstring, and its examples run."""

import doctest
import inspect
import shutil

import keras
import numpy as np
import pytest
import yaml

import mtd_tf
from mtd_tf.attacks.catalog import ATTACKS
from mtd_tf.runs.config.loading import nested
from tests.networks import SMALL_RUN

FUNCTIONS = [name for name in mtd_tf.__all__ if inspect.isfunction(getattr(mtd_tf, name))]


@pytest.fixture
def project(_small_run, tmp_path, monkeypatch, quickly, brief_audits, one_signature):
    """The folder that docs/reference.md assumes."""
    shutil.copytree(_small_run, tmp_path / "saved_models" / "digits")
    config = mtd_tf.load_config("digits", overrides=nested(SMALL_RUN | {"pool.n": 2}))
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config.model_dump(mode="json", exclude_unset=True)))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ATTACKS, "_entries", dict(ATTACKS))


@pytest.mark.parametrize("name", mtd_tf.__all__)
def test_the_examples_run(name, project, digits, request):
    if name in ("publish", "rollback", "rotate", "run"):  # `export` writes a real SavedModel.
        request.getfixturevalue("empty_exports")
    x_test, y_test = (part[:30] for part in digits[1])
    names = {"keras": keras, "mtd_tf": mtd_tf, "np": np, "x_test": x_test, "y_test": y_test}
    runner = doctest.DocTestRunner()
    for examples in doctest.DocTestFinder().find(getattr(mtd_tf, name), name, globs=names):
        runner.run(examples)
    assert runner.failures == 0


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_public_function_has_an_example_of_itself(name):
    assert f"mtd_tf.{name}" in inspect.getdoc(getattr(mtd_tf, name)).partition(">>>")[2]
