"""Reads exports as Model Garden's trainer does.

    python trainer.py DIRECTORY

DIRECTORY/cases is a pickled dict of the arguments of `read_export`, and its results are pickled to DIRECTORY/results
under the same keys. It needs its own process, because importing Model Garden changes TensorFlow's and Keras's state.
"""

import pickle
import sys
from pathlib import Path

import official.vision  # noqa: F401  (it registers the experiments)
import tensorflow as tf
from official.core import input_reader, task_factory, train_utils
from official.vision.dataloaders import classification_input, segmentation_input, tf_example_decoder
from official.vision.dataloaders.tf_example_label_map_decoder import TfExampleDecoderLabelMap

BATCH_SIZE_OVERRIDES = "task.train_data.global_batch_size=2,task.validation_data.global_batch_size=3"


def to_numpy(tensors):
    def to_dense_array(tensor):
        dense_tensor = tf.sparse.to_dense(tensor) if isinstance(tensor, tf.SparseTensor) else tensor
        return dense_tensor.numpy()

    return tf.nest.map_structure(to_dense_array, tensors)


def create_decoders(experiment, task_config, label_map_path):
    """For detection there are two: one reads the class indices, and one maps the class names."""
    if experiment.startswith("retinanet"):
        return [tf_example_decoder.TfExampleDecoder(), TfExampleDecoderLabelMap(label_map_path)]
    if experiment.startswith("seg"):
        return [segmentation_input.Decoder()]
    return [classification_input.Decoder(is_multilabel=task_config.train_data.is_multilabel)]


def read_export(experiment, config_path, label_map_path):
    options = train_utils.ParseConfigOptions(experiment, [config_path], params_override=BATCH_SIZE_OVERRIDES)
    task_config = train_utils.parse_configuration(options, print_return=False).task
    task = task_factory.get_task(task_config)
    decoders = create_decoders(experiment, task_config, label_map_path)
    records = tf.data.TFRecordDataset(sorted(input_reader.match_files(task_config.train_data.input_path)))
    return {
        "class_count": task_config.model.num_classes,
        "examples_by_decoder": [list(map(to_numpy, records.map(decoder.decode))) for decoder in decoders],
        "train_batch": to_numpy(next(iter(task.build_inputs(task_config.train_data)))),
        "validation_batches": [to_numpy(batch) for batch in task.build_inputs(task_config.validation_data)],
    }


if __name__ == "__main__":
    directory = Path(sys.argv[1])
    cases = pickle.loads((directory / "cases").read_bytes())
    results = {name: read_export(*arguments) for name, arguments in cases.items()}
    (directory / "results").write_bytes(pickle.dumps(results))
