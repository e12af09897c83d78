"""Trains a linear classifier for one epoch, synchronously on the workers that TF_CONFIG names.

Run `python multi_worker.py DATASET` on each worker. It prints the ids that the worker read and the norm of the weights.
"""

import json
import sys

import tensorflow as tf

import readers

LEARNING_RATE = 0.1


def main(dataset: str) -> None:
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    info = readers.info(dataset)

    def load_worker_shard(context: tf.distribute.InputContext) -> tf.data.Dataset:
        shard = (context.input_pipeline_id, context.num_input_pipelines)
        return readers.load(dataset, shard=shard, equal_steps=True, size=32, extras=["id"])

    with strategy.scope():
        channel_count = info.largest_shape[2]
        initial_weights = tf.zeros((channel_count, len(info.classes)))
        weights = tf.Variable(initial_weights, aggregation=tf.VariableAggregation.MEAN)

    def update_weights(images: tf.Tensor, labels: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            logits = tf.reduce_mean(images, axis=[1, 2]) @ weights
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        weights.assign_sub(LEARNING_RATE * tape.gradient(loss, weights))

    @tf.function
    def run_train_step(images: tf.Tensor, labels: tf.Tensor) -> None:
        strategy.run(update_weights, args=(images, labels))

    record_ids = []
    for images, labels, extras in strategy.distribute_datasets_from_function(load_worker_shard):
        run_train_step(images, labels)
        for replica_ids in strategy.experimental_local_results(extras["id"]):
            record_ids += [record_id.decode() for record_id in replica_ids.numpy()]
    print(json.dumps({"ids": record_ids, "weights": float(tf.norm(weights))}))


if __name__ == "__main__":
    main(sys.argv[1])
