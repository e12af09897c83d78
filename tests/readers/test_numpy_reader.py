"""`records` and `preprocess`, which need no TensorFlow."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import readers
from tests.helpers import convert_quietly, flip_bit, list_shard_files, make_image, run_python, write_pets

POOL_SCRIPT = """
import multiprocessing, readers, sys
directory, start_method = sys.argv[1:]
records = readers.records(directory)
records[0]  # creates a shard reader before the workers start
with multiprocessing.get_context(start_method).Pool(2) as pool:
    print([record.id for record in pool.map(records.__getitem__, range(len(records)))])
"""

GRAIN_SCRIPT = """
import grain, readers, sys
from absl import flags
flags.FLAGS(["program"])
source = readers.records(sys.argv[1])
sampler = grain.samplers.IndexSampler(len(source), shuffle=True, seed=0, num_epochs=1)
loader = grain.DataLoader(data_source=source, sampler=sampler, operations=[grain.transforms.Batch(10)], worker_count=2)
batches = list(loader)
print(batches[0].image.shape, len({record_id for batch in batches for record_id in batch.id}))
"""

PYTORCH_SCRIPT = """
import readers, sys, torch
batches = list(torch.utils.data.DataLoader(readers.records(sys.argv[1]), batch_size=10, shuffle=True, num_workers=2))
print(tuple(batches[0].image.shape), len({record_id for batch in batches for record_id in batch.id}))
"""


def test_indexing_matches_iteration(raw):
    records = readers.records(raw)
    iterated_records = list(records)
    assert len(records) == len(iterated_records) == 1500
    for index in (0, 1, 749, 750, np.int64(1499), -1):
        assert records[index].id == iterated_records[index].id
        assert np.array_equal(records[index].image, iterated_records[index].image)
    assert [record.id for record in records[5:9]] == [record.id for record in iterated_records[5:9]]
    with pytest.raises(IndexError):
        records[1500]


def test_raw_images_are_writeable(raw):
    assert readers.records(raw)[0].image.flags.writeable


def test_records_can_be_pickled_after_use(varied):
    records = readers.records(varied)
    expected_ids = [record.id for record in records]
    assert pickle.loads(pickle.dumps(records))[3].id == expected_ids[3]


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_process_pool_reads_records(varied, start_method):
    expected_ids = [record.id for record in readers.records(varied)]
    assert run_python(POOL_SCRIPT, varied, start_method) == f"{expected_ids}\n"


def test_grain_reads_records_with_workers(uniform):
    assert run_python(GRAIN_SCRIPT, uniform) == "(10, 12, 16, 3) 100\n"


def test_pytorch_reads_records_with_workers(uniform):
    pytest.importorskip("torch", reason="PyTorch is large, so it is not among the test dependencies")
    assert run_python(PYTORCH_SCRIPT, uniform) == "(10, 12, 16, 3) 100\n"


@pytest.mark.parametrize("is_block_verified", [False, True], ids=["first_read", "second_read"])
def test_indexing_detects_damage(raw, tmp_path, is_block_verified):
    directory = shutil.copytree(raw, tmp_path / "copy")
    records = readers.records(directory)
    if is_block_verified:
        records[0]
    first_train_shard = list_shard_files(directory)[2]
    flip_bit(first_train_shard, 500)
    with pytest.raises(readers.DatasetError, match=first_train_shard.name):
        records[0]


def test_indexing_detects_a_replaced_dataset(tmp_path):
    """The new shard has the name, size and offsets of the old one, and valid CRCs."""
    np.savez(tmp_path / "data.npz", x=np.zeros((4, 2, 2), "u1"), y=[0, 1, 0, 1])
    records = readers.records(convert_quietly(tmp_path / "data.npz")["output"])
    records[0]
    np.savez(tmp_path / "data.npz", x=np.zeros((4, 2, 2), "u1"), y=[1, 0, 1, 0])
    convert_quietly(tmp_path / "data.npz")
    with pytest.raises(readers.DatasetError, match="replaced"):
        records[1]


@pytest.mark.parametrize(
    "convert_options",
    [
        pytest.param({"size": 10, "fit": "pad"}, id="letterboxed"),
        pytest.param({"size": "8x12", "color": "gray", "encoding": "raw"}, id="gray_raw"),
        pytest.param({}, id="original_size"),
    ],
)
@pytest.mark.parametrize(
    "load_options, tolerance",
    [
        pytest.param({}, 1e-6, id="defaults"),
        pytest.param({"size": 6, "fit": "crop", "scale": "signed"}, 1.01 / 127.5, id="resized"),
        pytest.param({"scale": None}, 1e-6, id="unscaled"),
    ],
)
def test_preprocess_matches_load(varied, convert_options, load_options, tolerance):
    source = Path(varied).with_name("src")
    directory = convert_quietly(source, **convert_options)["output"]
    dataset = readers.load(directory, batch_size=None, extras="id", **load_options)
    for loaded_image, _, extras in dataset.as_numpy_iterator():
        image = readers.preprocess(directory, source / extras["id"].decode(), **load_options)
        assert image.dtype == loaded_image.dtype
        assert np.allclose(image, loaded_image, atol=tolerance)


@pytest.fixture
def signed_images(tmp_path):
    """The images of a dataset named "data": float32 arrays of 5 x 6 values in [-1, 1]."""
    images = np.random.default_rng(0).uniform(-1, 1, (2, 5, 6)).astype("f4")
    np.savez(tmp_path / "data.npz", x=images, y=[0, 1])
    convert_quietly(tmp_path / "data.npz")
    return images


def test_preprocess_converts_a_file_to_match_an_array_dataset(signed_images, tmp_path):
    gray_dataset = convert_quietly(write_pets(tmp_path / "src"), size="5x6", color="gray", encoding="raw")["output"]
    expected_image = readers.preprocess(gray_dataset, make_image())
    assert np.allclose(readers.preprocess("data", make_image()), expected_image, atol=1e-6)


def test_preprocess_keeps_the_values_of_an_array(signed_images):
    assert np.array_equal(readers.preprocess("data", signed_images[0], scale=None), signed_images[0, :, :, None])


def test_preprocess_rejects_an_array_of_another_dtype(signed_images):
    with pytest.raises(readers.UsageError, match="float32") as caught:
        readers.preprocess("data", signed_images[0].astype("f8"))
    assert caught.value.code == "incompatible_array"


def test_preprocess_rejects_html(signed_images):
    with pytest.raises(readers.BadImage, match="web page"):
        readers.preprocess("data", b"<html>")
