"""Discovery of masks, their matching to images, and the meaning of their pixels."""

import numpy as np
import pytest
from PIL import Image, ImageFilter

from schemas.errors import RejectionCode
from tests.beam_jobs.annotation_helpers import (
    convert_in_memory,
    encode_image,
    get_interpretation_options,
    make_mask,
    make_stripes,
)
from tests.beam_jobs.scan_helpers import get_scan_error, get_suggested_options, scan_labels
from tests.downloads import write_cityscapes
from tests.helpers import convert_quietly, get_real_data_path, make_image, read_records, write_tree

ROAD = (128, 64, 128)
SKY = (70, 130, 180)
BLACK = (0, 0, 0)
PALETTE = [*SKY, *BLACK, *ROAD, *[9] * 759]


@pytest.fixture
def source(tmp_path):
    return tmp_path / "src"


def write_images_with_masks(root, *mask_contents):
    """Writes `images/N.jpg` and `masks/N.png` for each mask. The mask's content may have any image format."""
    for index, content in enumerate(mask_contents):
        write_tree(root, f"images/{index}.jpg", {f"masks/{index}.png": content})
    return root


def to_opaque_rgba(gray_pixels):
    return np.dstack([gray_pixels] * 3 + [np.full_like(gray_pixels, 255)])


def blur_pixels(pixels):
    return np.asarray(Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(0.7)))


@pytest.mark.parametrize(
    "image_template, mask_template",
    [
        ("images/{}.jpg", "masks/{}.png"),
        ("images/{}.jpg", "annotations/trimaps/{}.png"),
        ("original/{}.jpg", "GroundTruth/{}.png"),
        ("data/{}/images/1.png", "data/{}/masks/1.png"),
        ("case_{}/image/scan.png", "case_{}/label/scan.png"),
        ("images/training/{}.jpg", "annotations/training/{}.png"),
        ("train/{}.jpg", "train_masks/{}_mask.gif"),
        ("train/{}.png", "train_labels/{}_L.png"),
        ("train/{}.png", "trainannot/{}.png"),
        ("trainimages/{}.png", "trainmasks/{}.png"),
        ("imgs/image_{}.jpg", "gt/mask_{}.png"),
        ("train/{}.rf.1.jpg", "train/{}.rf.1_mask.png"),
    ],
)
def test_standard_layouts_are_detected(source, image_template, mask_template):
    numbers = (1, 2, 12)
    for number in numbers:
        write_tree(source, image_template.format(number), {mask_template.format(number): make_mask(0, number)})
    if mask_template.endswith(".gif"):  # Carvana's layout, which also has a table that holds no labels
        write_tree(source, {"metadata.csv": "id,year"})
    stored = convert_in_memory(source)
    assert stored.stripe_values == {image_template.format(number): [0, number] for number in numbers}
    assert stored.classes == [str(index) for index in range(13)]
    assert not stored.rejection_codes
    assert stored.ignored_counts.keys() <= {"not an image"}


def test_equal_stems_match_within_their_split_and_test_may_lack_masks(source):
    masks = {
        "train/masks/1.png": make_mask(1),
        "train/masks/2.png": make_mask(2),
        "val/masks/1.png": make_mask(3),
        "val/masks/9.png": make_mask(4),
    }
    write_tree(source, "train/images/1.jpg", "train/images/2.jpg", "val/images/1.jpg", "val/images/2.jpg")
    write_tree(source, "test/images/1.jpg", masks)
    (options,) = get_suggested_options(get_scan_error(source))
    stored = convert_in_memory(source, **options)
    assert stored.stripe_values == {
        "test/images/1.jpg": [255],
        "train/images/1.jpg": [1],
        "train/images/2.jpg": [2],
        "val/images/1.jpg": [3],
    }
    assert stored.ignored_counts == {"no file in the masks": 1}
    assert "val/masks/9.png" in stored.notes


def test_segnet_layout_matches_equal_stems_within_their_split(source):
    values_by_split = {"train": 1, "val": 2, "test": 3}
    for split, value in values_by_split.items():
        write_tree(source, f"{split}/a.png", {f"{split}annot/a.png": make_mask(value)})
    expected_values = {f"{split}/a.png": [value] for split, value in values_by_split.items()}
    assert convert_in_memory(source).stripe_values == expected_values


def test_cityscapes_layout(source):
    expected_values = write_cityscapes(source)
    stored = convert_in_memory(source)
    assert stored.stripe_values == expected_values
    assert sorted(stored.splits.values()) == ["test", "train", "train", "validation"]
    assert stored.ignored_counts["instance mask, which is not stored"] == 4
    assert stored.ignored_counts["copy of a mask in colours"] == 4
    assert convert_in_memory(source, masks="gtFine").stripe_values == expected_values
    external_values = convert_in_memory(source / "leftImg8bit", masks=source / "gtFine").stripe_values
    assert {f"leftImg8bit/{sample_id}": values for sample_id, values in external_values.items()} == expected_values


def test_two_mask_variants_in_one_directory_are_ambiguous(source):
    expected_values = write_cityscapes(source)
    train_id_paths = [str(path).replace("labelIds", "labelTrainIds") for path in source.rglob("*labelIds.png")]
    write_tree(source, dict.fromkeys(train_id_paths, make_mask(255, 18)))
    label_id_options, train_id_options = get_interpretation_options(source, "multiple_mask_variants")
    assert convert_in_memory(source, **label_id_options).stripe_values == expected_values
    expected_train_ids = {sample_id: [255, 18] for sample_id in expected_values}
    assert convert_in_memory(source, **train_id_options).stripe_values == expected_train_ids


def test_external_directories_need_a_split_if_stems_recur(source, tmp_path):
    masks = {"one/1.png": make_mask(1), "one/._1.png": "", "two/1_gt.png": make_mask(2)}
    write_tree(tmp_path, masks, "src/train/1.jpg", "src/val/1.jpg")
    error = get_scan_error(source, masks=tmp_path / "one")
    assert error.code == "ambiguous_sidecar"
    assert "train/1.jpg, val/1.jpg" in str(error)
    stored = convert_in_memory(source, masks=[f"train={tmp_path}/one", f"val={tmp_path}/two"])
    assert stored.stripe_values == {"train/1.jpg": [1], "val/1.jpg": [2]}


def test_directory_for_a_split_assigns_its_images_to_that_split(source):
    write_tree(source, "a.jpg", "b.jpg", {"x/a.png": make_mask(1), "y/b.png": make_mask(2)})
    assert convert_in_memory(source, masks=["train=x", "test=y"]).splits == {"a.jpg": "train", "b.jpg": "test"}


def test_masks_are_matched_to_tfrecords_by_id(source, tmp_path):
    write_tree(tmp_path, "src/cat/a.jpg", "src/dog/b.jpg", {"gt/a.png": make_mask(1), "gt/b_mask.png": make_mask(2)})
    dataset = convert_quietly(source, output=tmp_path / "classified")["output"]
    report = convert_quietly(dataset, masks=tmp_path / "gt", output=tmp_path / "masked")
    values_by_id = {record.id: np.unique(record.label).tolist() for _, record in read_records(report)}
    assert values_by_id == {"cat/a.jpg": [1], "dog/b.jpg": [2]}


def test_masks_in_class_directories_are_ambiguous(source):
    masks = {
        "benign/b (1)_mask.png": make_mask(255, 0, 0),
        "benign/b (1)_mask_1.png": make_mask(0, 0, 255),
        "normal/n (1)_mask.png": make_mask(0),
    }
    write_tree(source, "benign/b (1).png", "normal/n (1).png", masks)
    mask_options, class_options = get_interpretation_options(source, "masks_or_images")
    stored = convert_in_memory(source, **mask_options)
    assert np.array_equal(stored.targets["benign/b (1).png"][..., 0], make_stripes(1, 0, 1))
    assert stored.stripe_values["normal/n (1).png"] == [0]
    assert stored.changes == ["with several masks joined"]
    assert scan_labels(source, **class_options).classes == ["benign", "normal"]


def test_two_mask_directories_are_ambiguous(source):
    write_tree(source, "images/1.jpg", {"labels/1.png": make_mask(1), "masks/1.png": make_mask(2)})
    choices = get_interpretation_options(source, "multiple_mask_directories")
    assert [convert_in_memory(source, **options).stripe_values["images/1.jpg"] for options in choices] == [[1], [2]]


def test_class_directory_named_mask_stays_a_class(source):
    assert scan_labels(write_tree(source, "mask/1.jpg", "no_mask/1.jpg")).classes == ["mask", "no_mask"]


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(make_mask(2, 0, 1), id="gray"),
        pytest.param(make_mask(2, 0, 1, palette=PALETTE, transparency=0), id="palette"),
        pytest.param(make_mask(2, 0, 1, palette=PALETTE[:9], bits=2), id="2-bit"),
        pytest.param(make_mask(2, 0, 1, palette=PALETTE, format="GIF", optimize=False), id="gif"),
        pytest.param(make_mask(2, 0, 1, palette=PALETTE, format="BMP"), id="bmp"),
        pytest.param(encode_image(make_stripes(2, 0, 1, dtype=np.uint16)), id="16-bit"),
        pytest.param(encode_image(make_stripes(2, 0, 1), "TIFF"), id="tiff"),
        pytest.param(encode_image(to_opaque_rgba(make_stripes(2, 0, 1))), id="rgba"),
        pytest.param(encode_image(to_opaque_rgba(make_stripes(2, 0, 1)), "WEBP", lossless=True), id="webp"),
    ],
)
def test_class_indices_are_kept_in_every_file_format(source, content):
    stored = convert_in_memory(write_images_with_masks(source, content))
    assert np.array_equal(stored.targets["images/0.jpg"][..., 0], make_stripes(2, 0, 1))


@pytest.mark.parametrize(
    "encode_mask",
    [
        pytest.param(encode_image, id="gray"),
        pytest.param(lambda pixels: encode_image(pixels > 0), id="1-bit"),
        pytest.param(lambda pixels: encode_image(pixels, "GIF"), id="gif"),
        pytest.param(lambda pixels: encode_image(np.dstack([pixels] * 3), "JPEG", quality=60), id="jpeg"),
        pytest.param(lambda pixels: encode_image(blur_pixels(pixels)), id="soft-edges"),
        pytest.param(lambda pixels: encode_image(np.dstack([np.zeros_like(pixels)] * 3 + [pixels])), id="alpha-only"),
    ],
)
def test_binary_masks_have_two_classes(source, encode_mask):
    pixels = make_stripes(0, 255, 255)
    write_images_with_masks(
        source, encode_mask(np.zeros_like(pixels)), encode_mask(pixels), make_mask(255, format="GIF")
    )
    stored = convert_in_memory(source)
    assert stored.classes == ["0", "1"]
    assert stored.stripe_values["images/0.jpg"] == [0]
    assert np.array_equal(stored.targets["images/1.jpg"][..., 0], pixels // 255)
    assert stored.stripe_values["images/2.jpg"] == [1]


def test_meaning_of_255_is_decided_for_the_whole_dataset(source, tmp_path):
    write_images_with_masks(source, *[make_mask(0, 255)] * 70)
    assert convert_in_memory(source).stripe_values["images/0.jpg"] == [0, 1]

    write_tree(tmp_path, {"one": "ship", "two": "0 sea\n1 ship", "three": "sea\nship\nland"})
    assert convert_in_memory(source, classes=tmp_path / "one").classes == ["background", "ship"]
    assert convert_in_memory(source, classes=tmp_path / "two").stripe_values["images/0.jpg"] == [0, 1]
    assert convert_in_memory(source, classes=tmp_path / "three").stripe_values["images/0.jpg"] == [0, 255]

    stored = convert_in_memory(write_tree(source, {"masks/9.png": make_mask(0, 1, 255)}))
    assert stored.stripe_values["images/0.jpg"] == [0, 255]
    assert "255 is ignored" in stored.layout


@pytest.mark.parametrize(
    "table, expected_values",
    [
        pytest.param("0 cup\n128 disc\n255 rest", [0, 1, 2], id="255-is-a-class"),
        pytest.param("disc,128\ncup,0\nvoid,255", [0, 1, 255], id="255-is-ignored"),
    ],
)
def test_widely_spaced_gray_levels_need_a_class_table(source, tmp_path, table, expected_values):
    error = get_scan_error(write_images_with_masks(source, make_mask(0, 128, 255)))
    assert error.code == "ambiguous_mask_values"
    assert "0, 128, 255" in str(error)
    write_tree(tmp_path, {"table": table})
    stored = convert_in_memory(source, classes=tmp_path / "table")
    assert stored.stripe_values == {"images/0.jpg": expected_values}
    assert stored.classes[:2] == ["cup", "disc"]


@pytest.mark.parametrize(
    "table",
    [
        pytest.param("name,r,g,b\nopen road, 128, 64, 128\nsky,70,130,180\nVoid,0,0,0", id="csv"),
        pytest.param("128 64 128\topen road\n70 130 180\t\tsky\n0 0 0\tVoid\n", id="tabs"),
        pytest.param("128 64 128 open road\n70 130 180 sky\n0 0 0 Void", id="spaces"),
        pytest.param(
            "# label:color_rgb:parts:actions\nopen road:128,64,128::\nsky:70,130,180::\nVoid:0,0,0::", id="cvat"
        ),
        pytest.param("Colours of 2024\n\nopen road;#804080\nsky;#4682B4\nVoid;#000000", id="hex-with-title"),
        pytest.param(
            'id,name,color\n1,sky,"(70, 130, 180)"\n0,"open road","(128, 64, 128)"\n2,Void,"(0, 0, 0)"',
            id="index-column",
        ),
        pytest.param("open road (128, 64, 128), checked\nsky [70,130,180]\nVoid = 0,0,0", id="mixed-syntax"),
        pytest.param("B,G,R,class\n128,64,128,open road\n180,130,70,sky\n0,0,0,Void", id="bgr"),
    ],
)
def test_color_table_maps_colors_to_classes(source, tmp_path, table):
    masks = (
        make_mask(SKY, BLACK, ROAD),
        make_mask(0, 1, 2, palette=PALETTE),
        make_mask(BLACK),
        make_mask(SKY, (1, 2, 3)),
    )
    write_images_with_masks(source, *masks)
    write_tree(tmp_path, {"table": table})
    stored = convert_in_memory(source, classes=tmp_path / "table")
    assert stored.classes == ["open road", "sky", "Void"]
    assert list(stored.stripe_values.values()) == [[1, 2, 0], [1, 2, 0], [2]]
    assert stored.rejection_codes == {"images/3.jpg": RejectionCode.UNKNOWN_MASK_VALUE}
    assert "masks/3.png" in stored.rejection_reasons["images/3.jpg"]
    assert "1, 2, 3" in stored.rejection_reasons["images/3.jpg"]


def test_color_masks_need_a_table_which_is_detected_by_its_name(source):
    error = get_scan_error(write_images_with_masks(source, make_mask(BLACK), make_mask(SKY, BLACK)))
    assert error.code == "missing_color_table"
    assert "--classes FILE" in str(error)
    stored = convert_in_memory(write_tree(source, {"class_dict.csv": "sky,70,130,180\nVoid,0,0,0"}))
    assert stored.stripe_values["images/1.jpg"] == [0, 1]
    assert not stored.ignored_counts


@pytest.mark.parametrize(
    "line, expected_code",
    [
        pytest.param("b,1,2", "inconsistent_class_table", id="two-channels"),
        pytest.param("b,1,2,300", "invalid_pixel_value", id="above-255"),
        pytest.param("b,0,0,0", "repeated_mask_class", id="repeated-color"),
        pytest.param("a,1,1,1", "repeated_mask_class", id="repeated-name"),
        pytest.param("1,1,1", "missing_class_name", id="no-name"),
    ],
)
def test_invalid_class_table_raises_an_error_that_names_the_line(source, line, expected_code):
    write_images_with_masks(source, make_mask(SKY))
    error = get_scan_error(write_tree(source, {"table": f"a,0,0,0\n{line}\nc,5,5,5"}), classes="table")
    assert error.code == expected_code
    assert "table, line 2" in str(error)


@pytest.mark.parametrize(
    "content, expected_code, expected_text",
    [
        pytest.param(
            encode_image(make_stripes(0, 1, size=(12, 16))), RejectionCode.SIZE_MISMATCH, "for 16 x 12", id="wrong-size"
        ),
        pytest.param(make_mask(0, 1)[:-30], RejectionCode.TRUNCATED_FILE, "PNG", id="truncated"),
        pytest.param(b"", RejectionCode.EMPTY_FILE, "empty", id="empty"),
        pytest.param(make_mask(0, 3), RejectionCode.UNKNOWN_MASK_VALUE, "no class: 3", id="unknown-index"),
        pytest.param(make_mask(SKY), RejectionCode.UNKNOWN_MASK_VALUE, "has colors", id="color"),
        pytest.param(
            encode_image(make_stripes(0, 300, dtype=np.uint16)),
            RejectionCode.INVALID_VALUES,
            "from 0 to 255",
            id="above-255",
        ),
        pytest.param(
            encode_image(make_stripes(0, 1, dtype=np.int32), "TIFF"),
            RejectionCode.UNSUPPORTED_FORMAT,
            "32-bit TIFF with no fixed range; save masks as 8-bit PNG",
            id="int32-tiff",
        ),
        pytest.param(
            encode_image(make_stripes(0, 1, dtype=np.float32), "TIFF"),
            RejectionCode.UNSUPPORTED_FORMAT,
            "point TIFF with no fixed range; save masks as 8-bit PNG",
            id="float32-tiff",
        ),
        pytest.param(
            make_mask(0, 1, 2, format="JPEG"), RejectionCode.UNKNOWN_MASK_VALUE, "not black and white", id="index-jpeg"
        ),
        pytest.param(
            make_mask(0, 128, 255, format="JPEG"),
            RejectionCode.UNKNOWN_MASK_VALUE,
            "not black and white",
            id="three-level-jpeg",
        ),
        pytest.param(make_image(), RejectionCode.UNKNOWN_MASK_VALUE, "not black and white", id="photo"),
        pytest.param(
            make_mask(0, 255, format="JPEG"), RejectionCode.UNKNOWN_MASK_VALUE, "other masks", id="binary-jpeg"
        ),
    ],
)
def test_invalid_mask_rejects_its_record(source, content, expected_code, expected_text):
    write_images_with_masks(source, make_mask(0, 1), content)
    stored = convert_in_memory(write_tree(source, {"list": "sea\ngrade 1\nlevel 2"}), classes="list")
    assert stored.stripe_values == {"images/0.jpg": [0, 1]}
    assert stored.classes == ["sea", "grade 1", "level 2"]
    assert stored.rejection_codes == {"images/1.jpg": expected_code}
    assert "masks/1.png" in stored.rejection_reasons["images/1.jpg"]
    assert expected_text in stored.rejection_reasons["images/1.jpg"]


def test_conflicting_masks_reject_their_record(source):
    masks = {
        "masks/1_cat.png": make_mask(1),
        "masks/1_dog.png": make_mask(1),
        "masks/2_mask.png": make_mask(1, 0),
        "masks/2_mask_1.png": make_mask(2, 2),
        "masks/3.png": make_mask(1),
        "masks/3_4.png": make_mask(2),
    }
    write_tree(source, "images/1.jpg", "images/2.jpg", "images/3.jpg", masks)
    stored = convert_in_memory(source, max_rejected=1)
    assert stored.stripe_values == {"images/3.jpg": [1]}
    assert stored.rejection_codes == {
        "images/1.jpg": RejectionCode.CONFLICTING_ANNOTATIONS,
        "images/2.jpg": RejectionCode.CONFLICTING_ANNOTATIONS,
    }
    assert "masks/1_cat.png, masks/1_dog.png" in stored.rejection_reasons["images/1.jpg"]
    assert "different classes" in stored.rejection_reasons["images/2.jpg"]


def test_wrong_mask_directory_raises_an_error(source):
    write_tree(source, "images/1.jpg", {"other/a.png": make_mask(1), "notes/a.txt": ""})
    assert get_scan_error(source, masks="other").code == "no_matching_images"
    assert get_scan_error(source, masks="notes").code == "no_masks_found"
    assert get_scan_error(source, masks="other", boxes="notes").code == "conflicting_annotation_options"


def test_real_export_with_class_indices():
    root = get_real_data_path("annotated/campus_masks")
    stored = convert_in_memory(root)
    assert len(stored.targets) == 42
    assert stored.classes[::5] == ["background", "elevator", "wall"]
    for sample_id, mask in stored.targets.items():
        assert np.array_equal(mask[..., 0], Image.open(root / sample_id.replace(".jpg", "_mask.png")))


def test_real_export_with_binary_masks():
    root = get_real_data_path("annotated/membrane")
    stored = convert_in_memory(root)
    assert len(stored.targets) == 10
    for sample_id, mask in stored.targets.items():
        assert np.array_equal(mask[..., 0] * 255, Image.open(root / sample_id.replace("image", "label")))
