"""The source for TFRecord files: other tools' records, TensorFlow Datasets, and tfshard's own datasets and exports."""
