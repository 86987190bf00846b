"""What Keras 3's `fit` and `evaluate` lack under `tf.distribute`."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf


class DistributedFit:
    """Lets a `keras.Model` train and evaluate on several workers. List it before `keras.Model` as a base."""

    distribute_strategy: tf.distribute.Strategy
    _symbolic_build: Callable[..., None]

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        """Keras averages the replicas' first batches to learn their shapes. That fails across workers, on strings
        and on a batch that does not divide evenly. One replica's batch has the same shapes."""
        strategy = self.distribute_strategy
        if iterator is not None and strategy.num_replicas_in_sync > 1:
            _, _, batches = next(iter(iterator))
            iterator, data_batch = None, strategy.experimental_local_results(next(batches))[0]
        super()._maybe_symbolic_build(iterator, data_batch)  # type: ignore[misc]

    def _make_function(self, step: Callable[[Any], Any]) -> Any:
        """Across workers, Keras averages each log along its first axis, which a scalar lacks."""

        def with_axis(data: Any) -> Any:
            return tf.nest.map_structure(lambda value: tf.expand_dims(value, 0), step(data))

        has_workers = self.distribute_strategy.extended._in_multi_worker_mode()
        return super()._make_function(with_axis if has_workers else step)  # type: ignore[misc]
