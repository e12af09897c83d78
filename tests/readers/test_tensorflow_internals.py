"""The private API and undocumented behaviour of TensorFlow on which `readers.tfdata.internals` relies.

A failure here after an upgrade of TensorFlow means that `internals` must be adapted.
"""

import re

import pytest
import tensorflow as tf

from readers.tfdata import internals
from tests.helpers import ROOT


@pytest.fixture
def global_seed():
    tf.random.set_seed(1)
    yield 1
    tf.random.set_seed(None)


def test_only_internals_imports_private_tensorflow_modules():
    paths = [path for package in ("beam_jobs", "readers", "schemas") for path in (ROOT / package).rglob("*.py")]
    private_use = re.compile(r"tensorflow\.python|\btf\.compat\.v1|\btf(\.\w+)*\._")
    assert [path for path in paths if private_use.search(path.read_text())] == [ROOT / "readers/tfdata/internals.py"]


def test_local_variable_is_a_cpu_variable_of_changeable_shape():
    variable = internals.create_local_variable([], tf.float32, tf.TensorShape([None]))
    variable.assign([1.0, 2.0])
    assert isinstance(variable, tf.Variable), "ResourceVariable is no longer a tf.Variable"
    assert variable.numpy().tolist() == [1.0, 2.0]
    assert variable.device.endswith("CPU:0")
    assert not variable.trainable


def test_local_variable_is_not_mirrored_by_a_strategy():
    with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
        assert isinstance(tf.Variable(0), tf.distribute.DistributedValues)
        variable = internals.create_local_variable(0, tf.int64)
    assert not isinstance(variable, tf.distribute.DistributedValues), "ResourceVariable now uses variable creators"


def test_map_function_hides_the_global_seed(global_seed):
    dataset = tf.data.Dataset.range(8).map(internals.make_map_function(lambda _: tf.random.uniform([])))
    first_values, second_values = (list(dataset.as_numpy_iterator()) for _ in range(2))
    assert first_values != second_values, "clearing the traced graph's seed no longer hides the global seed"


def test_map_function_leaves_the_global_seed_for_other_functions(global_seed):
    tf.data.Dataset.range(8).map(internals.make_map_function(lambda index: index))
    dataset = tf.data.Dataset.range(8).map(lambda _: tf.random.uniform([]))
    first_values, second_values = (list(dataset.as_numpy_iterator()) for _ in range(2))
    assert first_values == second_values, "the global seed was cleared, or no longer restarts ops for each iterator"


def test_map_function_is_traced_without_autograph():
    def branch_on_tensor(index):
        return index if index > 0 else -index

    with pytest.raises(tf.errors.OperatorNotAllowedInGraphError):
        tf.data.Dataset.range(1).map(internals.make_map_function(branch_on_tensor))
