"""Generates the files of the sources. Each function returns content by path, relative to the source directory."""

import gzip
import json
import pickle
from collections.abc import Iterable, Sequence

import numpy as np

from tests.regression.formats import (
    HEIGHT,
    WIDTH,
    Files,
    encode_csv,
    encode_idx,
    encode_jpeg,
    encode_label_map,
    encode_npy,
    encode_npz,
    encode_png,
    encode_tfrecords,
    encode_with_pillow,
    generate_batch,
    generate_mask,
    generate_pixels,
    generate_png,
)

ANIMALS = ["cat", "dog", "ant"]  # not sorted, so that a case shows which order the classes get
TRUNCATED_PNG = generate_png("truncated")[:400]


def add_prefix(prefix: str, files: Files) -> Files:
    return {f"{prefix}/{path}": content for path, content in files.items()}


def create_images(paths: Iterable[str]) -> Files:
    return {path: generate_png(path) for path in paths}


def create_directories(directories: Iterable[object], image_count: int = 2) -> Files:
    return create_images(f"{directory}/{index}.png" for directory in directories for index in range(image_count))


# Image files


def create_mixed_formats() -> Files:
    deep_pixels = generate_pixels("deep").astype(np.uint16) * 257
    return {
        "cat/plain.jpg": encode_jpeg(generate_pixels("plain")),
        "cat/rotated.jpg": encode_jpeg(generate_pixels("rotated"), orientation=6),
        "cat/gray.png": encode_png(generate_pixels("gray", channels=1)),
        "cat/alpha.png": encode_png(generate_pixels("alpha", channels=4)),
        "cat/nested/deep.png": encode_png(deep_pixels),
        "dog/palette.png": encode_png(generate_mask("palette", [0, 1, 2]), palette=bytes(range(0, 225, 25))),
        "dog/bitmap.bmp": encode_with_pillow(generate_pixels("bitmap"), "BMP"),
        "dog/scan.tif": encode_with_pillow(generate_pixels("scan"), "TIFF"),
        "dog/lossless.webp": encode_with_pillow(generate_pixels("lossless"), "WEBP", lossless=True),
        "dog/café.png": generate_png("unicode", 32, 12),
        "dog/notes.txt": "not an image",
        "dog/.hidden.png": generate_png("hidden"),
        "cover.png": generate_png("cover"),
    }


def create_varied_sizes() -> Files:
    sizes = [(16, 48), (40, 20), (8, 8), (32, 32)]
    return {f"{ANIMALS[index % 2]}/{index}.png": generate_png(index, *size) for index, size in enumerate(sizes)}


def create_16_bit_images() -> Files:
    batch = generate_batch("deep", 4, channels=2).view("<u2")
    return {f"{ANIMALS[index % 2]}/{index}.png": encode_png(pixels) for index, pixels in enumerate(batch)}


def create_damaged_images() -> Files:
    return create_directories(["cat", "dog"], 8) | {
        "cat/truncated.png": TRUNCATED_PNG,
        "dog/truncated.png": generate_png("also truncated")[:400],
        "cat/empty.jpg": b"",
        "dog/text.jpg": "<html>404</html>",
    }


def create_duplicates() -> Files:
    """Six images have an exact duplicate, one has a near-duplicate, and one occurs in two classes."""
    files = create_directories(["cat", "dog"], 10)
    files |= {f"cat/copy{index}.png": files[f"cat/{index}.png"] for index in range(6)}
    files["dog/enlarged.png"] = encode_png(generate_pixels("dog/1.png").repeat(2, 0).repeat(2, 1))
    files["dog/conflict.png"] = files["cat/9.png"]
    return files


# Tables


def create_table(header: str, rows: Sequence[Sequence[object]]) -> Files:
    """Returns one image for each row, and `labels.csv` with a column of file names before the columns of `header`."""
    names = [f"img{index:02d}.png" for index in range(len(rows))]
    table = encode_csv(f"file,{header}", ([name, *row] for name, row in zip(names, rows, strict=True)))
    return create_images(f"images/{name}" for name in names) | {"labels.csv": table}


def create_label_table(train: Sequence[object], test: Sequence[object] = ()) -> Files:
    if not test:
        return create_table("label", [[label] for label in train])
    return create_table("label,split", [*([label, "train"] for label in train), *([label, "test"] for label in test)])


def create_patient_table() -> Files:
    rows = [
        [
            ANIMALS[index % 3],
            f"p{index // 2}",
            20 + index,
            "" if index == 3 else index * 0.25,
            ["arm", "007", ""][index % 3],
        ]
        for index in range(24)
    ]
    return create_table("label,patient_id,age,diameter,site", rows)


def create_tag_table() -> Files:
    tags = ["cat|dog", "dog", "", "ant|cat|dog", "cat", "ant"]
    return create_table("tags", [[tags[index % 6]] for index in range(18)])


def create_competition() -> Files:
    """A table of regression targets for train, and an unlabelled test table that is not in sorted order."""
    train_rows = [[f"a{index}", index * 1.5 - 4, index % 5, 30 + index] for index in range(20)]
    test_rows = [["t2", 61], ["t0", 62], ["t1", 63]]
    return {
        **create_images(f"train/{row[0]}.png" for row in train_rows),
        **create_images(f"test/{row[0]}.png" for row in test_rows),
        "train.csv": encode_csv("image,score,grade,age", train_rows),
        "test.csv": encode_csv("image,age", test_rows),
    }


def create_partial_table() -> Files:
    """Two images have no row, one row has no image, and one row has an empty label."""
    files = create_label_table([*ANIMALS, *ANIMALS, "", "cat"])
    del files["images/img07.png"]
    return files | create_images(["images/unlisted0.png", "images/unlisted1.png"])


# Arrays


def create_npz(train: Sequence[object], test: Sequence[object] = (), unlabelled_test_count: int = 0) -> Files:
    arrays = {"x_train": generate_batch("train", len(train)), "y_train": train}
    if test:
        arrays |= {"x_test": generate_batch("test", len(test)), "y_test": test}
    if unlabelled_test_count:
        arrays["x_test"] = generate_batch("test", unlabelled_test_count)
    return {"data.npz": encode_npz(**arrays)}


def create_npz_with_duplicates() -> Files:
    images = generate_batch("row", 18)
    indices = [*range(18), *range(6)]
    return {"data.npz": encode_npz(x=images[indices], y=[index % 2 for index in indices])}


def create_float_npy_pair() -> Files:
    """NCHW float32 images, one of which holds NaN, with labels of the shape (N, 1)."""
    images = (generate_batch("float", 6) / 256).astype(np.float32).transpose(0, 3, 1, 2).copy()
    images[4, 0, 0, 0] = np.nan
    return {"X.npy": encode_npy(images), "y.npy": encode_npy([[0.0], [1.0], [2.0], [1.0], [0.0], [2.0]])}


def create_npy_images() -> Files:
    paths = [f"{name}/{index}.npy" for name in ANIMALS for index in range(2)]
    return {path: encode_npy(generate_pixels(path)) for path in paths}


def create_idx_files() -> Files:
    return {
        "train-images-idx3-ubyte.gz": gzip.compress(encode_idx(generate_batch("train", 6, 28, 1)[..., 0]), mtime=0),
        "train-labels-idx1-ubyte.gz": gzip.compress(encode_idx(np.array([0, 1, 2, 4, 1, 0])), mtime=0),
        "t10k-images-idx3-ubyte": encode_idx(generate_batch("test", 2, 28, 1)[..., 0]),
        "t10k-labels-idx1-ubyte": encode_idx(np.array([4, 0])),
    }


def _generate_cifar_rows(seed: str, count: int) -> np.ndarray:
    return generate_batch(seed, count, 32).transpose(0, 3, 1, 2).reshape(count, -1)


def _encode_cifar_batch(seed: str, *label_columns: list[int]) -> bytes:
    rows = _generate_cifar_rows(seed, len(label_columns[0]))
    return np.column_stack([*label_columns, rows]).astype(np.uint8).tobytes()


def create_cifar10_binary() -> Files:
    return {
        "data_batch_1.bin": _encode_cifar_batch("first", [0, 1, 2]),
        "data_batch_2.bin": _encode_cifar_batch("second", [2, 2, 0]),
        "test_batch.bin": _encode_cifar_batch("test", [1, 0]),
        "batches.meta.txt": "cat\ndog\nant\n\n",
    }


def create_cifar100_binary() -> Files:
    return {
        "train.bin": _encode_cifar_batch("train", [0, 0, 1, 1], [0, 1, 2, 2]),
        "test.bin": _encode_cifar_batch("test", [1, 0], [2, 0]),
        "fine_label_names.txt": "cat\ndog\nant\nbee\n",
        "coarse_label_names.txt": "mammal\ninsect\n",
    }


def _pickle_cifar_batch(seed: str, **label_columns: list[int]) -> bytes:
    row_count = len(next(iter(label_columns.values())))
    batch = {"data": _generate_cifar_rows(seed, row_count), **label_columns}
    return pickle.dumps({key.encode(): value for key, value in batch.items()}, protocol=4)


def create_cifar10_pickles() -> Files:
    return {
        "data_batch_1": _pickle_cifar_batch("train", labels=[2, 0, 1, 0]),
        "test_batch": _pickle_cifar_batch("test", labels=[1, 2]),
        "batches.meta": pickle.dumps({"label_names": ANIMALS}, protocol=4),
    }


def create_cifar100_pickles() -> Files:
    return {
        "train": _pickle_cifar_batch("train", fine_labels=[2, 0, 1, 0], coarse_labels=[1, 0, 0, 0]),
        "test": _pickle_cifar_batch("test", fine_labels=[1, 2], coarse_labels=[0, 1]),
        "meta": pickle.dumps({"fine_label_names": ANIMALS, "coarse_label_names": ["mammal", "insect"]}, protocol=4),
    }


# Boxes


def _generate_boxes(image_index: int) -> list[tuple[int, int, int, int, int]]:
    """Returns 0 to 2 boxes, each as an index into `ANIMALS` and xmin, ymin, xmax, ymax in pixels."""
    return [
        ((image_index // 3 + index) % 3, 1 + 9 * index, 2 + image_index % 4, 9 + 12 * index, 11 + index)
        for index in range((image_index + 1) % 3)
    ]


def create_coco(first_box_width: int = 8) -> Files:
    """Category ids have gaps. One box is clipped, one has no area, and one is far outside, which rejects its image."""
    category_ids = [7, 1, 3]
    boxes = [
        (index, category_ids[label], [xmin, ymin, xmax - xmin, ymax - ymin])
        for index in range(15)
        for label, xmin, ymin, xmax, ymax in _generate_boxes(index)
    ]
    boxes[0][2][2] = first_box_width
    boxes += [(1, 1, [20, 4, 7, 6]), (3, 3, [5, 5, 0, 4]), (4, 7, [200, 200, 10, 10])]
    document = {
        "images": [{"id": index, "file_name": f"{index}.png", "width": WIDTH, "height": HEIGHT} for index in range(15)],
        "categories": [
            {"id": category_id, "name": name}
            for category_id, name in zip([*category_ids, 9], [*ANIMALS, "unused"], strict=True)
        ],
        "annotations": [
            {"id": index, "image_id": image_id, "category_id": category_id, "bbox": bbox, "iscrowd": int(index == 2)}
            for index, (image_id, category_id, bbox) in enumerate(boxes)
        ],
    }
    return create_directories(["images"], 15) | {"annotations/instances.json": json.dumps(document)}


def create_voc() -> Files:
    files = create_directories(["JPEGImages"], 8)
    for index in range(8):
        objects = "".join(
            f"<object><name>{ANIMALS[label]}</name><difficult>{int(label == 1)}</difficult><bndbox><xmin>{xmin}</xmin>"
            f"<ymin>{ymin}</ymin><xmax>{xmax}</xmax><ymax>{ymax}</ymax></bndbox></object>"
            for label, xmin, ymin, xmax, ymax in _generate_boxes(index)
        )
        size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
        files[f"Annotations/{index}.xml"] = f"<annotation><filename>{index}.png</filename>{size}{objects}</annotation>"
    return files | {"ImageSets/Main/train.txt": "0\n1\n2\n3\n4\n5\n", "ImageSets/Main/val.txt": "6\n7\n"}


def create_yolo() -> Files:
    files = create_directories(["images/train", "images/val", "images/test"], 5)
    for split in ("train", "val"):
        for index in range(4):  # the fifth image has no annotation file
            files[f"labels/{split}/{index}.txt"] = "".join(
                f"{label} {(xmin + xmax) / 2 / WIDTH:.6f} {(ymin + ymax) / 2 / HEIGHT:.6f} "
                f"{(xmax - xmin) / WIDTH:.6f} {(ymax - ymin) / HEIGHT:.6f}\n"
                for label, xmin, ymin, xmax, ymax in _generate_boxes(index)
            )
    files["labels/train/2.txt"] = "2 0.1 0.2 0.6 0.1 0.7 0.9 0.2 0.8\n"  # a polygon
    files["data.yaml"] = "train: images/train\nval: images/val\ntest: images/test\nnames: [cat, dog, ant]\n"
    return files


def create_box_table() -> Files:
    rows = []
    for index in range(8):
        boxes = [[ANIMALS[label], *corners] for label, *corners in _generate_boxes(index)]
        rows += [[f"{index}.png", *box, f"camera{index % 2}"] for box in boxes or [[""] * 5]]
    table = encode_csv("filename,class,xmin,ymin,xmax,ymax,camera", rows)
    return create_directories(["images"], 8) | {"boxes.csv": table}


# Masks


def create_masks(values: list[int], palette: bytes = b"", image_count: int = 6) -> Files:
    masks = {f"masks/{index}.png": encode_png(generate_mask(index, values), palette) for index in range(image_count)}
    return create_directories(["images"], image_count) | masks


def create_masks_with_defects() -> Files:
    files = create_masks([0, 1, 3, 255], image_count=14)
    del files["masks/12.png"]
    files["masks/13.png"] = encode_png(np.zeros((5, 5), np.uint8))
    return files


def create_binary_masks() -> Files:
    masks = {f"train/{index}_mask.png": encode_png(generate_mask(index, [0, 255])) for index in range(4)}
    return create_directories(["train"], 4) | create_directories(["test"]) | masks


def create_color_masks() -> Files:
    colors = np.array([[128, 64, 128], [0, 0, 0], [70, 130, 180]], np.uint8)
    masks = {f"masks/{index}.png": encode_png(colors[generate_mask(index, [0, 1, 2])]) for index in range(4)}
    class_table = "name,r,g,b\nroad,128,64,128\nwall,0,0,0\nsky,70,130,180\n"
    return create_directories(["images"], 4) | masks | {"class_dict.csv": class_table}


# TFRecords


def _create_examples(prefix: str, labels: Sequence[object], label_key: str = "class") -> list[dict[str, object]]:
    """A label of None omits the key."""
    examples = []
    for index, label in enumerate(labels):
        example = {"image": generate_png(f"{prefix}{index}"), "id": f"{prefix}{index}"}
        examples.append(example if label is None else example | {label_key: label})
    return examples


def create_tfrecords(train: Sequence[object], test: Sequence[object] = ()) -> Files:
    files = {"train00.tfrec": encode_tfrecords(_create_examples("a", train))}
    if test:
        files["test00.tfrec"] = encode_tfrecords(_create_examples("t", test))
    return files


def create_kaggle_tfrecords() -> Files:
    """Has columns, four exact duplicates, a damaged image, a compressed file and an unlabelled test split."""
    train = _create_examples("a", [index % 2 for index in range(24)], "target")
    test = _create_examples("t", [None] * 4)
    for examples in (train, test):
        for index, example in enumerate(examples):
            example |= {"patient_id": f"{example['id'][0]}{index // 2}", "age": 30 + index, "weight": index / 4}
    for index in range(4):
        train[20 + index]["image"] = train[5 * index]["image"]
    train[7]["image"] = TRUNCATED_PNG
    return {
        "train00-12.tfrec": encode_tfrecords(train[:12]),
        "train01-12.tfrec": gzip.compress(encode_tfrecords(train[12:]), mtime=0),
        "test2-2.tfrec": encode_tfrecords(test[2:]),
        "test10-2.tfrec": encode_tfrecords(test[:2]),
    }


def create_imagenet_tfrecords() -> Files:
    """Labels count from 1, a text key names them, and two classes have the same name."""
    names = {1: "tench", 2: "crane", 4: "crane"}
    examples = [
        {
            "image/encoded": encode_jpeg(generate_pixels(index)),
            "image/filename": f"{index}.JPEG",
            "image/class/label": label,
            "image/class/text": names[label],
        }
        for index, label in enumerate([1, 2, 4, 1, 4, 2])
    ]
    return {
        "train-00000-of-00001": encode_tfrecords(examples[:4]),
        "validation-00000-of-00001": encode_tfrecords(examples[4:]),
    }


def create_detection_tfrecords(label_map: dict[int, str], first_label: int = 1) -> Files:
    """Uses the keys of the Object Detection API. An empty `label_map` writes no file."""
    examples = []
    for index in range(8):
        boxes = _generate_boxes(index)
        example = {
            "image/encoded": generate_png(index),
            "image/filename": f"{index}.png",
            "image/height": HEIGHT,
            "image/width": WIDTH,
            "image/object/class/label": [box[0] + first_label for box in boxes],
            "image/object/class/text": [ANIMALS[box[0]] for box in boxes],
            "image/object/is_crowd": [int(box[0] == 2) for box in boxes],
        }
        for column, (key, side) in enumerate({"xmin": WIDTH, "ymin": HEIGHT, "xmax": WIDTH, "ymax": HEIGHT}.items(), 1):
            example[f"image/object/bbox/{key}"] = [box[column] / side for box in boxes]
        examples.append(example)
    files = {"train.record": encode_tfrecords(examples[:6]), "val.record": encode_tfrecords(examples[6:])}
    return files | {"label_map.pbtxt": encode_label_map(label_map)} if label_map else files


def create_mask_tfrecords() -> Files:
    examples = [
        {
            "image/encoded": generate_png(index),
            "image/filename": f"{index}.png",
            "image/segmentation/class/encoded": encode_png(generate_mask(index, [0, 1, 2, 255])),
        }
        for index in range(6)
    ]
    return {"train.tfrecord": encode_tfrecords(examples)}


def create_raw_tfrecords() -> Files:
    """Raw pixels under unconventional keys, without ids."""
    examples = [{"img": generate_pixels(index, 8, 8).tobytes(), "grade": index % 3} for index in range(5)]
    return {"scans.tfrecord": encode_tfrecords(examples)}


def create_tfds_directory() -> Files:
    labels_by_split = {"train": [1, 0, 2, 1], "test": [-1, -1]}
    info = {
        "name": "plants",
        "version": "2.1.0",
        "fileFormat": "tfrecord",
        "splits": [{"name": split, "shardLengths": [str(len(labels))]} for split, labels in labels_by_split.items()],
        "supervisedKeys": {"tuple": {"items": [{"featureKey": "image"}, {"featureKey": "label"}]}},
    }
    features = {
        "image": {"image": {"shape": {"dimensions": ["-1", "-1", "3"]}, "dtype": "uint8"}},
        "label": {"classLabel": {"numClasses": "4"}},
        "coarse_label": {"classLabel": {"numClasses": "2"}},
    }
    files = {
        "dataset_info.json": json.dumps(info),
        "features.json": json.dumps({"featuresDict": {"features": features}}),
        "label.labels.txt": "tulip\ndaisy\nrose\nfern\n",
        "coarse_label.labels.txt": "wild\ngarden\n",
    }
    for split, labels in labels_by_split.items():
        files[f"plants-{split}.tfrecord-00000-of-00001"] = encode_tfrecords(
            {"image": generate_png(f"{split}{index}"), "label": label, "coarse_label": index % 2}
            for index, label in enumerate(labels)
        )
    return add_prefix("2.1.0", files)
