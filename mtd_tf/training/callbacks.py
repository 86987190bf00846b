"""Keras callbacks in a pool's training loop, where there are many members and an "epoch" is one checkpoint."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import keras
from keras.callbacks import Callback, CSVLogger, EarlyStopping, TensorBoard

from mtd_tf.core.errors import InputError, suggest
from mtd_tf.defense.keyed_xor import KeyedXOR

_FIGURES = ("loss", "val_loss", "val_accuracy", "val_robust_accuracy")
_COPIED = (TensorBoard, CSVLogger, EarlyStopping)
_SCHEDULE = "The rate follows a built-in schedule: set training.learning_rate and training.optimizer."
_REFUSED = {
    keras.callbacks.LearningRateScheduler: _SCHEDULE,
    keras.callbacks.ReduceLROnPlateau: _SCHEDULE,
    keras.callbacks.ModelCheckpoint: "The run folder keeps each member's best checkpoint, and keeps it private.",
    keras.callbacks.BackupAndRestore: "Training resumes by itself, from the members that are finished.",
    keras.callbacks.SwapEMAWeights: "The optimizer keeps no moving average.",
    keras.callbacks.ProgbarLogger: "Training already shows its progress.",
    keras.callbacks.TerminateOnNaN: "A member that diverges is stopped and tried again without it.",
}


def checked(callbacks: Sequence[Callback] | Callback | None) -> tuple[Callback, ...]:
    """Refuses, before any work is done, a callback that could not do its job."""
    given = tuple(callbacks) if isinstance(callbacks, Sequence) else (callbacks,) if callbacks else ()
    for callback in given:
        if not isinstance(callback, Callback):
            raise InputError(f"`callbacks` takes a list of Keras callbacks. Received: {callback!r}")
        if problem := _problem(callback):
            raise InputError(f"This {type(callback).__name__} cannot be used. {problem}")
    return given


def _problem(callback: Callback) -> str | None:
    if isinstance(callback, EarlyStopping) and callback.monitor not in _FIGURES:
        return f"Training does not measure {callback.monitor!r}. {suggest(callback.monitor, _FIGURES)}"
    if isinstance(callback, TensorBoard):
        if callback.write_images or callback.embeddings_freq:
            return "`write_images` and `embeddings_freq` would put secret weights in the logs."
        if find_spec("tensorboard") is None:
            return "It needs TensorBoard: pip install tensorboard"
    return next((reason for kind, reason in _REFUSED.items() if isinstance(callback, kind)), None)


def jobs_for(callbacks: Sequence[Callback], jobs: int | None, scheduler: str | None) -> int | None:
    """A custom callback must run here: what a copy of it saw in another process would be lost."""
    custom = [type(callback).__name__ for callback in callbacks if type(callback) not in _COPIED]
    if custom and (scheduler is not None or jobs not in (None, 1)):
        raise InputError(
            f"{custom[0]} must run in this process, so leave out `jobs` and `scheduler`. Only TensorBoard, "
            "CSVLogger and EarlyStopping can go to workers."
        )
    return 1 if custom else jobs


@contextmanager
def attached(
    callbacks: Sequence[Callback], member: keras.Model, optimizer: keras.Optimizer, *, epochs: int, ramp: int
) -> Iterator[keras.callbacks.CallbackList]:
    """The callbacks of one member, from `on_train_begin` to `on_train_end`.

    The attacker's budget grows during the first `ramp` of the `epochs`.
    """
    # Callbacks look for these on the model. They are set past Keras's tracking, so that they are never saved.
    lent = {"optimizer": optimizer, "stop_training": False}
    vars(member).update(lent)
    copies = [_for_member(callback, member, ramp) for callback in callbacks]
    hooks = keras.callbacks.CallbackList(copies, model=member, epochs=epochs, steps=None, verbose=0)
    hooks.on_train_begin()
    try:
        yield hooks
    finally:
        hooks.on_train_end()
        for name in lent:
            del vars(member)[name]


def as_logs(checkpoint: dict[str, float]) -> dict[str, float]:
    """A checkpoint's figures, under Keras's names."""
    return {
        name.replace("validation_", "val_"): value for name, value in checkpoint.items() if name != "epoch"
    }


def _for_member(callback: Callback, member: keras.Model, ramp: int) -> Callback:
    if not isinstance(callback, _COPIED):
        return callback
    copied: Any = copy.copy(callback)
    if isinstance(copied, TensorBoard):
        copied.log_dir = f"{copied.log_dir}/{member.name}"
        copied.write_graph = False  # The graph is the model's config, which holds its key.
        if any(isinstance(layer, KeyedXOR) for layer in member._flatten_layers()):
            copied.histogram_freq = 0
    elif isinstance(copied, CSVLogger):
        copied.filename = str(Path(copied.filename).with_stem(f"{Path(copied.filename).stem}-{member.name}"))
    else:
        # Every figure gets worse while the budget grows, which is no sign that training is done.
        copied.start_from_epoch = max(copied.start_from_epoch, ramp)
        if copied.mode == "auto":
            copied.mode = "min" if copied.monitor.endswith("loss") else "max"
    return copied
