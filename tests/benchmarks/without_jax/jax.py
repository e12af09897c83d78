"""TensorFlow imports JAX if it is installed. Only the tests need JAX, so no peer should wait for it."""

raise ImportError("JAX is hidden from the benchmarks")
