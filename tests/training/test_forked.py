import subprocess
import sys

import pytest

SCRIPT = """
import os
from concurrent.futures.process import BrokenProcessPool

import joblib

from mtd_tf.cli.output import tensorflow_with_workers
from mtd_tf.training.workers import ForkedWorkers

GROWTH = "TF_FORCE_GPU_ALLOW_GROWTH"
os.environ.pop(GROWTH, None)
with tensorflow_with_workers({"jobs": 2, "scheduler": None}):
    import tensorflow as tf

    def work(size):
        return os.getpid(), int(tf.reduce_sum(tf.ones((size, size)) @ tf.ones((size, size))))

    work(200)  # The parent's runtime has started its threads, which its workers must not miss.
    pids, sums = zip(*ForkedWorkers.ready.run(map(joblib.delayed(work), (10, 100, 200)), 2, 1))
    print(os.getpid() in pids, sorted(sums))
    print(*ForkedWorkers.ready.run([joblib.delayed(os.getenv)(GROWTH)], 2, 1))
    try:
        list(ForkedWorkers.ready.run([joblib.delayed(os._exit)(1)], 2, 1))
    except BrokenProcessPool:
        print("noticed")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Workers are forked on Linux only")
def test_forked_workers_run_tensorflow_and_the_death_of_one_is_noticed():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=600)
    assert done.stdout.splitlines() == ["False [1000, 1000000, 8000000]", "true", "noticed"], done.stderr
