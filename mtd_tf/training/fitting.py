"""The training loop for one member: its optimizer, schedule and checkpoints, and the checks for a failed member."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.optimizers.schedules import CosineDecay
from scipy.special import log_softmax

from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError
from mtd_tf.core.inputs import Inputs
from mtd_tf.core.progress import Show
from mtd_tf.data.splits import Split
from mtd_tf.defense.masks import masked_vote
from mtd_tf.threats.base import ContinuousThreat, DiscreteThreat, Threat
from mtd_tf.training.callbacks import as_logs, attached
from mtd_tf.training.intervals import IntervalTrainer
from mtd_tf.training.masked import MaskTrainer
from mtd_tf.training.physical import PhysicalTrainer
from mtd_tf.training.settings import TrainingSettings
from mtd_tf.training.steps import OneStepTrainer, RawTrainer, RegionTrainer, Trainer

History = list[dict[str, float]]
Weights = list[np.ndarray]

_CHECKPOINTS = 10
_ROWS_FOR_THE_GUARD = 32
_LEARNT_LOSS = 0.05
_VALIDATION_ROWS = 2000
_ATTACKED_VALIDATION_ROWS = 1000
_FEWEST_FOR_THE_CURVES, _FEWEST_TO_CHOOSE_ON = 32, 256


class TrainingFailed(Exception):
    """The member collapsed or diverged. The message completes "It ..."."""


@dataclass(frozen=True)
class TrainingTask:
    """What a member learns from."""

    train: Split
    validation: Split
    threat: Threat
    augment: Callable[[Inputs, np.ndarray, np.random.Generator], Inputs]
    may_collapse: bool = False
    callbacks: tuple[keras.callbacks.Callback, ...] = ()
    class_weights: np.ndarray | None = None


def trainer_for(
    member: keras.Model,
    threat: Threat,
    example: Split,
    settings: TrainingSettings,
    optimizer: keras.Optimizer,
) -> Trainer:
    if masked_vote(member) is not None:
        return MaskTrainer(member, example, settings, optimizer)
    if (scenes := threat.scenes()) is not None:
        return PhysicalTrainer(member, scenes, example, settings, optimizer)
    kinds = {"interval": IntervalTrainer, "n-fgsm": OneStepTrainer}
    kind = kinds.get(settings.method, RegionTrainer)
    if isinstance(threat, ContinuousThreat):
        return kind(member, threat, example, settings, optimizer)
    if kind is not RegionTrainer:
        raise InputError(f"training.method: {settings.method} is for images, signals and tables.")
    assert isinstance(threat, DiscreteThreat)
    return RawTrainer(member, threat, example, settings, optimizer)


def fit(
    member: keras.Model, task: TrainingTask, settings: TrainingSettings, rng: np.random.Generator, show: Show
) -> History:
    """Trains `member` in place, and leaves it at its best checkpoint on the validation data."""
    assert settings.epochs is not None
    size, train = settings.batch_size, task.train
    updates = max(1, math.ceil(settings.epochs * settings.effort * len(train) / size))
    trainer = trainer_for(member, task.threat, train, settings, optimizer_for(settings, updates))
    at_once = max(1, min(trainer.batches_at_once, updates // 50, 8 * inputs.batch_size(train.x) // size))
    last_loss = np.full(len(train), np.inf)
    order = _row_order(train.y, last_loss, settings, at_once * size, rng, task.class_weights)
    sample = task.validation.sample_evenly if settings.balance else task.validation.sample
    most = _VALIDATION_ROWS if settings.method == "plain" else _ATTACKED_VALIDATION_ROWS
    if settings.method == "n-fgsm":  # A row costs five times as much to validate as to train on.
        most = min(most, max(_FEWEST_FOR_THE_CURVES, updates * size // (100 * _CHECKPOINTS)))
    elif isinstance(trainer, RawTrainer | PhysicalTrainer) and trainer.hardens:
        # Its attack is most of what a row costs.
        most = min(most, max(_FEWEST_FOR_THE_CURVES, updates * size // (15 * _CHECKPOINTS)))
    validation, for_choosing = sample(most), sample(max(most, _FEWEST_TO_CHOOSE_ON))
    # Too few rows cannot rank checkpoints. They then only nominate one, and more rows judge it at the end.
    only_nominates = len(validation) < len(for_choosing)

    history: History = []
    losses: list[float] = []
    best = (-1.0, member.get_weights())
    sound = average = best[1]
    ramp = math.ceil(settings.ramp * _CHECKPOINTS) if trainer.hardens else 0
    with attached(task.callbacks, member, trainer.optimizer, epochs=_CHECKPOINTS, ramp=ramp) as hooks:
        for done in range(at_once, updates + at_once, at_once):
            progress = min(1.0, done / updates)
            rows = train.take(chosen := next(order))
            share = min(1.0, progress / settings.ramp) if settings.ramp else 1.0
            if not losses:
                hooks.on_epoch_begin(len(history))
            hooks.on_train_batch_begin(len(losses))
            varied = Split(task.augment(inputs.loaded(rows.x), rows.y, rng), rows.y)
            last_loss[chosen] = found = trainer.train(varied, share, rng)
            losses.append(float(found.mean()))
            if not math.isfinite(losses[-1]):
                raise TrainingFailed("diverged: its loss stopped being a number")
            hooks.on_train_batch_end(len(losses) - 1, {"loss": losses[-1]})
            if settings.averaging:
                pull = max(at_once / done, min(1.0, at_once / (settings.averaging * updates)))
                average = [*map(partial(_toward, pull), average, member.get_weights())]
            if progress == 1 or progress * _CHECKPOINTS >= len(history) + 1:
                figures, merit = _validate(trainer, validation, rng)
                some = validation.sample(_ROWS_FOR_THE_GUARD).loaded()
                if progress > settings.ramp and trainer.has_overfitted(some, rng):
                    member.set_weights(average := sound)
                    figures, merit = _validate(trainer, validation, rng)
                kept = sound = member.get_weights()
                if settings.averaging and progress > 0.5 and not only_nominates:
                    member.set_weights(average)
                    if (averaged := _validate(trainer, validation, rng))[1] >= merit:
                        kept, (figures, merit) = average, averaged
                    member.set_weights(sound)
                history.append({"epoch": done * size / len(train), "loss": float(np.mean(losses)), **figures})
                hooks.on_epoch_end(len(history) - 1, as_logs(history[-1]))
                losses = []
                # No callback stops a member before it has trained against the whole budget.
                stops = member.stop_training and len(history) > ramp
                # An early checkpoint wins only by luck, or because the budget had not yet grown.
                if (progress > 0.5 or stops) and merit >= best[0]:
                    best = (merit, kept)
                if stops:
                    break
            show(progress)
        chosen_weights = best[1]
        if only_nominates:
            noise = 0.5 / math.sqrt(len(validation))
            finalists = [average] if settings.averaging and progress > 0.5 else []
            finalists += [sound, best[1]] if best[0] > merit + noise else [sound]
            chosen_weights, figures = _best_of(finalists, member, trainer, for_choosing, rng)
            history[-1] |= figures
        member.set_weights(chosen_weights)
    # A partition may hold one class only.
    if not task.may_collapse and len(np.unique(train.y)) > 1:
        _refuse_constant(trainer, train.sample_evenly(min(1000, 16 * inputs.batch_size(train.x))), rng)
    return history


def _toward(pull: float, average: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Keys and counters are not averaged."""
    return average + np.float32(pull) * (weight - average) if weight.dtype.kind == "f" else weight


def _row_order(
    y: np.ndarray,
    last_loss: np.ndarray,
    settings: TrainingSettings,
    size: int,
    rng: np.random.Generator,
    class_weights: np.ndarray | None = None,
) -> Iterator[np.ndarray]:
    """Endless runs of `size` rows: shuffled epochs, or draws that favour rare classes.

    The caller keeps `last_loss` up to date. A row that is already learnt adds next to nothing to a gradient.
    """
    balance = settings.balance
    weights = np.bincount(y)[y] ** -balance * (1 if class_weights is None else class_weights[y])
    chances, waiting = weights / weights.sum(), np.zeros(0, int)
    while True:
        while len(waiting) < size:
            epoch = rng.choice(len(y), len(y), p=chances) if balance else rng.permutation(len(y))
            if settings.skip_learnt:
                epoch = epoch[(last_loss[epoch] > _LEARNT_LOSS) | (rng.random(len(y)) > settings.skip_learnt)]
            waiting = np.concatenate([waiting, epoch])
        yield waiting[:size]
        waiting = waiting[size:]


def _logits(trainer: Trainer, rows: Split, rng: np.random.Generator, *, attacked: bool = False) -> np.ndarray:
    # Of about equal size, so that none is a single row; see `padded_rows`.
    batches = np.array_split(np.arange(len(rows)), math.ceil(len(rows) / inputs.batch_size(rows.x)))
    return np.concatenate([trainer.logits(rows.take(batch), rng, attacked=attacked) for batch in batches])


def _validate(trainer: Trainer, rows: Split, rng: np.random.Generator) -> tuple[dict[str, float], float]:
    """The figures for the training curves, and the one that checkpoints are chosen by."""
    logits = _logits(trainer, rows, rng)
    merit = float((logits.argmax(axis=1) == rows.y).mean())
    loss = -log_softmax(logits, axis=1)[np.arange(len(rows)), rows.y].mean()
    figures = {"validation_loss": float(loss), "validation_accuracy": merit}
    if trainer.hardens:
        merit = float((_logits(trainer, rows, rng, attacked=True).argmax(axis=1) == rows.y).mean())
        figures["validation_robust_accuracy"] = merit
    if not all(map(math.isfinite, figures.values())):
        raise TrainingFailed("diverged: its outputs stopped being numbers")
    return figures, merit


def _best_of(
    checkpoints: list[Weights], member: keras.Model, trainer: Trainer, rows: Split, rng: np.random.Generator
) -> tuple[Weights, dict[str, float]]:
    """The first of those that validate best on `rows`, and its figures."""
    results = []
    for weights in checkpoints:
        member.set_weights(weights)
        results.append((weights, *_validate(trainer, rows, rng)))
    return max(results, key=lambda result: result[2])[:2]


def _refuse_constant(trainer: Trainer, rows: Split, rng: np.random.Generator) -> None:
    answers = _logits(trainer, rows, rng).argmax(axis=1)
    recalls = sorted((answers[rows.y == label] == label).mean() for label in np.unique(rows.y))
    if np.bincount(answers).max() >= 0.98 * len(rows) and recalls[-2] < 0.05:
        raise TrainingFailed("collapsed: it gives nearly every input the same class")


class FusedAdamW(keras.optimizers.Adam):
    """Keras's AdamW in one kernel per weight. On a small network, its many ops cost as much as the gradient."""

    def __init__(self, learning_rate: Any, *, weight_decay: float) -> None:
        # Keras would decay the weights itself, and trace and run the schedule again for each of them.
        super().__init__(learning_rate)
        self._decay = weight_decay

    def update_step(self, gradient: tf.Tensor, variable: Any, learning_rate: tf.Tensor) -> None:
        value = tf.convert_to_tensor(variable)
        variable.assign_sub(value * self._decay * tf.cast(learning_rate, variable.dtype))
        self._descend(gradient, variable, learning_rate)

    def _descend(self, gradient: tf.Tensor, variable: Any, learning_rate: tf.Tensor) -> None:
        place, step = self._get_variable_index(variable), tf.cast(self.iterations + 1, variable.dtype)
        numbers = {"lr": learning_rate, "beta1": self.beta_1, "beta2": self.beta_2, "epsilon": self.epsilon}
        numbers |= {"beta1_power": self.beta_1**step, "beta2_power": self.beta_2**step, "grad": gradient}
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=self._momentums[place].handle,
            v=self._velocities[place].handle,
            **{name: tf.cast(number, variable.dtype) for name, number in numbers.items()},
        )


class Muon(FusedAdamW):
    """Jordan et al.'s optimizer for the hidden kernels: momentum, made orthogonal. Other weights get AdamW.

    Keras's Muon leaves convolutions to AdamW. Steps are scaled to the size of AdamW's, as Liu et al. do in
    "Muon is Scalable for LLM Training".
    """

    _MOMENTUM, _FEWEST_SIDE = 0.9, 32
    _POLYNOMIAL = (3.4445, -4.7750, 2.0315)

    def _descend(self, gradient: tf.Tensor, variable: Any, learning_rate: tf.Tensor) -> None:
        sides = math.prod(variable.shape[:-1]), *variable.shape[-1:]
        if len(variable.shape) < 2 or min(sides) < self._FEWEST_SIDE:
            super()._descend(gradient, variable, learning_rate)
            return
        stored = self._momentums[self._get_variable_index(variable)]
        stored.assign(momentum := self._MOMENTUM * stored + gradient)
        step = tf.math.l2_normalize(tf.reshape(gradient + self._MOMENTUM * momentum, sides), epsilon=1e-30)
        is_tall, (a, b, c) = sides[0] > sides[1], self._POLYNOMIAL
        # Newton and Schulz's iteration, on the small Gram matrix, so that the large one is multiplied only twice.
        gram = tf.matmul(step, step, transpose_a=is_tall, transpose_b=not is_tall)
        product = identity = tf.eye(min(sides))
        for _ in range(4):
            factor = a * identity + b * gram + c * gram @ gram
            product, gram = product @ factor, factor @ gram @ factor
        step = step @ product if is_tall else product @ step
        variable.assign_sub(learning_rate * 0.2 * math.sqrt(max(sides)) * tf.reshape(step, variable.shape))


def optimizer_for(settings: TrainingSettings, updates: int) -> keras.Optimizer:
    if settings.optimizer == "sgd":
        return keras.optimizers.SGD(settings.learning_rate, settings.momentum)
    warm_up = max(1, updates // 20)
    rate, decay = settings.learning_rate, max(1, updates - warm_up)
    schedule = CosineDecay(rate / 30, decay, warmup_target=rate, warmup_steps=warm_up)
    kind = Muon if settings.optimizer == "muon" else FusedAdamW
    return kind(schedule, weight_decay=settings.weight_decay)
