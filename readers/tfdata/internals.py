"""Every use of TensorFlow's private API or undocumented behaviour.

`tests/readers/test_tensorflow_internals.py` checks each assumption, so that a change in TensorFlow fails there first.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import ResourceVariable


def make_map_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `function` for `Dataset.map` and similar methods, so that it is traced without AutoGraph or global seed.

    AutoGraph would add a second to the first call of `load`.
    """

    @tf.autograph.experimental.do_not_convert
    def map_function(*arguments: Any) -> Any:
        _clear_graph_seed()
        return function(*arguments)

    return map_function


def _clear_graph_seed() -> None:
    """Hides the global seed from the function that is being traced, and from no other.

    TensorFlow combines the global seed with each op's seed, which would give workers different orders. It also
    restarts a seeded random op for each new iterator, which would give every epoch the same augmentation.
    """
    tf.compat.v1.get_default_graph().seed = None


def create_local_variable(value: Any, dtype: tf.DType, shape: tf.TensorShape | None = None) -> tf.Variable:
    """Returns a CPU variable for state that outlives an iterator.

    It bypasses variable creators: under a distribution strategy, `tf.Variable` would return a mirrored variable.
    """
    with tf.device("CPU:0"):
        return ResourceVariable(value, trainable=False, dtype=dtype, shape=shape)
