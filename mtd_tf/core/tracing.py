"""Graph functions for inner loops, which call a small network many thousands of times."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context


class Traced:
    """A function of tensors that is traced once, on first use, and then called without `tf.function`'s checks.

    Matching the arguments to a signature takes as long as running a small network, and holds Python's lock.
    An eager call records nothing on a `GradientTape`.

    Args:
        function: Returns a tensor or a nest of tensors.
        specs: A `TensorSpec`, or a nest of them, for each argument.

    Example:

    >>> Traced(lambda x: 2 * x, tf.TensorSpec([None]))([1, 2]).numpy().tolist()
    [2.0, 4.0]
    """

    def __init__(self, function: Callable[..., Any], *specs: Any) -> None:
        self._function = tf.function(function, input_signature=specs, autograph=False)
        self.specs = specs
        self._dtypes = [spec.dtype for spec in tf.nest.flatten(specs)]
        self._is_nested = any(map(tf.nest.is_nested, specs))
        self._ready: tuple[bytes, list[tf.Tensor], Any, int] | None = None

    @property
    def concrete(self) -> Any:
        """The `ConcreteFunction`, whose graph can be inspected."""
        return self._function.get_concrete_function()

    def __call__(self, *arguments: Any) -> Any:
        if not tf.executing_eagerly():
            return self._function(*arguments)
        if self._ready is None:
            graph = self.concrete
            self._ready = graph.name, graph.captured_inputs, graph.structured_outputs, len(graph.outputs)
        name, captured, structure, count = self._ready
        flat = tf.__internal__.nest.flatten_up_to(self.specs, arguments) if self._is_nested else arguments
        tensors = [tf.convert_to_tensor(*pair) for pair in zip(flat, self._dtypes, strict=True)]
        return tf.nest.pack_sequence_as(
            structure, context.context().call_function(name, tensors + captured, count)
        )
