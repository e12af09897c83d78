"""The tf.data pipeline behind `load`, built from TensorFlow's own ops. `pipeline` connects the stages."""
