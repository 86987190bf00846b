import os
import signal
import threading
import time

import pytest

import mtd_tf
from mtd_tf.runs.store.folder import RunFolder
from tests.networks import SMALL_RUN

dask = pytest.importorskip("dask")
distributed = pytest.importorskip("distributed")
GROWTH = "TF_FORCE_GPU_ALLOW_GROWTH"


def test_a_lost_worker_costs_only_the_member_it_was_training(tmp_path, monkeypatch):
    run, killed = tmp_path / "run", []
    options = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    }
    monkeypatch.delenv(GROWTH)
    # The workers, and the one that takes the lost one's place, share one import of TensorFlow.
    monkeypatch.setitem(dask.config.config["distributed"]["worker"], "multiprocessing-method", "forkserver")
    distributed.utils.get_mp_context().set_forkserver_preload(["distributed", "mtd_tf.training.parallel"])
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        workers = client.run(os.getpid)
        assert set(client.run(os.getenv, GROWTH).values()) == {None}

        def kill_a_busy_worker():
            while not (RunFolder(run).exists() and RunFolder(run).manifest().pool.members):
                time.sleep(0.02)
            busy = next(address for address, tasks in client.processing().items() if tasks)
            killed.extend(RunFolder(run).manifest().pool.members)
            os.kill(workers[busy], signal.SIGKILL)

        killer = threading.Thread(target=kill_a_busy_worker, daemon=True)
        killer.start()
        mtd_tf.train(
            "digits", out=run, overrides=SMALL_RUN | {"pool.n": 5}, scheduler=cluster.scheduler_address
        )
        killer.join()
        assert set(client.run(os.getpid).values()) != set(workers.values())
        assert set(client.run(os.getenv, GROWTH).values()) == {"true"}
    members = RunFolder(run).manifest().pool.members
    assert len(members) == 5 and 0 < len(killed) < 5 and all(record in members for record in killed)
