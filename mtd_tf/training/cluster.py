"""Training on a Dask cluster that is already running."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import joblib

from mtd_tf.core.errors import InputError

_SECONDS_TO_CONNECT = 15


@contextmanager
def dask_backend(address: str) -> Iterator[None]:
    """Member jobs travel inside their tasks, so the scheduler can give a lost worker's member to another."""
    try:
        from distributed import Client
    except ImportError:
        raise InputError("--scheduler needs Dask. Install mtd-tf with its `dask` extra.") from None
    try:
        client = Client(address, timeout=_SECONDS_TO_CONNECT)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"Cannot reach a Dask scheduler at {address}: {error}") from None
    backend = {"n_jobs": -1, "wait_for_workers_timeout": 60}
    with client, joblib.parallel_config("dask", **backend), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        yield
