"""The elements of `load` for single-label datasets: values, shapes, counts and option errors."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import readers
from schemas.images.limits import is_too_large_to_pad
from tests.helpers import convert_quietly, make_image, write_tree
from tests.readers.helpers import collect_ids, get_load_error, parametrize_cache, read_records_by_id


@parametrize_cache
@pytest.mark.parametrize(
    "scale, scale_pixels",
    [
        pytest.param("unit", lambda pixels: pixels / 255, id="unit"),
        pytest.param("signed", lambda pixels: pixels / 127.5 - 1, id="signed"),
        pytest.param(None, lambda pixels: pixels, id="unscaled"),
    ],
)
def test_epoch_yields_every_record_once(uniform, cache, scale, scale_pixels):
    dataset = readers.load(uniform, scale=scale, extras="id", cache=cache)
    assert len(dataset) == 4
    assert dataset.element_spec[0] == tf.TensorSpec([None, 12, 16, 3], "float32" if scale else "uint8")

    remaining_records = read_records_by_id(uniform)
    for images, labels, extras in dataset.as_numpy_iterator():
        for image, label, record_id in zip(images, labels, extras["id"], strict=True):
            record = remaining_records.pop(record_id.decode())
            assert label == record.label
            assert np.allclose(image, scale_pixels(record.image), atol=1e-6)
            if scale:
                assert np.abs(image).max() <= 1
    assert not remaining_records


@pytest.mark.parametrize(
    "options, expected_steps, expected_first_dimension",
    [
        pytest.param({"drop_remainder": True}, 3, 32, id="drop_remainder"),
        pytest.param({"drop_remainder": True, "cache": False}, 3, 32, id="drop_remainder_streamed"),
        pytest.param(
            {"batch_size": np.int32(40), "repeat": np.int8(2), "seed": np.uint8(1), "size": np.int64(4)},
            6,
            None,
            id="numpy_integers",
        ),
        pytest.param(
            {"shard": (np.int64(1), np.int64(2)), "start_epoch": np.int32(1), "batch_size": 10**6},
            1,
            None,
            id="batch_larger_than_shard",
        ),
        pytest.param({"drop_remainder": True, "transform": tf.image.flip_up_down}, 3, 32, id="transform"),
        pytest.param({"batch_size": None}, 100, 12, id="unbatched"),
        pytest.param({"batch_size": 7, "repeat": 3}, 45, None, id="repeat"),
        pytest.param({"split": "train+validation", "batch_size": 25}, 5, None, id="two_splits"),
        pytest.param({"shard": (0, 200)}, 0, None, id="empty_shard"),
    ],
)
def test_cardinality_and_static_shape_are_exact(uniform, options, expected_steps, expected_first_dimension):
    dataset = readers.load(uniform, **options)
    assert len(dataset) == expected_steps
    assert sum(1 for _ in dataset) == expected_steps
    assert dataset.element_spec[0].shape[0] == expected_first_dimension


def test_label_modes_encode_the_same_labels(uniform):
    def load_labels(label_mode):
        _, labels = next(iter(readers.load(uniform, "validation", label_mode=label_mode)))
        return labels.numpy()

    class_indices = load_labels("int")
    assert np.array_equal(load_labels("one_hot"), np.eye(2)[class_indices])
    binary_labels = load_labels("binary")
    assert np.array_equal(binary_labels, class_indices[:, None])
    assert binary_labels.dtype == np.float32


def test_repeat_true_is_infinite(uniform):
    assert readers.load(uniform, repeat=True).cardinality() == tf.data.INFINITE_CARDINALITY


@pytest.mark.parametrize("scale, black_level", [(None, 0), ("signed", -1)], ids=["unscaled", "signed"])
def test_varying_sizes_are_padded_with_black(varied, scale, black_level):
    remaining_records = read_records_by_id(varied)
    dataset = readers.load(varied, batch_size=6, scale=scale, extras=["id", "height", "width"])
    for images, _, extras in dataset.as_numpy_iterator():
        heights = extras["height"]
        widths = extras["width"]
        assert images.shape[1:] == (max(heights), max(widths), 3)
        for image, record_id, height, width in zip(images, extras["id"], heights, widths, strict=True):
            stored_image = remaining_records.pop(record_id.decode()).image
            assert np.allclose(image[:height, :width], stored_image / 127.5 - 1 if scale else stored_image, atol=1e-6)
            assert (image[height:] == black_level).all()
            assert (image[:, width:] == black_level).all()
    assert not remaining_records


@pytest.mark.parametrize("fixture_name", ["varied", "uniform"])
def test_ragged_batch_holds_unpadded_images(request, fixture_name):
    directory = request.getfixturevalue(fixture_name)
    images, _ = next(iter(readers.load(directory, ragged=True, shuffle=False, scale=None, batch_size=4)))
    assert isinstance(images, tf.RaggedTensor)
    for image, record in zip(images, readers.records(directory)[:4], strict=True):
        assert np.array_equal(image.to_tensor(), record.image)


def test_oversized_padded_batch_is_rejected_before_reading(tmp_path):
    source = write_tree(tmp_path / "src", "a/small.jpg", {"a/large.jpg": make_image(size=(1500, 2000))})
    directory = convert_quietly(source)["output"]

    error = get_load_error(directory)
    assert error.code == "padded_batch_too_large"
    assert "size=" in str(error)
    assert is_too_large_to_pad(readers.info(directory).largest_shape)

    assert len(list(readers.load(directory, batch_size=None))) == 2
    resized_images, _ = next(iter(readers.load(directory, size=8)))
    assert resized_images.shape == (2, 8, 8, 3)


@pytest.mark.parametrize("worker_count, cache", [(2, True), (7, False)], ids=["2_cached", "7_streamed"])
def test_workers_partition_the_split(raw, worker_count, cache):
    all_ids = []
    for worker_index in range(worker_count):
        all_ids += collect_ids(readers.load(raw, shard=(worker_index, worker_count), extras="id", cache=cache))
    assert sorted(all_ids) == sorted(read_records_by_id(raw))


@pytest.mark.parametrize(
    "batch_size, drop_remainder, expected_record_count",
    [
        pytest.param(32, False, 100, id="extra_record_fits"),
        pytest.param(11, False, 99, id="extra_record_would_add_a_partial_batch"),
        pytest.param(17, True, 51, id="extra_record_would_complete_a_batch"),
    ],
)
def test_equal_steps_gives_all_workers_the_same_length(uniform, batch_size, drop_remainder, expected_record_count):
    options = {"batch_size": batch_size, "drop_remainder": drop_remainder, "equal_steps": True, "extras": "id"}
    datasets = [readers.load(uniform, shard=(worker_index, 3), **options) for worker_index in range(3)]
    assert len({len(dataset) for dataset in datasets}) == 1
    assert len({record_id for dataset in datasets for record_id in collect_ids(dataset)}) == expected_record_count


@pytest.mark.parametrize(
    "values, dtype, expected_values",
    [
        pytest.param((0, 1), "float32", (0, 1), id="unit_float32"),
        pytest.param((-1, 1), "float64", (0, 1), id="signed_float64"),
        pytest.param((0, 255), "float32", (0, 1), id="8_bit_range_in_float32"),
        pytest.param((0, 65535), "uint16", (0, 1), id="uint16"),
        pytest.param((0, 1), "bool", (0, 1), id="bool"),
        pytest.param((0, 51), "int64", (0, 0.2), id="8_bit_range_in_int64"),
    ],
)
def test_arrays_are_scaled_by_their_value_range(tmp_path, values, dtype, expected_values):
    np.savez(tmp_path / "data.npz", x=np.array([[values]] * 2, dtype), y=[0, 1])
    directory = convert_quietly(tmp_path / "data.npz")["output"]
    assert readers.info(directory).value_range == values
    images, _ = next(iter(readers.load(directory)))
    assert np.allclose(images[0, 0, :, 0], expected_values)


def test_standardized_data_loads_only_unscaled(tmp_path):
    np.savez(tmp_path / "data.npz", x=np.array([[[-2.5, 3]]] * 2, "f4"), y=[0, 1])
    convert_quietly(tmp_path / "data.npz")
    assert "scale=None" in str(get_load_error("data"))
    images, _ = next(iter(readers.load("data", scale=None)))
    assert images[0, 0, :, 0].numpy().tolist() == [-2.5, 3]


def test_missing_catalog_dataset_names_the_command():
    with pytest.raises(readers.DatasetError, match="make convert DATASET=cifar10") as caught:
        readers.cifar10()
    assert caught.value.code == "dataset_not_found"


@pytest.mark.parametrize(
    "options, expected_code, expected_text",
    [
        pytest.param({"split": "valid"}, "unknown_split", "train, validation", id="split"),
        pytest.param({"shard": (2, 2)}, "invalid_integer", "0 to 1", id="shard_index"),
        pytest.param({"shard": 2}, "invalid_shard", "(index, count)", id="shard_not_a_pair"),
        pytest.param({"batch_size": 0}, "invalid_integer", "batch_size", id="batch_size"),
        pytest.param({"augment": ["rotate"]}, "invalid_choice", "crop, flip", id="augment"),
        pytest.param({"start_epoch": -1}, "invalid_integer", "start_epoch", id="start_epoch"),
        pytest.param({"extras": ["coarse_label"]}, "invalid_choice", "id, height", id="extras"),
        pytest.param({"fold": 0}, "no_folds", "--folds", id="fold"),
    ],
)
def test_invalid_option_error_names_valid_values(uniform, options, expected_code, expected_text):
    error = get_load_error(uniform, **options)
    assert error.code == expected_code
    assert expected_text in str(error)


def test_invalid_scale_error_names_valid_values(uniform):
    assert "unit, signed" in str(get_load_error(uniform, scale="255"))


@pytest.fixture
def partly_labelled(tmp_path):
    """A dataset whose test split has no labels."""
    source = write_tree(tmp_path / "src", "train/a/1.png", "train/b/2.png", "test/3.png", "test/4.png")
    return convert_quietly(source)["output"]


def test_unlabelled_split_loads_without_labels(partly_labelled):
    [images] = readers.load(partly_labelled, "test", label_mode=None, scale=None)
    assert np.array_equal(images, [record.image for record in readers.records(partly_labelled, "test")])
    both_splits = readers.load(partly_labelled, "train+test", label_mode=None, shuffle=False, extras="id")
    assert collect_ids(both_splits)[2:] == ["test/3.png", "test/4.png"]


@pytest.mark.parametrize("split, label_mode", [("test", "binary"), ("test", "one_hot"), ("train+test", "int")])
def test_label_mode_is_rejected_for_an_unlabelled_split(partly_labelled, split, label_mode):
    error = get_load_error(partly_labelled, split, label_mode=label_mode)
    assert error.code == "unlabelled_split"
    assert "label_mode=None" in str(error)


@pytest.mark.parametrize("convert_options", [{"color": "gray"}, {"encoding": "raw"}], ids=["gray_png", "rgb_raw"])
def test_16_bit_images_keep_their_values(tmp_path, convert_options):
    # The values are so low that, in an array source, they would be taken for 8-bit values.
    ramp = np.tile(np.arange(0, 240, 6, dtype=np.uint16), (20, 1))[..., None]
    source = write_tree(tmp_path / "src", {"a/1.png": tf.io.encode_png(ramp).numpy()})
    directory = convert_quietly(source, depth=16, **convert_options)["output"]
    resized_ramp = tf.image.resize(ramp, [10, 20], antialias=True).numpy()
    assert np.allclose(readers.records(directory, size=(10, 20))[0].image, resized_ramp, atol=1)

    for options, expected_dtype, expected_image, tolerance in [
        ({"scale": None}, "uint16", ramp, 0),
        ({}, "float32", ramp / 65535, 1e-9),
        ({"scale": (60, 180)}, "float32", np.clip((ramp - 60.0) / 120, 0, 1), 1e-6),
        ({"scale": None, "size": (10, 20)}, "uint16", resized_ramp, 1),
    ]:
        [(loaded_image, _)] = readers.load(directory, batch_size=None, **options).as_numpy_iterator()
        for image in (loaded_image, readers.preprocess(directory, source / "a/1.png", **options)):
            assert image.dtype == expected_dtype
            assert np.allclose(image, expected_image, rtol=1e-6, atol=tolerance)


def test_load_works_inside_tf_function(uniform):
    """A parameter server strategy traces the function that creates its datasets."""

    @tf.function(autograph=False)
    def count_records():
        return readers.load(uniform).reduce(0, lambda count, batch: count + tf.size(batch[1]))

    assert count_records() == 100


def test_small_model_learns_the_sample_dataset():
    convert_quietly("sample", validation=0.25)
    keras.utils.set_random_seed(0)
    layers = keras.layers
    model = keras.Sequential(
        [layers.Conv2D(16, 3, strides=2, activation="relu"), layers.GlobalMaxPooling2D(), layers.Dense(5)]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.02), loss, metrics=["accuracy"])
    history = model.fit(
        readers.sample(augment=["flip"]),
        validation_data=readers.sample("val"),
        class_weight=readers.info("sample").class_weights,
        epochs=10,
        shuffle=False,
        verbose=0,
    )
    assert history.history["val_accuracy"][-1] > 0.7
