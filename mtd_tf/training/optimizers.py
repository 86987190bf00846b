"""The optimizer of a member, and its schedule."""

import math
from typing import Any

import keras
import tensorflow as tf

from mtd_tf.training.settings import TrainingSettings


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
        numbers = (
            self.beta_1**step,
            self.beta_2**step,
            learning_rate,
            self.beta_1,
            self.beta_2,
            self.epsilon,
        )
        beta1_power, beta2_power, lr, beta1, beta2, epsilon = (tf.cast(n, variable.dtype) for n in numbers)
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=self._momentums[place].handle,
            v=self._velocities[place].handle,
            beta1_power=beta1_power,
            beta2_power=beta2_power,
            lr=lr,
            beta1=beta1,
            beta2=beta2,
            epsilon=epsilon,
            grad=tf.cast(gradient, variable.dtype),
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
        for _ in range(4):  # Newton and Schulz's iteration, on the shorter side.
            square = tf.matmul(step, step, transpose_a=is_tall, transpose_b=not is_tall)
            factor = a * tf.eye(min(sides)) + b * square + c * square @ square
            step = step @ factor if is_tall else factor @ step
        variable.assign_sub(learning_rate * 0.2 * math.sqrt(max(sides)) * tf.reshape(step, variable.shape))


def optimizer_for(settings: TrainingSettings, updates: int) -> keras.Optimizer:
    if settings.optimizer == "sgd":
        return keras.optimizers.SGD(settings.learning_rate, settings.momentum)
    warm_up = max(1, updates // 20)
    schedule = keras.optimizers.schedules.CosineDecay(
        settings.learning_rate / 30,
        max(1, updates - warm_up),
        warmup_target=settings.learning_rate,
        warmup_steps=warm_up,
    )
    return (Muon if settings.optimizer == "muon" else FusedAdamW)(
        schedule, weight_decay=settings.weight_decay
    )
