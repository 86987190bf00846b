"""Trains on digits with one device, two devices and two workers, and prints what each process learnt as JSON.

Devices and clusters are fixed once TensorFlow starts, so each needs a process. Forks share one import.
"""

import gc
import json
import os
import socket
import sys
from importlib import import_module
from multiprocessing import get_context

import keras
import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits

import mtd_tf

DIGITS = load_digits()
X, Y = np.float32(DIGITS.data / 16), DIGITS.target


def network():
    return keras.Sequential([keras.Input((64,)), keras.layers.Dense(10)])


def hardened():
    return mtd_tf.Hardened(network(), epsilon=0.1, value_range=(0, 1), attack_steps=1)


def fitted(strategy, build, rows):
    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = build()
        model.compile(keras.optimizers.SGD(0.5), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    # No batch divides evenly between two replicas.
    logs = model.fit(X[:rows], Y[:rows], batch_size=45, verbose=0).history
    return {"weights": [weight.numpy().tolist() for weight in model.trainable_weights], **logs}


def learn(strategy):
    pool = fitted(strategy, lambda: mtd_tf.RandomSubsetVotingModel([network(), network()]), 135)
    return {
        "replicas": strategy.num_replicas_in_sync,
        "pool": pool,
        "hardened": fitted(strategy, hardened, 1350),
    }


def one_device():
    return learn(tf.distribute.get_strategy())


def two_devices():
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    return learn(tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]))


def worker(addresses, index):
    task = {"type": "worker", "index": index}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": addresses}, "task": task})
    os.environ["no_grpc_proxy"] = "127.0.0.1"  # noqa: SIM112
    return learn(tf.distribute.MultiWorkerMirroredStrategy())


def free_addresses():
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        return [f"127.0.0.1:{server.getsockname()[1]}" for server in (one, other)]


def in_processes(function, *arguments):
    with get_context("fork").Pool(len(arguments), maxtasksperchild=1) as processes:
        return processes.starmap_async(function, arguments, chunksize=1).get(timeout=300)


if __name__ == "__main__":
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    gc.disable()
    import_module("mtd_tf.hardening.schedule")  # Once, and not in each fork.
    (one,), (two,), addresses = in_processes(one_device, ()), in_processes(two_devices, ()), free_addresses()
    json.dump([one, two, *in_processes(worker, (addresses, 0), (addresses, 1))], sys.stdout)
