"""Measures one reader on one dataset, and prints the results as JSON.

    python measure_reader.py READER PATH [SIZE]

It runs as a script, so that PYTHONPATH can point it at the `readers` of an earlier release.
"""

import json
import random
import resource
import statistics
import sys
import time

import readers

TIMED_EPOCH_COUNT = 3
MAX_RANDOM_READ_COUNT = 20_000


def measure_record_rates(path):
    """Returns the records per second of `readers.records`, for sequential and for random access."""
    records = readers.records(path)
    random_indices = random.Random(0).sample(range(len(records)), min(len(records), MAX_RANDOM_READ_COUNT))
    rates = {}
    for access, iterable in (("sequential", records), ("random", map(records.__getitem__, random_indices))):
        start_time = time.perf_counter()
        record_count = sum(1 for _ in iterable)
        rates[access] = record_count / (time.perf_counter() - start_time)
    return rates


def measure_memory_over_trials(path, size):
    """Returns the peak megabytes after 10 and 100 datasets, each read once and dropped, as in a parameter search."""
    peak_megabytes = {}
    for trial in range(1, 101):
        next(iter(readers.load(path, size=size)))
        if trial in (10, 100):
            peak_megabytes[trial] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return peak_megabytes


def measure_load_rate(reader_name, path, size):
    """Returns the seconds until the first batch, and the median images per second after a warm-up epoch.

    The batches are consumed inside TensorFlow, as Keras's `fit` consumes them.
    """
    import read_peers
    import tensorflow as tf

    tfshard_loaders = {
        "load": lambda path, size: readers.load(path, size=size),
        "uncached": lambda path, size: readers.load(path, size=size, cache=False),
        "augment": lambda path, size: readers.load(path, size=size, augment=["crop", "flip"]),
        "transform": lambda path, size: readers.load(path, transform=read_peers.create_crop_and_flip(size)),
    }
    load_dataset = (tfshard_loaders | read_peers.PEERS)[reader_name]
    start_time = time.perf_counter()
    dataset = load_dataset(path, size)
    next(iter(dataset))
    first_batch_seconds = time.perf_counter() - start_time

    count_images = tf.function(lambda: dataset.reduce(0, lambda count, batch: count + tf.shape(batch[1])[0]))
    rates = []
    for _ in range(1 + TIMED_EPOCH_COUNT):
        start_time = time.perf_counter()
        image_count = int(count_images())
        rates.append(image_count / (time.perf_counter() - start_time))
    return {"rate": statistics.median(rates[1:]), "first_batch_seconds": first_batch_seconds}


def main(reader_name, path, size_text=None):
    size = int(size_text) if size_text else None
    match reader_name:
        case "records":
            results = measure_record_rates(path)
        case "trials":
            results = measure_memory_over_trials(path, size)
        case _:
            results = measure_load_rate(reader_name, path, size)
    print(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
