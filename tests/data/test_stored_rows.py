"""Images that do not fit in memory give what they would in memory."""

import multiprocessing
import os
import pickle
import subprocess
import sys
import tracemalloc
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import mtd_tf
from mtd_tf.core import stored_rows
from mtd_tf.runs.commands.train import keep_copy
from mtd_tf.runs.config.resolving import resolve

X = np.random.default_rng(0).integers(256, size=(600, 48, 48, 3), dtype=np.uint8)
Y = np.arange(600) % 3


@pytest.fixture
def small_memory(monkeypatch):
    def shrink():
        monkeypatch.setattr(stored_rows, "IN_MEMORY_BYTES", 100_000)
        monkeypatch.setattr(stored_rows, "_CHUNK_BYTES", 50_000)
        monkeypatch.setattr("mtd_tf.modalities.image.reading.reader._PIXELS_AT_ONCE", 10_000)

    return shrink


def test_stored_rows_read_as_the_array_does_and_free_their_file(small_memory):
    small_memory()
    rows = stored_rows.gathered(np.array_split(X, 7))
    for index in (5, slice(3, 9), slice(None, None, -2), Y == 1, np.array([9, 2, 9]), np.array([], int)):
        np.testing.assert_array_equal(np.asarray(rows[index]), X[index])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(rows[100:]))[:4], X[100:104])
    descriptor = rows.file.descriptor
    del rows
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.fstat(descriptor)


@pytest.mark.parametrize("platform", [sys.platform, "darwin"])
def test_a_worker_process_reads_the_same_rows(platform, small_memory, monkeypatch):
    small_memory()
    rows = stored_rows.gathered(np.array_split(X, 7))[::2]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        worker.submit(int).result()
        monkeypatch.setattr(sys, "platform", platform)
        np.testing.assert_array_equal(worker.submit(np.asarray, rows).result(), X[::2])


def test_a_kill_leaves_nothing_in_the_temporary_folder(tmp_path):
    code = """
import os, numpy as np
from mtd_tf.core import stored_rows
stored_rows.IN_MEMORY_BYTES = 10
rows = stored_rows.gathered([np.ones((9, 9))] * 2)
assert isinstance(rows, stored_rows.StoredRows)
os.kill(os.getpid(), 9)
"""
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | {"TMPDIR": str(tmp_path)})
    assert done.returncode == -9 and not [*tmp_path.iterdir()]


@pytest.mark.parametrize("form", ["folder", "npz", "dataset", "copy"])
def test_each_source_is_streamed_to_the_same_data(form, small_memory, tmp_path):
    def read(source):
        is_path = not isinstance(source, tf.data.Dataset | tuple)
        config = mtd_tf.load_config(
            {"data": {"source": str(source) if is_path else "data.npz"}, "pool": {"keyed": True}}
        )
        return resolve(config, None if is_path else source)[1]

    source = tmp_path / "data.npz"
    if form == "folder":
        source = tmp_path
        for number, image in enumerate(X):
            (tmp_path / str(Y[number])).mkdir(exist_ok=True)
            Image.fromarray(image).save(tmp_path / str(Y[number]) / f"{number}.bmp")
    elif form == "dataset":
        source = tf.data.Dataset.from_tensor_slices((np.float32(X), Y)).batch(2)
    else:
        np.savez(source, x=X, y=Y)
    expected = read(source)
    small_memory()
    if form == "copy":
        keep_copy(read(source), source := tmp_path / "copy.npz")
    tracemalloc.start()
    found = read(source)
    assert found.fingerprint == expected.fingerprint
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert isinstance(found.train.x, stored_rows.StoredRows) and peak < X.nbytes / 2
