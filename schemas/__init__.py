"""The stored format. The writer and the readers share this package, which imports neither Beam nor TensorFlow."""

from schemas.errors import BadImage, DatasetError, TfshardError, UsageError

__all__ = ["BadImage", "DatasetError", "TfshardError", "UsageError"]
