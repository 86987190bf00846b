import gc
import logging
import os
import shutil
import sys
from pathlib import Path

import pytest
from filelock import FileLock

from mtd_tf.training.workers import quiet_tensorflow

# oneDNN only slows small networks down. TensorFlow reads this once, so a new process gets the users' default.
_ONE_DNN = "TF_ENABLE_ONEDNN_OPTS"
_is_one_dnn_chosen = _ONE_DNN in os.environ
os.environ.setdefault(_ONE_DNN, "0")
quiet_tensorflow()
# The suite runs a process per core, and small networks gain nothing from more threads.
for variable in (
    "TF_NUM_INTRAOP_THREADS",
    "TF_NUM_INTEROP_THREADS",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "LOKY_MAX_CPU_COUNT",  # Training starts workers, which each import TensorFlow, only for `jobs=2`.
):
    os.environ.setdefault(variable, "1")

pytest_plugins = ["tests.shortcuts"]
# Imports and traced graphs make millions of objects that stay. Searching them often takes a tenth of the time.
gc.set_threshold(100_000)


def pytest_collection_finish():
    gc.freeze()
    if "tensorflow" in sys.modules:
        _make_graphs_cheap()
    if not _is_one_dnn_chosen:
        del os.environ[_ONE_DNN]
        quiet_tensorflow()


def pytest_runtest_logfinish():
    """What outlives a test is never searched for garbage again."""
    gc.collect()
    gc.freeze()


def _make_graphs_cheap():
    """Most graphs here run a few times, so building one costs more than running it."""
    import tensorflow as tf
    from tensorflow.python.util import tf_stack

    _use_grappler(False)
    # Each operation would record pytest's deep stack, only to quote it in an error.
    stack = tf_stack.extract_stack()
    tf_stack.extract_stack = lambda stacklevel=1: stack
    tf.debugging.disable_traceback_filtering()


def _use_grappler(enabled):
    import tensorflow as tf

    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": not enabled})


@pytest.fixture
def optimised_graphs():
    """Grappler rewrites graphs, as it does for users. It always does in a new process and in the C++ loader."""
    _use_grappler(True)
    yield
    _use_grappler(False)


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data sets. Tests that need it are skipped without it."""
    folder = os.environ.get("MTD_TF_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("MTD_TF_DATA is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def digits():
    """(train, test): pairs of 8x8x1 uint8 images and labels."""
    from sklearn.datasets import load_digits

    data = load_digits()
    x, y = (data.images[..., None] * (255 / 16)).round().astype("uint8"), data.target.astype("int32")
    return (x[:1400], y[:1400]), (x[1400:], y[1400:])


@pytest.fixture(scope="session")
def plain_members(digits):
    from tests.networks import trained

    return [trained(*digits[0], seed=seed) for seed in range(5)]


@pytest.fixture(scope="session")
def keyed_members(digits):
    from tests.networks import trained

    return [trained(*digits[0], seed=seed, keyed=True) for seed in range(3)]


@pytest.fixture(scope="session")
def _small_run(tmp_path_factory):
    """Trained once, by whichever of pytest's workers needs it first."""
    import mtd_tf
    from tests.networks import SMALL_RUN

    base = tmp_path_factory.getbasetemp()
    run = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "small_run"
    with FileLock(run.with_suffix(".lock")):
        return run if run.exists() else mtd_tf.train("digits", out=run, overrides=SMALL_RUN)


@pytest.fixture
def small_run(_small_run, tmp_path):
    """A private copy of a trained run folder."""
    return Path(shutil.copytree(_small_run, tmp_path / "run"))


@pytest.fixture
def cli():
    """Runs the command in this process, which saves importing TensorFlow again."""
    from click.testing import CliRunner

    from mtd_tf.cli.main import main
    from mtd_tf.core.progress import log

    yield lambda *arguments: CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    log.handlers, log.propagate = [], True
    log.setLevel(logging.NOTSET)
