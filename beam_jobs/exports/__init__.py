"""`tfshard export`: rewrites a dataset's records with the keys that TensorFlow's Model Garden reads."""
