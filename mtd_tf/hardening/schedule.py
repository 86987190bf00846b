"""What `Hardened` does between steps: it ramps the budget, and watches for training that has gone wrong."""

import itertools
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mtd_tf.core import inputs
from mtd_tf.core.progress import log
from mtd_tf.data.splits import Split
from mtd_tf.hardening.adversary import Adversary

_MOST_RAMP_STEPS = 2000
"""`epochs` is often set far too high, and left to early stopping."""
_STEPS_PER_CHECK, _ROWS_PER_CHECK = 100, 64
_MONITORS = (
    keras.callbacks.EarlyStopping,
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.ReduceLROnPlateau,
)


class Schedule(keras.callbacks.Callback):
    """Follows one `fit` of `hardened`, which may be a member of the model that is being fitted.

    Args:
        data: The `x` of that fit.
        sample: Some of its rows.
        callbacks: The user's callbacks, which must run before this one.
    """

    def __init__(self, hardened: Any, adversary: Adversary, data: Any, sample: Split, callbacks: Any) -> None:
        super().__init__()
        self._hardened, self._adversary, self._data, self._sample = hardened, adversary, data, sample
        self.callbacks = [*filter(None, tf.nest.flatten(getattr(callbacks, "callbacks", callbacks)))]
        self._monitors = [callback for callback in self.callbacks if isinstance(callback, _MONITORS)]

    def on_train_begin(self, logs: Any = None) -> None:
        settings, sample = self._adversary.settings, self._sample
        self._rows = sample.sample_evenly(min(_ROWS_PER_CHECK, inputs.batch_size(sample.x)))
        ramp = 0.0 if settings.method == "plain" else settings.ramp * self.params["epochs"]
        self._epoch_steps = self.params["steps"] or self._counted_steps()
        self._ramp_steps = max(1.0, min(ramp * self._epoch_steps, _MOST_RAMP_STEPS))
        self._share = self._resumed_share = float(self._hardened.budget_share.numpy())
        self._first_step: int | None = None
        self._was_ramping, self._unchecked_steps = False, 0
        self._sound = self._hardened.network.get_weights() if self._needs_guard() else None
        self._first_bests = [monitor.best for monitor in self._monitors]
        for monitor in self._monitors:
            # Keras knows the direction only of the metrics that were compiled.
            if monitor.mode == "auto" and monitor.monitor.endswith("robust_accuracy"):
                monitor.mode = "max"

    def _counted_steps(self) -> int:
        """The batches of a dataset of unknown length, as far as the ramp depends on them."""
        if isinstance(self._data, tf.data.Dataset | tf.distribute.DistributedDataset):
            return sum(1 for _ in itertools.islice(self._data, _MOST_RAMP_STEPS))
        # A generator cannot be read twice. It may be short, and must still reach the whole budget.
        return _STEPS_PER_CHECK

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch_start = epoch * self._epoch_steps
        if self._first_step is None:
            self._first_step = self._epoch_start
        if self._was_ramping:
            # An epoch at a part of the budget is no best to stop at, to restore or to keep.
            for monitor, best in zip(self._monitors, self._first_bests, strict=True):
                monitor.best = best

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        steps = self.model.steps_per_execution
        self._unchecked_steps += steps
        if self._share < 1:
            step = self._epoch_start + min(batch + steps, self._epoch_steps)
            resumed = self._resumed_share + (step - (self._first_step or 0)) / self._ramp_steps
            self._share = min(1.0, max(self._share, resumed, step / self._ramp_steps))
            self._hardened.budget_share.assign(self._share)
        if self._unchecked_steps >= _STEPS_PER_CHECK:
            self._unchecked_steps = 0
            self._guard()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._was_ramping = self._share < 1
        if epoch + 1 == self.params["epochs"] and self._guard():
            log.warning("That was the last epoch. Fit for a few more, to train against several steps.")

    def _needs_guard(self) -> bool:
        return self._adversary.settings.method == "n-fgsm" and not self._hardened.is_misled.numpy()

    def _guard(self) -> bool:
        """Takes a network that misleads a single step back to its last sound weights. Says whether it did."""
        if not self._needs_guard():
            return False
        network, strategy = self._hardened.network, self._hardened.distribute_strategy
        # Each worker checks its own rows, and all must act alike.
        verdict = float(self._adversary.is_misled(self._rows, self._share))
        if not strategy.reduce("SUM", strategy.run(lambda: tf.constant(verdict)), axis=None):
            self._sound = network.get_weights()
            return False
        log.warning(
            "The network learnt to mislead a single step. It goes back, and trains on against several."
        )
        network.set_weights(self._sound)
        self._hardened.is_misled.assign(1.0)
        return True

    def on_train_end(self, logs: Any = None) -> None:
        if 0 < (share := float(self._hardened.budget_share.numpy())) < 1:
            log.warning("Training ended at %.0f%% of the budget. Fit again to go on from there.", 100 * share)
        answers = self._adversary.answers(self._rows.x)
        if len(np.unique(self._rows.y)) > 1 == len(np.unique(answers)):
            log.warning(
                "The network gives every input the same class, so its robust accuracy means nothing. "
                "Train for longer, lower epsilon or the learning rate, or set clean_weight=0.5."
            )
