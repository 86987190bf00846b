import numpy as np
import tensorflow as tf

from mtd_tf.core.threads import in_threads
from mtd_tf.core.tracing import Traced


def test_a_function_is_traced_once_for_all_sizes_and_threads_and_reads_current_weights():
    weight, traces = tf.Variable(2.0), []

    def scaled(columns, shift):
        traces.append(columns)
        return {"sum": weight * columns["b"] + shift, "first": columns["a"]}

    column = tf.TensorSpec([None])
    traced = Traced(scaled, {"a": column, "b": column}, tf.TensorSpec(()))
    found = in_threads(lambda rows: traced({"b": np.ones(rows), "a": np.zeros(rows)}, 1.0), [1, 2, 3])
    assert [part["sum"].numpy().tolist() for part in found] == [[3.0], [3.0] * 2, [3.0] * 3]
    weight.assign(5.0)
    assert traced({"a": [7.0], "b": [1.0]}, 0.0)["sum"].numpy().tolist() == [5.0]
    assert len(traces) == 1


def test_it_can_be_called_inside_another_graph():
    double = Traced(lambda x: 2 * x, tf.TensorSpec([None]))
    assert Traced(lambda x: double(x) + 1, tf.TensorSpec([None]))([3.0]).numpy().tolist() == [7.0]
