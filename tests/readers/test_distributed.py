"""`load` in real subprocesses: distribution strategies, the tf.data service, Keras backends and interpreter exit."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import keras
import numpy as np
import pytest
import tensorflow as tf

import readers
from tests.helpers import ROOT, convert_quietly, find_free_port, run_process, run_python, write_pets
from tests.readers.helpers import parametrize_cache

JAX_ENVIRONMENT = {"KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cpu"}

# On `one_hot_images`, each training step adds 1 to the weight of every record in the batch.
COUNTING_MODEL_CODE = """
def create_counting_model():
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((1, 64, 1)), keras.layers.Flatten(), dense])
    model.compile(keras.optimizers.SGD(1.0), lambda labels, outputs: -keras.ops.sum(outputs))
    return model
"""

CLUSTER_RESOLVER_SCRIPT = """
import json, sys, tensorflow as tf, readers
directory, worker_index, *addresses = sys.argv[1:]
cluster = tf.train.ClusterSpec({"worker": addresses})
resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
    cluster, task_type="worker", task_id=int(worker_index), rpc_layer="grpc"
)
strategy = tf.distribute.MultiWorkerMirroredStrategy(resolver)
tf.random.set_seed(int(worker_index))
ids_by_epoch = []
for cache in (True, False):
    with strategy.scope():
        dataset = strategy.experimental_distribute_dataset(readers.load(directory, extras="id", cache=cache))
    for _ in range(2):
        batches = [strategy.experimental_local_results(extras["id"])[0] for *_, extras in dataset]
        ids_by_epoch.append([record_id.decode() for batch in batches for record_id in batch.numpy()])
print(json.dumps(ids_by_epoch))
"""

KERAS_DISTRIBUTION_SCRIPT = f"""
import json, sys, jax
directory, address = sys.argv[1:3]
worker_index = int(sys.argv[3])
jax.distributed.initialize(
    address, 2, worker_index, cluster_detection_method="deactivate", coordinator_bind_address=address
)
import keras, numpy as np, readers
{COUNTING_MODEL_CODE}
keras.utils.set_random_seed(worker_index)
counts = []
for auto_shard, options in [(True, dict()), (False, dict(shard=(worker_index, 2), equal_steps=True))]:
    keras.distribution.set_distribution(keras.distribution.DataParallel(auto_shard_dataset=auto_shard))
    model = create_counting_model()
    model.fit(readers.load(directory, batch_size=8, drop_remainder=True, **options), epochs=2, shuffle=False, verbose=0)
    counts.append(np.asarray(model.weights[0].value.addressable_data(0)).ravel().tolist())
print(json.dumps(counts))
"""

SERVICE_WORKER_SCRIPT = """
import sys, tensorflow as tf
service = tf.data.experimental.service
service.WorkerServer(service.WorkerConfig(sys.argv[1])).join()
"""

JAX_SCRIPT = f"""
import keras, readers, sys, tensorflow as tf
tf.config.set_visible_devices([], "GPU")
{COUNTING_MODEL_CODE}
model = create_counting_model()
model.fit(readers.load(sys.argv[1], batch_size=10), epochs=2, shuffle=False, verbose=0)
print(keras.backend.backend(), model.predict(readers.load(sys.argv[1], label_mode=None), verbose=0).ravel().tolist())
"""

DETERMINISM_AND_EXIT_SCRIPT = """
import keras, readers, sys, tensorflow as tf
from readers.tfdata import blocks
keras.utils.set_random_seed(0)
tf.config.experimental.enable_op_determinism()
try:
    readers.load(sys.argv[1], transform=tf.image.random_flip_left_right)
except readers.UsageError as error:
    print(error.code)
options = {"size": 64, "augment": "flip", "transform": tf.image.stateless_random_flip_up_down}
iterators = [iter(readers.load(sys.argv[1], cache=cache, **options)) for cache in (True, False)]
blocks._can_tensorflow_open = lambda directory: False  # as for S3, where TensorFlow's threads call into Python
iterators.append(iter(readers.load(sys.argv[1], cache=False, shuffle=False)))
print([len(next(iterator)[0]) for iterator in iterators])
"""


@pytest.fixture(scope="module")
def one_hot_images(tmp_path_factory):
    """A dataset of 64 records, each with one white pixel at a different position."""
    root = tmp_path_factory.mktemp("one_hot")
    np.savez(root / "data.npz", x=255 * np.eye(64, dtype="u1")[:, None], y=np.arange(64) % 2)
    return convert_quietly(root / "data.npz", shards=2, output=root / "out")["output"]


@contextmanager
def start_python(*arguments, **environment):
    """Yields a Python subprocess, and kills it on exit."""
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def run_workers(workers):
    """Runs `start_python` contexts concurrently, and returns the JSON in the last output line of each."""
    with ExitStack() as stack:
        processes = [stack.enter_context(worker) for worker in workers]
        return [json.loads(process.communicate(timeout=200)[0].splitlines()[-1]) for process in processes]


def find_free_address():
    return f"127.0.0.1:{find_free_port()}"


@pytest.mark.cluster
def test_multi_worker_example_reads_each_record_once(uniform):
    cluster = {"worker": [find_free_address() for _ in range(2)]}
    configs = [json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}}) for index in range(2)]
    first_report, second_report = run_workers(
        start_python(ROOT / "examples/multi_worker.py", uniform, TF_CONFIG=config) for config in configs
    )
    assert sorted(first_report["ids"] + second_report["ids"]) == sorted(readers.ids(uniform))
    assert first_report["weights"] == second_report["weights"]
    assert first_report["weights"] != 0


@pytest.mark.cluster
def test_workers_with_a_cluster_resolver_partition_each_epoch(uniform):
    addresses = [find_free_address() for _ in range(2)]
    first_worker_epochs, second_worker_epochs = run_workers(
        start_python("-c", CLUSTER_RESOLVER_SCRIPT, uniform, index, *addresses) for index in range(2)
    )
    assert len(first_worker_epochs) == 4
    for first_ids, second_ids in zip(first_worker_epochs, second_worker_epochs, strict=True):
        assert sorted(first_ids + second_ids) == sorted(readers.ids(uniform))
    assert set(first_worker_epochs[0]) != set(first_worker_epochs[1])  # cached
    assert set(first_worker_epochs[2]) != set(first_worker_epochs[3])  # streamed


@pytest.mark.cluster
def test_keras_distribution_reads_each_record_once_per_epoch(one_hot_images):
    address = find_free_address()
    counts_by_worker = run_workers(
        start_python("-c", KERAS_DISTRIBUTION_SCRIPT, one_hot_images, address, index, **JAX_ENVIRONMENT)
        for index in range(2)
    )
    expected_counts = [2.0] * 64
    assert counts_by_worker == [[expected_counts, expected_counts]] * 2


@pytest.fixture(scope="module")
def service_address():
    """The address of a tf.data service whose only worker is another process."""
    dispatcher = tf.data.experimental.service.DispatchServer()
    with start_python("-c", SERVICE_WORKER_SCRIPT, dispatcher.target.removeprefix("grpc://")):
        yield dispatcher.target
    dispatcher.stop()


@pytest.mark.cluster
@parametrize_cache
def test_data_service_feeds_fit_and_reshuffles(one_hot_images, service_address, cache):
    service = tf.data.experimental.service
    dataset = readers.load(one_hot_images, batch_size=8, repeat=True, cache=cache)
    dataset = dataset.apply(service.distribute(service.ShardingPolicy.OFF, service_address))
    namespace = {"keras": keras}
    exec(COUNTING_MODEL_CODE, namespace)
    model = namespace["create_counting_model"]()

    model.fit(dataset, steps_per_epoch=8, epochs=3, shuffle=False, verbose=0)

    assert model.get_weights()[0].ravel().tolist() == [3.0] * 64
    first_epoch, second_epoch = np.split(np.concatenate([images for images, _ in dataset.take(16)]), 2)
    assert not np.array_equal(first_epoch, second_epoch)


def test_fit_and_predict_run_on_jax(one_hot_images):
    assert run_python(JAX_SCRIPT, one_hot_images, env=os.environ | JAX_ENVIRONMENT) == f"jax {[2.0] * 64}\n"


def test_op_determinism_and_exit_within_an_epoch(raw):
    result = run_process(sys.executable, "-c", DETERMINISM_AND_EXIT_SCRIPT, raw, timeout=120)
    assert result.returncode == 0
    assert result.stdout == "stateful_transform\n[32, 32, 32]\n"
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    "is_pretrained",
    [pytest.param(False, id="small_network"), pytest.param(True, id="pretrained", marks=pytest.mark.cluster)],
)
def test_training_example_runs(tmp_path, is_pretrained):
    convert_quietly("flowers", from_path=write_pets(tmp_path / "src"), size=32)
    weights_path = tmp_path / "w.weights.h5"
    if is_pretrained:
        backbone = keras.applications.MobileNetV2((32, 32, 3), include_top=False, weights=None, pooling="avg")
        backbone.save_weights(weights_path)
    script = f"import runpy; runpy.run_path({str(ROOT / 'examples/train.py')!r}, run_name='__main__')"
    output = run_python(script, "--epochs=1", f"--weights={weights_path}")
    assert "Validation accuracy: " in output
    assert ("small network" in output) != is_pretrained
