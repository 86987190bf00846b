"""`Hardened`, the Keras model that attacks each batch before it trains on it.

This module loads while Keras is imported, so that saved files open. It imports the rest of the package on first use.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Self

import keras
import tensorflow as tf

from mtd_tf.core.errors import InputError
from mtd_tf.defense.classifiers import is_pool, network_of
from mtd_tf.defense.distributed import DistributedFit

if TYPE_CHECKING:
    from mtd_tf.hardening.adversary import Adversary


@keras.saving.register_keras_serializable(package="mtd_tf")
class Hardened(DistributedFit, keras.Model):
    """Hardens `network` in place: `fit` attacks each batch inside the graph, and trains on the result.

    Compile and fit it as you would the network, with any optimizer, loss, metrics, callbacks and data. It answers
    as the network does. The metrics that you compile are taken on clean inputs, and the loss on attacked ones.
    `val_robust_accuracy` is the accuracy under a longer attack than the training one, always at the whole budget.
    Use it to choose a checkpoint. It is an upper bound: only the figure of `mtd_tf.audit` counts.

    Args:
        network: A Keras classifier of one array. It may give logits, a softmax or one sigmoid.
        epsilon: The attacker's budget, as `mtd_tf.audit` reads it. For images, a share of the pixel range, such as
            `0.3` or `"8/255"`. For other arrays, an amount in their own unit.
        norm: `"linf"`, which is the default, `"l2"` or `"l0"`.
        value_range: The lowest and highest valid value. For images, `None` reads it from the data.
        threat: The same three as the keys `epsilon`, `norm` and `range`, in a mapping or a YAML file. For images,
            also `sticker`, `rotation`, `shift`, `brightness`, `contrast`, `blur` and `jpeg`.
        transforms: Your own changes to images, as `mtd_tf.audit` takes them. A saved file does not hold them.
        modality: `"image"` or `"signal"`, where an array could be either. It decides the unit of `epsilon`.
        method: `"pgd"`, `"trades"`, `"n-fgsm"`, `"interval"` or `"plain"`.
        attack_steps: Steps of the attack that makes each training batch, and the views and stickers that it tries.
            By default 3, and 6 once a value may move by over a quarter of its range.
        ramp: The share of the first `fit` over which the budget grows from zero. It takes at most 2,000 steps.
        overshoot: Train against this multiple of the budget, which makes up for the short attack.
        clean_weight: The share of the loss that is taken on clean inputs. Not for `"trades"`.
        beta: For `"trades"`: the weight of robustness against clean accuracy.

    Example:

    >>> network = keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(10, activation="softmax")])
    >>> hardened = mtd_tf.Hardened(network, epsilon=0.1)
    >>> hardened.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    >>> history = hardened.fit(x_test, y_test, validation_split=0.2, verbose=0)
    >>> "val_robust_accuracy" in history.history
    True
    """

    hardens_network = True

    def __init__(
        self,
        network: keras.Model,
        epsilon: float | str | None = None,
        *,
        norm: str | None = None,
        value_range: tuple[float, float] | None = None,
        threat: Mapping[str, Any] | str | Path | None = None,
        transforms: Sequence[Callable[..., Any]] = (),
        modality: str | None = None,
        method: str = "pgd",
        attack_steps: int | None = None,
        ramp: float = 0.3,
        overshoot: float = 1.1,
        clean_weight: float = 0.0,
        beta: float = 3.0,
        **kwargs: Any,
    ) -> None:
        from mtd_tf.hardening.budget import checked_settings

        if not isinstance(network, keras.Model) or network_of(network) is not network or is_pool(network):
            raise InputError(
                "`network` must be one Keras classifier; for a pool, wrap each member. "
                f"Received: {type(network).__name__}"
            )
        # The network's policy tells `compile` whether to scale the loss.
        super().__init__(**{"dtype": network.dtype_policy, "autocast": False, **kwargs})
        training = {"method": method, "ramp": ramp, "overshoot": overshoot}
        training |= {"clean_weight": clean_weight, "beta": beta}
        training |= {} if attack_steps is None else {"attack_steps": attack_steps}
        stated: dict[str, Any] = {"epsilon": epsilon, "norm": norm, "range": value_range}
        stated["transforms"] = [transforms] if callable(transforms) else transforms or None
        limits, settings = checked_settings(threat, stated, training)
        if limits.physical:
            self.supports_jit = False  # XLA has no kernels to turn or compress an image.
        # Out of sight of Keras, which would track and save these.
        self._setup = SimpleNamespace(threat=limits, settings=settings, modality=modality)
        self._setup.budget = self._setup.adversary = None
        self.network = network
        # Weights, so that every kind of checkpoint resumes them. A share of 0 means that no ramp has begun.
        scalar = {
            "shape": (),
            "initializer": "zeros",
            "dtype": "float32",
            "trainable": False,
            "autocast": False,
        }
        self.budget_share = self.add_weight(name="budget_share", **scalar)
        self.is_misled = self.add_weight(name="is_misled", **scalar)
        self._robust_accuracy = keras.metrics.Mean(name="robust_accuracy")
        self.built = network.built

    def build(self, input_shape: Any) -> None:
        if not self.network.built:
            self.network(keras.Input(input_shape[1:]))

    def get_build_config(self) -> dict[str, Any] | None:
        """Keras restores an optimizer's state only for a model that has one."""
        return {"built": True} if self.built else None

    def build_from_config(self, config: dict[str, Any]) -> None:
        """The network has been built from its own config."""

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        return self.network(inputs, training=training)

    def prepare(self, x: Any, y: Any = None, callbacks: Any = None) -> keras.callbacks.Callback:
        """Reads the unit of `epsilon` from the data, and builds the network. `fit` and `evaluate` call this.

        Args:
            x: Inputs, or a dataset of batches, of which only the first are read.
            y: The labels, unless `x` holds them.
            callbacks: Those of the coming `fit`.

        Returns:
            The callback that ramps the budget and guards the training. It goes after the others.
        """
        from mtd_tf.hardening.adversary import Adversary
        from mtd_tf.hardening.budget import read_budget, read_scenes, sample_of
        from mtd_tf.hardening.schedule import Schedule

        setup, sample = self._setup, sample_of(x, y)
        if not self.built:
            with self.distribute_strategy.scope():
                self.build((None, *sample.x.shape[1:]))
        setup.budget = setup.budget or read_budget(self.network, sample, setup.threat, setup.modality)
        setup.budget.check_unit(sample.x)
        if setup.adversary is None:
            scenes = read_scenes(setup.threat, setup.budget, sample.x)
            setup.adversary = Adversary(
                self.network, setup.budget, setup.settings, sample.x.shape[1:], scenes
            )
        return Schedule(self, setup.adversary, x, sample, callbacks)

    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: Any = "auto",
        callbacks: Sequence[keras.callbacks.Callback] | None = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> keras.callbacks.History:
        """As `keras.Model.fit`, on attacked batches."""
        x, schedule = self._prepared(x, y, callbacks)
        if validation_data is not None:
            pair = validation_data if isinstance(validation_data, tuple | list) else (validation_data, None)
            peeked, _ = self._prepared(*pair[:2])
            validation_data = validation_data if peeked is pair[0] else peeked
        callbacks = [*schedule.callbacks, schedule]
        return super().fit(
            x, y, batch_size, epochs, verbose, callbacks, validation_split, validation_data, *args, **kwargs
        )

    def evaluate(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As `keras.Model.evaluate`. It also gives `robust_accuracy`, and the loss is that under attack."""
        if not kwargs.get("_use_cached_eval_dataset"):  # `fit` has checked its validation data.
            x, _ = self._prepared(x, y)
        return super().evaluate(x, y, *args, **kwargs)

    def train_on_batch(self, x: Any, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As `keras.Model.train_on_batch`. Only `fit` ramps the budget."""
        self.prepare(x, y)
        return super().train_on_batch(x, y, *args, **kwargs)

    def test_on_batch(self, x: Any, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As `evaluate`, on one batch."""
        self.prepare(x, y)
        return super().test_on_batch(x, y, *args, **kwargs)

    def _prepared(self, x: Any, y: Any, callbacks: Any = None) -> tuple[Any, Any]:
        """`x`, with none of its batches used up, and what `prepare` gives."""
        from mtd_tf.hardening.budget import peeked

        x, start = peeked(x)
        return x, self.prepare(start, y, callbacks)

    def _adversary(self) -> "Adversary":
        if self._setup.adversary is None:
            raise InputError(
                "The unit of epsilon is read from the data. Call `fit`, or `prepare(x, y)` first."
            )
        return self._setup.adversary

    def _share(self) -> tf.Tensor:
        share = tf.convert_to_tensor(self.budget_share)
        return self._setup.settings.overshoot * tf.where(share > 0, share, 1.0)

    def attacked(self, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        """For a custom train step: the attacked batch to train on."""
        return self._adversary().attacked(x, y, self._share(), tf.convert_to_tensor(self.is_misled) > 0)

    def training_loss(
        self,
        x: tf.Tensor,
        attacked: tf.Tensor,
        y: tf.Tensor,
        loss_of: Callable[[tf.Tensor], tf.Tensor],
        sample_weight: tf.Tensor | None = None,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """For a custom train step: the method's loss and the attacked output. `loss_of` is the loss of an output."""
        return self._adversary().loss(x, attacked, y, self._share(), loss_of, sample_weight)

    def withstands(self, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        """For a custom test step: whether each input stays right under the validation attack."""
        return self._adversary().validated(x, y)[1]

    def train_step(self, data: Any) -> dict[str, tf.Tensor]:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        adversary, weights = self._adversary(), self.trainable_weights
        if tf.executing_eagerly() and adversary.loss_reads_graph:
            return adversary.compiled(Hardened.train_step, self)(data)
        self.compute_metrics(x, y, self(x, training=False), sample_weight)
        attacked = self.attacked(x, y)

        def loss_of(output: tf.Tensor) -> tf.Tensor:
            return self._compute_loss(x, y, output, sample_weight, training=True)

        # In a graph, `tf.gradients` also passes through bounds, and avoids a slow kernel of oneDNN.
        with tf.GradientTape(watch_accessed_variables=tf.executing_eagerly()) as tape:
            loss, output = self.training_loss(x, attacked, y, loss_of, sample_weight)
            scaled = self.optimizer.scale_loss(loss)
        differentiate = tape.gradient if tf.executing_eagerly() else tf.gradients
        slopes = differentiate(scaled, [weight.value for weight in weights])
        self.optimizer.apply_gradients(zip(slopes, weights, strict=True))
        return self._logs(loss, adversary.is_right(output, y))

    def test_step(self, data: Any) -> dict[str, tf.Tensor]:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        worst, withstands = self._adversary().validated(x, y)
        # After this pass, the network's own losses are of this graph.
        self.compute_metrics(x, y, self(x, training=False), sample_weight)
        output = self._adversary().as_output(worst)
        return self._logs(self._compute_loss(x, y, output, sample_weight, training=False), withstands)

    def _logs(self, loss: tf.Tensor, is_right: tf.Tensor) -> dict[str, tf.Tensor]:
        # Keras gives each replica its share of the loss.
        replicas = tf.distribute.get_strategy().num_replicas_in_sync
        self._loss_tracker.update_state(loss * replicas, sample_weight=tf.shape(is_right)[0])
        self._robust_accuracy.update_state(tf.cast(is_right, tf.float32))
        return self.get_metrics_result()

    def get_config(self) -> dict[str, Any]:
        from mtd_tf.modalities.image.physical.views import name_of

        setup = self._setup
        threat = json.loads(setup.threat.model_dump_json(exclude_unset=True, exclude={"transforms"}))
        if transforms := setup.threat.physical.get("transforms"):
            threat["transforms"] = [*map(name_of, transforms)]
        return {
            "name": self.name,
            "network": keras.saving.serialize_keras_object(self.network),
            "threat": threat,
            "modality": setup.modality,
            "budget": setup.budget and setup.budget.model_dump(mode="json"),
            **setup.settings.model_dump(exclude_unset=True),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        from mtd_tf.hardening.budget import Budget, unsaved_transform

        config = dict(config)
        network, budget = keras.saving.deserialize_keras_object(config.pop("network")), config.pop("budget")
        transforms = [*map(unsaved_transform, config["threat"].get("transforms", ()))]
        model = cls(network, transforms=transforms, **config)
        model._setup.budget = budget and Budget(**budget)
        return model
