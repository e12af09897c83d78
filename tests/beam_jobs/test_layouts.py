"""Which directories are splits and which are classes, and the class lists and file lists that modify that."""

import pytest
from pytest import param

from beam_jobs import TfshardError
from schemas.errors import AmbiguousInputError
from tests.beam_jobs.scan_helpers import get_scan_error, get_suggested_options, scan_labels, write_empty_files
from tests.helpers import write_tree


@pytest.fixture
def source(tmp_path):
    return tmp_path / "src"


@pytest.fixture
def write_class_list(tmp_path):
    return lambda text: write_tree(tmp_path, {"classes.txt": text}) / "classes.txt"


@pytest.mark.parametrize(
    ("train", "validation", "test"),
    [("train", "val", "test"), ("Training", "valid", "TESTING"), ("train_set", "Validation", "seg_test")],
)
def test_split_directories_share_one_label_map(source, train, validation, test):
    write_empty_files(source, f"{train}/ant/1.jpg", f"{train}/bee/1.jpg", f"{validation}/Bee/2.jpg")
    write_empty_files(source, f"{test}/bee/3.jpg", f"{test}/cow/3.jpg")
    result = scan_labels(source)
    assert result.classes == ["ant", "bee", "cow"]
    assert f"{validation} is validation" in result.layout
    expected = ["test bee", "test cow", "train ant", "train bee", "validation bee"]
    assert sorted(result.format_labels().values()) == expected


UNAMBIGUOUS_LAYOUTS = {
    "train-as-class": {"bus/1.jpg": "train bus", "car/1.jpg": "train car", "train/1.jpg": "train train"},
    "train-as-class-with-subdirectory": {
        "bus/1.jpg": "train bus",
        "car/1.jpg": "train car",
        "train/steam/1.jpg": "train train",
    },
    "classes-end-in-train": {"bullet_train/1.jpg": "train bullet_train", "freight_train/1.jpg": "train freight_train"},
    "train-as-split-and-class": {
        "train/bus/1.jpg": "train bus",
        "train/train/1.jpg": "train train",
        "val/train/1.jpg": "validation train",
    },
    "wrappers-above-classes": {"wrap/per/cat/1.jpg": "train cat", "wrap/per/dog/deep/er/1.jpg": "train dog"},
    "wrapper-above-splits": {
        "wrap/train/cat/1.jpg": "train cat",
        "wrap/train/dog/1.jpg": "train dog",
        "wrap/test/1.jpg": "test None",
    },
    "wrapper-with-split-name": {
        "my_test/train/a/1.jpg": "train a",
        "my_test/train/b/1.jpg": "train b",
        "my_test/val/a/1.jpg": "validation a",
    },
    "wrappers-inside-splits": {
        "train/train/cat/1.jpg": "train cat",
        "train/train/dog/1.jpg": "train dog",
        "test/images/1.jpg": "test None",
    },
    "only-class-of-split-is-no-wrapper": {
        "train/cat/1.jpg": "train cat",
        "train/dog/1.jpg": "train dog",
        "val/cat/day1/1.jpg": "validation cat",
    },
    "splits-inside-classes": {
        "cat/train/1.jpg": "train cat",
        "cat/test/1.jpg": "test cat",
        "dog/train/1.jpg": "train dog",
    },
    "mask-and-no-mask-classes": {"mask/1.jpg": "train mask", "no_mask/1.jpg": "train no_mask"},
    "mask-class-with-other-names": {"hat/a.jpg": "train hat", "mask/b.jpg": "train mask"},
    "only-test": {"test/cat/1.jpg": "test cat", "test/dog/1.jpg": "test dog"},
    "siblings-differ-in-case": {"A/1.jpg": "train A", "a/1.jpg": "train a"},
    "one-class": {"cats/1.jpg": "train cats"},
}


@pytest.mark.parametrize("expected", UNAMBIGUOUS_LAYOUTS.values(), ids=UNAMBIGUOUS_LAYOUTS)
def test_layout_gives_splits_and_classes(source, expected):
    assert scan_labels(write_empty_files(source, *expected)).format_labels() == expected


def leads_to_dataset(source, options, remaining_steps=3):
    """Returns whether `options` give a dataset, at once or together with the options that further errors suggest."""
    try:
        return bool(scan_labels(source, **options).labels)
    except TfshardError as error:
        extended_options = [
            options | {key: [*options.get(key, ()), *values] for key, values in suggestion.items()}
            for suggestion in get_suggested_options(error)
        ]
    return remaining_steps > 0 and any(leads_to_dataset(source, more, remaining_steps - 1) for more in extended_options)


AMBIGUOUS_LAYOUTS = {
    "test-among-classes": "cat/1.jpg dog/1.jpg test/1.jpg",
    "test1-among-classes": "cat/1.jpg dog/1.jpg test1/1.jpg",
    "test-inside-one-class": "cat/1.jpg cat/test/1.jpg dog/1.jpg dog/2.jpg",
    "unknown-sibling-of-train": "train/cat/1.jpg train/dog/1.jpg extra/cat/1.jpg",
    "validation-inside-train": "train/cat/1.jpg train/dog/1.jpg train/val/cat/1.jpg train/val/dog/1.jpg",
    "two-validation-directories": "train/cat/1.jpg train/dog/1.jpg val/cat/1.jpg valid/dog/1.jpg",
    "one-class-without-splits": "cat/train/1.jpg cat/test/1.jpg dog/train/1.jpg dog/test/1.jpg emu/1.jpg",
    "ground-truth-next-to-splits": "a/train/1.jpg a/test/1.jpg a/ground_truth/1_mask.png b/train/1.jpg b/test/1.jpg",
    "classes-above-and-below-splits": "a/train/good/1.jpg a/test/good/1.jpg a/test/bad/1.jpg b/train/good/1.jpg",
    "splits-in-class-names": "train_cats/1.jpg train_dogs/1.jpg test_cats/1.jpg birds/1.jpg",
    "images-next-to-class": "1.jpg 2.jpg 3.jpg small/1.jpg",
    "images-next-to-test": "1.jpg 2.jpg 3.jpg test/1.jpg",
    "mask-suffixes": "benign/1.png benign/1_mask.png benign/1_mask_1.png normal/2.png normal/2_mask.png",
    "png-for-each-jpeg": "cat/1.jpg cat/1.png dog/1.jpg dog/1.png",
}


@pytest.mark.parametrize("paths", AMBIGUOUS_LAYOUTS.values(), ids=AMBIGUOUS_LAYOUTS)
def test_each_interpretation_of_an_ambiguous_layout_gives_a_dataset(source, paths):
    error = get_scan_error(write_empty_files(source, *paths.split()))
    assert isinstance(error, AmbiguousInputError)
    suggestions = get_suggested_options(error)
    assert suggestions
    assert [options for options in suggestions if not leads_to_dataset(source, options)] == []


def test_flat_test_directory_can_be_a_split_excluded_or_a_class(source, write_class_list):
    error = get_scan_error(write_empty_files(source, "cat/1.jpg", "dog/1.jpg", "test/1.jpg"))
    assert error.code == "ambiguous_directory_layout"
    split_options, exclude_options = get_suggested_options(error)
    expected = {"cat/1.jpg": "train cat", "dog/1.jpg": "train dog"}
    assert scan_labels(source, **exclude_options).format_labels() == expected
    assert scan_labels(source, **split_options).format_labels() == expected | {"test/1.jpg": "test None"}
    as_class = scan_labels(source, classes=write_class_list("cat\ndog\ntest"))
    assert as_class.format_labels() == expected | {"test/1.jpg": "train test"}


def test_flat_directory_is_one_class_with_a_note(source):
    result = scan_labels(write_empty_files(source, "1.jpg", "2.jpg"))
    assert result.class_indices == {"1.jpg": 0, "2.jpg": 0}
    for text in ("ONE CLASS", "--labels", "--label-pattern"):
        assert text in result.notes


def test_flat_validation_directory_needs_labels(source):
    error = get_scan_error(write_empty_files(source, "train/a/1.jpg", "train/b/1.jpg", "val/1.jpg"))
    assert error.code == "unlabelled_split"
    assert len(scan_labels(source, **get_suggested_options(error)[-1]).labels) == 2


def test_few_stray_images_are_ignored(source):
    result = scan_labels(write_empty_files(source, "logo.png", "a/1.jpg", "b/1.jpg", "c/notes.txt"))
    assert result.classes == ["a", "b"]
    assert result.ignored_counts == {"not an image": 1, "image outside the class folders": 1}
    assert "give no class: c" in result.notes


def test_options_resolve_train_next_to_test1(source, write_class_list):
    error = get_scan_error(write_empty_files(source, "train/cat.0.jpg", "train/dog.0.jpg", "test1/1.jpg"))
    assert get_suggested_options(error) == [{"split": ["test=test1"]}, {"exclude": ["test1"]}]
    assert scan_labels(source, split="test=test1", label_pattern=r"^([a-z]+)\.").format_labels() == {
        "train/cat.0.jpg": "train cat",
        "train/dog.0.jpg": "train dog",
        "test1/1.jpg": "test None",
    }
    assert get_scan_error(source, split="test=test1", label_pattern=r"^(\w+)\.").code == "disjoint_split_labels"
    assert scan_labels(source, classes=write_class_list("train\ntest1\n")).classes == ["train", "test1"]


def test_label_pattern_needs_mask_directory_excluded(source):
    write_empty_files(source, "images/Abyssinian_1.jpg", "images/great_dane_10.jpg")
    write_empty_files(source, "annotations/trimaps/Abyssinian_1.png")
    assert {"exclude": ["annotations"]} in get_suggested_options(get_scan_error(source, label_pattern=r"(.+)_\d+\."))
    result = scan_labels(source, exclude="annotations", label_pattern=r"(.+)_\d+\.")
    assert result.classes == ["Abyssinian", "great_dane"]
    assert result.ignored_counts == {"excluded": 1}


def test_split_with_other_classes_than_train_needs_a_class_list(source, write_class_list):
    write_empty_files(source, "train/cat/1.jpg", "train/dog/1.jpg", "test/part1/1.jpg", "test/part2/1.jpg")
    error = get_scan_error(source)
    assert error.code == "disjoint_split_labels"
    assert "--classes FILE" in str(error)
    assert (
        scan_labels(source, classes=write_class_list("cat\ndog\npart1\npart2")).class_indices["test/part1/1.jpg"] == 2
    )


@pytest.mark.parametrize(
    ("directories", "classes", "is_renumbered"),
    [
        param(list(map(str, range(11))), list(map(str, range(11))), False, id="integers-from-0"),
        param(["ant", "Zebra", "9", "10"], ["10", "9", "Zebra", "ant"], True, id="names-and-integers"),
        param(["0", "1", "3"], ["0", "1", "2", "3"], False, id="small-gap"),
        param(["1", "2", "10"], ["1", "2", "10"], True, id="integers-from-1"),
        param(["0", "1", "999999"], ["0", "1", "999999"], True, id="large-gap"),
    ],
)
def test_class_order(source, directories, classes, is_renumbered):
    result = scan_labels(write_empty_files(source, *(f"{name}/1.jpg" for name in directories)))
    assert result.classes == classes
    assert ("renumbered" in result.notes) == is_renumbered


@pytest.mark.parametrize(
    "text",
    [
        param("dog\ncat\n", id="plain"),
        param("\ufeffdog \r\n\r\ncat", id="bom-and-blank-line"),
        param('"dog"\n"cat"\n', id="quoted"),
        param("dog\ncat\n".encode("utf-16"), id="utf-16"),
        param("1 dog\n2 cat\n", id="numbered"),
    ],
)
def test_class_list_sets_the_order(source, write_class_list, text):
    result = scan_labels(write_empty_files(source, "cat/0.jpg", "dog/0.jpg"), classes=write_class_list(text))
    assert result.classes == ["dog", "cat"]
    assert result.class_indices == {"cat/0.jpg": 1, "dog/0.jpg": 0}


@pytest.mark.parametrize(
    ("text", "code", "detail"),
    [
        param("dog\n", "label_not_in_class_list", "'cat'", id="missing-class"),
        param("class\ndog\ncat\n", "title_in_class_list", "'class'", id="title"),
        param("dog\ncat\ndog\n", "repeated_class_name", "dog", id="repeated-class"),
        param("dog\ncat\nmäuse".encode("cp1252"), "text_encoding", "line 3", id="cp1252"),
    ],
)
def test_invalid_class_list_is_an_error(source, write_class_list, text, code, detail):
    error = get_scan_error(write_empty_files(source, "cat/0.jpg", "dog/0.jpg"), classes=write_class_list(text))
    assert error.code == code
    assert detail in str(error)


def test_file_list_defines_a_split(source, tmp_path):
    write_empty_files(source, "a/1.jpg", "a/2.jpg", "b/3.jpg", "b/4.jpg")
    write_tree(tmp_path, {"held.txt": "2\n", "kept.txt": "a/1.jpg\nb/3.jpg\n"})
    validation_list = f"validation={tmp_path}/held.txt"
    both_lists = [validation_list, f"train={tmp_path}/kept.txt"]
    expected = {"a/1.jpg": "train a", "a/2.jpg": "validation a", "b/3.jpg": "train b"}
    assert scan_labels(source, split=validation_list).format_labels() == expected | {"b/4.jpg": "train b"}
    options = get_suggested_options(get_scan_error(source, split=both_lists))[0]
    assert scan_labels(source, split=both_lists, **options).format_labels() == expected


def test_unlabelled_images_get_a_hint_about_unread_tables(source):
    hint = "The labels may be in train.csv"
    assert hint in scan_labels(write_empty_files(source, "train/1.jpg", "train.csv")).notes
    assert hint in str(get_scan_error(write_empty_files(source, "val/1.jpg")))


def test_class_list_lines_may_start_with_codes(source, write_class_list):
    lines = ["n03 tench, Tinca tinca", "n02 crane", "n01 crane"]
    class_list = write_class_list("\n".join(lines))
    result = scan_labels(write_empty_files(source, "n01/1.jpg", "n02/1.jpg"), classes=class_list)
    assert result.classes == lines
    assert result.class_indices == {"n01/1.jpg": 2, "n02/1.jpg": 1}
    error = get_scan_error(write_empty_files(source, "n04/1.jpg"), classes=class_list)
    assert error.code == "label_not_in_class_list"
    assert "'n04'" in str(error)
