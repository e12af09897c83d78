"""Sources of arrays: NumPy, idx and CIFAR files."""

import gzip
import os
import pickle
import struct

import numpy as np
import pytest
from PIL import Image

import readers
from beam_jobs.cli import arguments
from schemas.errors import AmbiguousInputError, RejectionCode
from tests.beam_jobs.scan_helpers import get_scan_error, scan_labels
from tests.helpers import (
    compute_psnr,
    convert_quietly,
    flip_bit,
    get_convert_error,
    get_ignored_counts,
    get_real_data_path,
    read_records,
    read_rejection_codes,
    write_cifar,
    write_tree,
)

IMAGES = np.random.default_rng(0).integers(0, 256, (6, 8, 10, 3), np.uint8)
GRAY_IMAGES = IMAGES[..., :1]
LABELS = np.array([0, 1, 2, 2, 1, 0])


def read_rows(report, split="train"):
    """Returns the images and the labels of a split, in the order of the source array."""
    records = sorted(readers.records(report["output"], split), key=lambda record: int(record.id.rpartition("#")[2]))
    return np.array([record.image for record in records]), [record.label for record in records]


def assert_split_equals(report, expected_images, expected_labels, split="train"):
    images, labels = read_rows(report, split)
    assert images.dtype == expected_images.dtype
    assert np.array_equal(images, expected_images)
    assert labels == list(expected_labels)


def get_interpretation_options(error):
    """Returns the options that select each interpretation of an `AmbiguousInputError`, as keyword arguments."""
    assert isinstance(error, AmbiguousInputError)
    commands = [
        arguments.parse_arguments(["convert", "source", *interpretation.arguments])
        for interpretation in error.interpretations
    ]
    return [
        {name: value for name, value in command.options.items() if value and name != "source"} for command in commands
    ]


def save_npy_files(directory, **arrays):
    directory.mkdir(exist_ok=True)
    for name, array in arrays.items():
        np.save(directory / f"{name}.npy", array)
    return directory


def encode_idx(array):
    header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
    return header + array.astype("u1").tobytes()


@pytest.fixture
def save_npz(tmp_path):
    def save_arrays(save_function=np.savez, **arrays):
        save_function(tmp_path / "data.npz", **arrays)
        return tmp_path / "data.npz"

    return save_arrays


@pytest.mark.parametrize("save_function", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "keys",
    ["x_train y_train x_test y_test", "train_images train_labels test_images test_labels", "xtrain ytrain xtest ytest"],
)
def test_splits_are_inferred_from_keys(save_npz, keys, save_function):
    test_images = IMAGES[:2] + 1
    test_labels = LABELS[3:5]
    arrays = dict(zip(keys.split(), (IMAGES, LABELS, test_images, test_labels), strict=True))
    report = convert_quietly(save_npz(save_function, **arrays))
    assert_split_equals(report, IMAGES, LABELS)
    assert_split_equals(report, test_images, test_labels, "test")


@pytest.mark.parametrize("keys", ["X y", "images labels", "arr_0 arr_1", "arr_1 arr_0", "faces who"])
def test_single_pair_is_inferred_for_any_keys(save_npz, keys):
    images_key, labels_key = keys.split()
    report = convert_quietly(save_npz(**{images_key: IMAGES, labels_key: LABELS}))
    assert_split_equals(report, IMAGES, LABELS)


@pytest.mark.parametrize(
    "source_images, expected_images",
    [
        pytest.param(IMAGES[..., 0], GRAY_IMAGES, id="NHW"),
        pytest.param(IMAGES.transpose(0, 3, 1, 2).copy(), IMAGES, id="NCHW"),
        pytest.param(IMAGES[:, None, :, :, 0], GRAY_IMAGES, id="N1HW"),
        pytest.param(np.asfortranarray(IMAGES), IMAGES, id="fortran-order"),
        pytest.param(IMAGES.astype(">u2") * 257, IMAGES.astype("u2") * 257, id="big-endian-uint16"),
        pytest.param(IMAGES.astype(">f4"), IMAGES.astype("f4"), id="big-endian-float32"),
        pytest.param(IMAGES.astype("i8"), IMAGES.astype("i8"), id="int64"),
        pytest.param(IMAGES / 255, IMAGES / 255, id="float64"),
        pytest.param(IMAGES[..., 0] > 99, GRAY_IMAGES > 99, id="bool"),
    ],
)
def test_shapes_and_dtypes_are_stored_exactly(save_npz, source_images, expected_images):
    assert_split_equals(convert_quietly(save_npz(x=source_images, y=LABELS)), expected_images, LABELS)


@pytest.mark.parametrize(
    "labels",
    [
        pytest.param(LABELS[:, None], id="column"),
        pytest.param(np.eye(3)[LABELS], id="one-hot"),
        pytest.param(LABELS.astype("f4"), id="float"),
        pytest.param(np.array(["a", "b", "c"])[LABELS], id="str"),
        pytest.param(np.array([b"a", b"b", b"c"])[LABELS], id="bytes"),
        pytest.param(np.array(["a", "b", "c"], object)[LABELS], id="object"),
    ],
)
def test_label_encodings_give_the_same_class_indices(save_npz, labels):
    assert_split_equals(convert_quietly(save_npz(x=IMAGES, y=labels)), IMAGES, LABELS)


def test_integer_labels_keep_their_values(save_npz):
    odd_labels = LABELS * 2 + 1
    report = convert_quietly(save_npz(x=IMAGES, y=odd_labels))
    assert_split_equals(report, IMAGES, odd_labels)
    assert report["classes"] == list("012345")


def test_very_sparse_labels_are_renumbered(save_npz):
    scan = scan_labels(save_npz(x=IMAGES, y=np.where(LABELS == 2, 999_999, LABELS)))
    assert scan.classes == ["0", "1", "999999"]
    assert "999999 is label 2" in scan.notes


def test_one_based_labels_index_the_class_list(save_npz, tmp_path):
    class_file = write_tree(tmp_path, {"names": "p\nq\nr"}) / "names"
    scan = scan_labels(save_npz(x=IMAGES, y=LABELS + 1), classes=class_file)
    assert list(scan.class_indices.values()) == list(LABELS)
    assert "from 1" in scan.notes


def test_row_index_is_not_inferred_to_be_the_labels(save_npz):
    path = save_npz(x=IMAGES, order=np.arange(6))
    error = get_scan_error(path)
    assert error.code == "ambiguous_label_array"
    assert [len(scan_labels(path, **options).classes) for options in get_interpretation_options(error)] == [6, 1]


def test_ids_are_unique_across_splits_and_a_rerun_cannot_drop_a_split(save_npz):
    report = convert_quietly(save_npz(x_train=IMAGES, y_train=LABELS, x_test=IMAGES[:2], y_test=LABELS[:2]))
    ids = [record.id for _, record in read_records(report)]
    assert len(set(ids)) == 8
    assert ids[-2:] == ["data.npz:x_test#0", "data.npz:x_test#1"]

    error = get_convert_error(save_npz(x_train=np.tile(IMAGES, (2, 1, 1, 1)), y_train=np.tile(LABELS, 2)))
    assert error.code == "split_removed"
    assert "split test" in str(error)


def save_npz_files(directory, file_names):
    for name in file_names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        np.savez(directory / name, x=IMAGES, y=LABELS)
    return directory


@pytest.mark.parametrize(
    "file_names",
    [
        pytest.param(["digits-train.npz", "letters-train.npz"], id="prefixes"),
        pytest.param(["fashion/train.npz", "mnist/train.npz"], id="directories"),
        pytest.param(["ants.npz", "bees.npz"], id="no-splits"),
        pytest.param(["train.npz", "mnist/train.npz"], id="nested"),
    ],
)
def test_unrelated_datasets_are_ambiguous(tmp_path, file_names):
    source = save_npz_files(tmp_path / "source", file_names)
    error = get_scan_error(source)
    assert error.code == "multiple_array_datasets"
    for name, options in zip(file_names, get_interpretation_options(error), strict=True):
        assert name in error.problem
        assert list(scan_labels(source, **options).labels) == [f"{name}#{row}" for row in range(6)]
    assert len(scan_labels(source, keys=[f"train={name}:x,{name}:y" for name in file_names]).labels) == 12


def test_numbered_files_are_batches_of_one_dataset(tmp_path):
    source = save_npz_files(tmp_path / "source", ["part_1.npz", "part_2.npz"])
    assert len(scan_labels(source).labels) == 12


@pytest.mark.parametrize(
    "source_images",
    [
        pytest.param(IMAGES, id="HWC"),
        pytest.param(IMAGES[..., 0], id="HW"),
        pytest.param(IMAGES.transpose(0, 3, 1, 2).astype(">f4"), id="CHW-big-endian"),
    ],
)
def test_directory_with_one_npy_file_per_image(tmp_path, source_images):
    source = tmp_path / "source"
    for index, image in enumerate(source_images):
        class_directory = source / "ab"[index % 2]
        class_directory.mkdir(parents=True, exist_ok=True)
        np.save(class_directory / f"{index}.npy", image)
    (source / "a/6.npy").write_bytes(b"cut")

    report = convert_quietly(source, max_rejected=0.2)
    assert report["class_counts"] == {"train": [3, 3]}
    assert read_rejection_codes(report) == {"a/6.npy": RejectionCode.DAMAGED_FILE}
    for _, record in read_records(report):
        index = int(record.id[2])
        assert np.array_equal(record.image, IMAGES[index, :, :, : record.image.shape[2]])


def test_more_image_files_than_array_files_are_ambiguous(save_npz, tmp_path):
    save_npz(x=IMAGES, y=LABELS)
    write_tree(tmp_path, "docs/sample.png")
    assert scan_labels(tmp_path).ignored_counts == {"image beside the arrays": 1}

    write_tree(tmp_path, "docs/other.png")
    error = get_scan_error(tmp_path)
    assert error.code == "images_or_arrays"
    assert [len(scan_labels(tmp_path, **options).labels) for options in get_interpretation_options(error)] == [2, 6]


def test_mixed_array_formats_are_ambiguous(save_npz, tmp_path):
    save_npz(x=IMAGES, y=LABELS)
    write_cifar(tmp_path)
    error = get_scan_error(tmp_path)
    assert error.code == "mixed_array_formats"
    assert [len(scan_labels(tmp_path, **options).labels) for options in get_interpretation_options(error)] == [6, 40]


def test_letterbox_padding_is_black_in_signed_arrays(save_npz):
    signed_images = IMAGES / 127.5 - 1
    path = save_npz(x=signed_images.astype("f4"), y=LABELS)
    images, _ = read_rows(convert_quietly(path, size=np.int64(10), fit="pad", seed=np.int32(1)))
    assert (images[:, 0] == -1).all()
    assert np.allclose(images[:, 1:9], signed_images, atol=1e-5)


def test_class_names_come_from_the_file_or_an_option(save_npz, tmp_path):
    assert convert_quietly(save_npz(x=IMAGES, y=LABELS, class_names=["z", "y", "x"]))["classes"] == ["z", "y", "x"]
    (tmp_path / "names").write_text("p\nq\nr\n")
    report = convert_quietly(save_npz(x=IMAGES, y=LABELS), classes=tmp_path / "names", name="explicit")
    assert report["classes"] == ["p", "q", "r"]


@pytest.mark.parametrize(
    "images, labels, expected_code",
    [
        pytest.param(IMAGES, LABELS[:5], "invalid_label_shape", id="too-few-labels"),
        pytest.param(IMAGES.reshape(6, -1), LABELS, "no_image_array", id="flattened-images"),
    ],
)
def test_invalid_shapes_are_refused(save_npz, images, labels, expected_code):
    assert get_convert_error(save_npz(x=images, y=labels)).code == expected_code


@pytest.mark.parametrize(
    "labels, expected_code, expected_text",
    [
        pytest.param(LABELS / 4, "invalid_label", "label 0.25", id="fraction"),
        pytest.param(LABELS - 1, "invalid_label", "label -1", id="negative"),
        pytest.param(np.eye(3)[LABELS] / 2, "invalid_label_array", "3 columns", id="not-one-hot"),
    ],
)
def test_invalid_label_values_are_refused(save_npz, labels, expected_code, expected_text):
    error = get_convert_error(save_npz(x=IMAGES, y=labels))
    assert error.code == expected_code
    assert expected_text in str(error)
    assert "--target" in str(error)


def test_ambiguous_images_are_listed_and_resolved_by_keys(save_npz):
    path = save_npz(scans=IMAGES, masks=IMAGES + 1, age=LABELS + 1, grade=LABELS)
    error = get_convert_error(path)
    assert error.code == "ambiguous_image_array"
    assert "scans uint8 (6, 8, 10, 3)" in error.problem
    assert "grade int64 (6,)" in error.problem
    assert [options["keys"] for options in get_interpretation_options(error)] == [
        [f"train=data.npz:{images},data.npz:{labels}"] for images in ("scans", "masks") for labels in ("age", "grade")
    ]
    assert_split_equals(convert_quietly(path, keys="train=scans,grade"), IMAGES, LABELS)


def test_each_interpretation_pairs_corresponding_arrays_in_all_splits(save_npz):
    arrays = {"x": IMAGES, "age": LABELS + 1, "grade": LABELS}
    path = save_npz(**{f"{name}_{split}": array for split in ("train", "test") for name, array in arrays.items()})
    error = get_scan_error(path)
    assert error.code == "ambiguous_label_array"
    assert [options["keys"] for options in get_interpretation_options(error)] == [
        [f"{split}=data.npz:x_{split},data.npz:{labels}_{split}" for split in ("train", "test")]
        for labels in ("age", "grade")
    ]


def test_array_without_a_split_beside_a_train_array_is_ambiguous(tmp_path):
    source = save_npy_files(tmp_path / "source", x_train=IMAGES, y_train=LABELS, x=IMAGES + 1, y=LABELS)
    error = get_scan_error(source)
    assert error.code == "ambiguous_array_split"
    scans = [scan_labels(source, **options) for options in get_interpretation_options(error)]
    assert [scan.labels["x.npy#1"] for scan in scans] == [("train", "1"), ("validation", "1"), ("test", "1")]
    assert [len(scan.labels) for scan in scans] == [12, 12, 12]


def test_one_label_array_for_several_image_arrays_is_ambiguous(tmp_path):
    source = save_npy_files(tmp_path / "source", x_1=IMAGES, x_2=IMAGES + 1, y=LABELS)
    error = get_scan_error(source)
    assert error.code == "ambiguous_image_array"
    assert get_interpretation_options(error) == [{"keys": ["train=x_1.npy,y.npy"]}, {"keys": ["train=x_2.npy,y.npy"]}]


def test_splits_are_inferred_from_file_names(tmp_path):
    source = save_npy_files(tmp_path / "source", x_test=IMAGES[3:])
    np.savez(source / "training-images.npz", images=IMAGES, labels=LABELS)
    np.savez(source / "validation-images.npz", IMAGES[:3])
    np.savez(source / "validation-labels.npz", LABELS[:3])
    (source / "README").write_text("text")

    report = convert_quietly(source)
    assert_split_equals(report, IMAGES, LABELS)
    assert_split_equals(report, IMAGES[:3], LABELS[:3], "validation")
    assert_split_equals(report, IMAGES[3:], [-1] * 3, "test")
    assert get_ignored_counts(report) == {"not an array": 1}


def test_invalid_rows_are_rejected(save_npz):
    images = (IMAGES / 255).astype("f4")
    images[1, 0, 0, 0] = np.nan
    one_hot_labels = np.eye(3)[LABELS]
    one_hot_labels[2] = 1
    report = convert_quietly(save_npz(x=images, y=one_hot_labels), max_rejected=0.5)
    assert read_rejection_codes(report) == {
        "data.npz#1": RejectionCode.INVALID_VALUES,
        "data.npz#2": RejectionCode.MULTIPLE_LABELS,
    }


def test_damaged_or_truncated_npz_is_refused(save_npz):
    path = save_npz(x=IMAGES, y=LABELS)
    flip_bit(path, 500)
    assert get_convert_error(path).code == "damaged_array_file"
    os.truncate(path, 900)
    assert get_convert_error(path).code == "damaged_array_file"


@pytest.mark.parametrize("source_images", [IMAGES, (IMAGES / 255).astype("f4")], ids=["uint8", "float32"])
def test_size_color_and_encoding_options_apply_to_arrays(save_npz, source_images):
    report = convert_quietly(save_npz(x=source_images, y=LABELS), size="4x6", color="gray", encoding="png")
    images, _ = read_rows(report)
    expected = [Image.fromarray(image).convert("L").resize((6, 4), Image.Resampling.BILINEAR) for image in IMAGES]
    assert images.shape == (6, 4, 6, 1)
    assert compute_psnr(images[..., 0], expected) > 45


@pytest.mark.parametrize("compress", [bytes, gzip.compress], ids=["plain", "gzip"])
def test_idx_files(tmp_path, compress):
    image_data = encode_idx(IMAGES[..., 0])
    source = write_tree(tmp_path / "source", {"train-images.idx3-ubyte": image_data})  # a duplicate
    for split in ("train", "t10k"):
        (source / f"{split}-images-idx3-ubyte").write_bytes(compress(image_data))
        (source / f"{split}-labels-idx1-ubyte").write_bytes(compress(encode_idx(LABELS)))
    report = convert_quietly(source)
    assert_split_equals(report, GRAY_IMAGES, LABELS)
    assert_split_equals(report, GRAY_IMAGES, LABELS, "test")

    test_images_path = source / "t10k-images-idx3-ubyte"
    assert_split_equals(convert_quietly(test_images_path), GRAY_IMAGES, LABELS, "test")

    test_images_path.write_bytes(compress(image_data)[:-20])
    error = get_convert_error(source)
    assert error.code == "damaged_array_file"
    assert test_images_path.name in str(error)


def test_custom_data_in_the_cifar_binary_layout(tmp_path):
    record_counts = [(f"data_batch_{number}.bin", 5) for number in range(1, 12)] + [("test_batch.bin", 4)]
    expected = write_cifar(tmp_path / "source", record_counts)
    report = convert_quietly(tmp_path / "source")
    assert report["classes"] == ["a", "b", "c"]
    assert report["splits"] == {"train": 55, "test": 4}
    for _, record in read_records(report):
        expected_image, expected_label = expected[record.id]
        assert np.array_equal(record.image, expected_image)
        assert record.label == expected_label


def test_cifar_label_without_a_class_name_is_refused(tmp_path):
    write_cifar(tmp_path / "source")
    (tmp_path / "source/batches.meta.txt").write_text("a\nb\n")
    error = get_convert_error(tmp_path / "source")
    assert error.code == "unnamed_label"
    assert "data_batch_1.bin#2" in str(error)
    assert "label 2" in str(error)


def test_truncated_cifar_batch_is_refused(tmp_path):
    write_cifar(tmp_path / "source")
    os.truncate(tmp_path / "source/test_batch.bin", 5000)
    error = get_convert_error(tmp_path / "source")
    assert error.code == "invalid_cifar_batch"
    assert "test_batch.bin has 5000 bytes" in str(error)
    assert "3073" in str(error)


def test_several_cifar_class_files_are_ambiguous(tmp_path):
    write_cifar(tmp_path)
    (tmp_path / "batches.meta.txt").rename(tmp_path / "classes.txt")
    (tmp_path / "names.txt").write_text("p\nq\nr\n")
    error = get_scan_error(tmp_path)
    assert error.code == "ambiguous_class_file"
    class_lists = [scan_labels(tmp_path, **options).classes for options in get_interpretation_options(error)]
    assert class_lists == [["a", "b", "c"], ["p", "q", "r"]]


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_pickled_cifar_batches(tmp_path, protocol):
    images = np.random.default_rng(0).integers(0, 256, (6, 32, 32, 3), np.uint8)
    batch = {b"data": images.transpose(0, 3, 1, 2).reshape(6, -1), b"labels": list(LABELS), b"filenames": [b"a"] * 6}
    metadata = {"label_names": ["x", "y", "z"]}
    contents = {"data_batch_1": pickle.dumps(batch, protocol), "batches.meta": pickle.dumps(metadata, protocol)}
    report = convert_quietly(write_tree(tmp_path / "source", contents))
    assert_split_equals(report, images, LABELS)
    assert report["classes"] == ["x", "y", "z"]


def test_class_names_from_a_real_python_2_pickle(tmp_path):
    metadata = get_real_data_path("arrays/cifar10_python_meta/batches.meta").read_bytes()
    batch = pickle.dumps({"data": np.zeros((1, 3072), np.uint8), "labels": [0]})
    source = write_tree(tmp_path / "source", {"batches.meta": metadata, "data_batch_1": batch})
    assert convert_quietly(source)["classes"][:2] == ["airplane", "automobile"]


def test_code_in_a_pickle_is_not_executed(tmp_path):
    marker_directory = tmp_path / "executed"

    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(marker_directory),)

    (tmp_path / "data_batch_1").write_bytes(pickle.dumps({"data": Payload()}))
    error = get_convert_error(tmp_path / "data_batch_1")
    assert error.code == "unreadable_pickle"
    assert "mkdir" in str(error)

    np.savez(tmp_path / "objects.npz", x=IMAGES, y=np.array([Payload()] * 6))
    error = get_convert_error(tmp_path / "objects.npz")
    assert error.code == "invalid_label_shape"
    assert "objects.npz:y (objects)" in str(error)
    assert not marker_directory.exists()


@pytest.mark.parametrize(
    "opcode",
    [
        pytest.param(b"r\xff\xff\xff\x7f", id="memo-index"),
        pytest.param(b"\x96" + (1 << 36).to_bytes(8, "little"), id="bytearray-length"),
    ],
)
def test_pickle_that_declares_gigabytes_is_refused(tmp_path, opcode):
    write_tree(tmp_path, {"data_batch_1": b"\x80\x05}" + opcode + b"."})
    assert get_scan_error(tmp_path).code == "unreadable_pickle"


def test_real_cifar100_round_trips_exactly():
    source = get_real_data_path("arrays/cifar100_real")
    report = convert_quietly("cifar100", from_path=source)
    records = np.fromfile(source / "test.bin", np.uint8).reshape(-1, 3074)
    fine_labels = records[:, 1]
    images = records[:, 2:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    assert_split_equals(report, images, fine_labels, "test")
    assert [report["classes"][label] for label in fine_labels[:3]] == ["bus", "crab", "plate"]

    dataset = readers.cifar100("test", batch_size=None, extras=["id", "coarse_label"])
    coarse_labels = {extras["id"]: extras["coarse_label"] for _, _, extras in dataset.as_numpy_iterator()}
    assert report["coarse_classes"][coarse_labels[b"test.bin#0"]] == "vehicles_1"


def test_real_mnist():
    images, labels = read_rows(convert_quietly("mnist", from_path=get_real_data_path("arrays/mnist")), "test")
    assert images.shape == (10000, 28, 28, 1)
    assert labels[:5] == [7, 2, 1, 0, 4]


def test_real_medmnist():
    path = get_real_data_path("arrays/breastmnist.npz")
    arrays = np.load(path)
    assert_split_equals(
        convert_quietly(path), arrays["val_images"][..., None], arrays["val_labels"][:, 0], "validation"
    )
