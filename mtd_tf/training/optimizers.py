"""The optimizer of a member, and its schedule."""

from typing import Any

import keras
import tensorflow as tf

from mtd_tf.training.settings import TrainingSettings


class FusedAdamW(keras.optimizers.AdamW):
    """Keras's AdamW in one kernel per weight. On a small network, its many ops cost as much as the gradient."""

    def update_step(self, gradient: tf.Tensor, variable: Any, learning_rate: tf.Tensor) -> None:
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


def optimizer_for(settings: TrainingSettings, updates: int) -> keras.Optimizer:
    if settings.optimizer == "sgd":
        return keras.optimizers.SGD(settings.learning_rate)
    warm_up = max(1, updates // 20)
    schedule = keras.optimizers.schedules.CosineDecay(
        settings.learning_rate / 30,
        max(1, updates - warm_up),
        warmup_target=settings.learning_rate,
        warmup_steps=warm_up,
    )
    return FusedAdamW(schedule, weight_decay=settings.weight_decay)
