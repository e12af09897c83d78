"""Miniatures of well-known dataset downloads: their real directories, names and columns, with synthetic content."""

import itertools
import json
from typing import NamedTuple

from tests.beam_jobs.annotation_helpers import HEIGHT, WIDTH, make_mask, make_voc_xml
from tests.helpers import make_image, write_tree

IMAGENET_SYNSETS = {"n01440764": "tench, Tinca tinca", "n02012849": "crane", "n03126707": "crane"}


class Lesion(NamedTuple):
    patient_id: str
    target: int


def format_csv(header, rows):
    return "".join(f"{line}\n" for line in (header, *rows))


def write_melanoma(root):
    """Writes Kaggle's SIIM-ISIC competition. Returns each training image's `Lesion`, and the test images' names."""
    lesions = {
        f"ISIC_{index * 7919 % 1000:07}": Lesion(f"IP_{index // 3:07}", int(index % 5 == 0)) for index in range(30)
    }
    test_names = ["ISIC_0052060", "ISIC_0052349", "ISIC_0058510"]
    benign_diagnoses = itertools.cycle(["unknown,benign,0", "nevus,benign,0"])
    train_rows = []
    for index, (name, lesion) in enumerate(lesions.items()):
        metadata = "male,45.0,head/neck" if index else ",,"
        diagnosis = "melanoma,malignant,1" if lesion.target else next(benign_diagnoses)
        train_rows.append(f"{name},{lesion.patient_id},{metadata},{diagnosis}")
    shared_header = "image_name,patient_id,sex,age_approx,anatom_site_general_challenge"
    tables = {
        "train.csv": format_csv(f"{shared_header},diagnosis,benign_malignant,target", train_rows),
        "test.csv": format_csv(shared_header, [f"{name},IP_3579794,female,70.0," for name in test_names]),
        "sample_submission.csv": format_csv("image_name,target", [f"{name},0" for name in test_names]),
    }
    write_tree(root, tables)
    for split, names in (("train", lesions), ("test", test_names)):
        write_tree(root, *(f"jpeg/{split}/{name}.jpg" for name in names))
        write_tree(root, {f"{split}/{name}.dcm": bytes(128) + b"DICM" for name in names})
        write_tree(root, {f"tfrecords/{split}00-{len(names)}.tfrec": b""})
    return lesions, test_names


def format_imagenet_solution(synsets_by_name):
    rows = [f"{name},{synset} 9 9 20 20 {synset} 1 2 3 4 " for name, synset in synsets_by_name.items()]
    return format_csv("ImageId,PredictionString", rows)


def format_image_set(names):
    return "".join(f"{name} {line_number}\n" for line_number, name in enumerate(names, 1))


def write_imagenet(root):
    """Writes ImageNet as Kaggle packages it. Returns the split and the synset of each image, by its path."""
    train_synsets = {f"{synset}_{number}": synset for synset in IMAGENET_SYNSETS for number in (18, 36, 10026)}
    validation_synsets = {
        f"ILSVRC2012_val_{number:08}": synset for number, synset in enumerate(reversed(IMAGENET_SYNSETS), 1)
    }
    test_names = [f"ILSVRC2012_test_{number:08}" for number in (1, 2)]
    # Only some training images have boxes.
    localized_synsets = {name: synset for name, synset in train_synsets.items() if not name.endswith("_36")}
    stems = {name: f"train/{synset}/{name}" for name, synset in train_synsets.items()}
    stems |= {name: f"val/{name}" for name in validation_synsets}

    expected = {f"{stems[name]}.JPEG": ("train", synset) for name, synset in train_synsets.items()}
    expected |= {f"{stems[name]}.JPEG": ("validation", synset) for name, synset in validation_synsets.items()}
    expected |= {f"test/{name}.JPEG": ("test", None) for name in test_names}
    # The real dataset has one PNG under a JPEG's name.
    misnamed_png = {"train/n01440764/n01440764_18.JPEG": make_image(format="PNG")}
    write_tree(root / "ILSVRC/Data/CLS-LOC", *expected, misnamed_png)

    annotations = {
        f"{stems[name]}.xml": make_voc_xml((synset, 9, 9, 20, 20), file_name=name)
        for name, synset in (localized_synsets | validation_synsets).items()
    }
    write_tree(root / "ILSVRC/Annotations/CLS-LOC", annotations)
    image_sets = {
        "train_cls.txt": format_image_set(f"{synset}/{name}" for name, synset in train_synsets.items()),
        "train_loc.txt": format_image_set(f"{synset}/{name}" for name, synset in localized_synsets.items()),
        "val.txt": format_image_set(validation_synsets),
        "test.txt": format_image_set(test_names),
    }
    write_tree(root / "ILSVRC/ImageSets/CLS-LOC", image_sets)
    tables = {
        "LOC_synset_mapping.txt": "".join(f"{synset} {words}\n" for synset, words in IMAGENET_SYNSETS.items()),
        "LOC_train_solution.csv": format_imagenet_solution(localized_synsets),
        "LOC_val_solution.csv": format_imagenet_solution(validation_synsets),
        "LOC_sample_submission.csv": format_imagenet_solution(dict.fromkeys(test_names, "n03059685")),
    }
    write_tree(root, tables)
    return expected


def write_coco_json(root, name, image_ids, **sections):
    images = [
        {"license": 4, "file_name": f"{image_id:012}.jpg", "height": HEIGHT, "width": WIDTH, "id": image_id}
        for image_id in image_ids
    ]
    content = {"info": {"description": "COCO 2017 Dataset"}, "licenses": [{"id": 4}], "images": images, **sections}
    write_tree(root, {f"annotations/{name}.json": json.dumps(content)})


def write_coco2017(root):
    """Writes COCO with the annotations of all tasks. Returns each image's boxes: (class, xmin, ymin, xmax, ymax)."""
    categories = [
        {"supercategory": "thing", "id": category_id, "name": name}
        for category_id, name in {1: "person", 13: "stop sign", 90: "toothbrush"}.items()
    ]
    polygon = {"segmentation": [[8.5, 6.0, 16.0, 6.0, 16.0, 18.0]], "iscrowd": 0, "bbox": [8.5, 6.0, 7.5, 12.0]}
    crowd = {"segmentation": {"counts": [272, 2, 494], "size": [HEIGHT, WIDTH]}, "iscrowd": 1, "bbox": [0, 0, 32, 12]}
    objects = [polygon | {"category_id": 90}, crowd | {"category_id": 1}]
    object_boxes = [("toothbrush", 8.5, 6, 16, 18), ("person", 0, 0, 32, 12)]

    expected_boxes = {}
    for split, image_ids in {"train2017": (9, 25, 34, 36), "val2017": (139, 285, 632)}.items():
        instances = []
        for index, image_id in enumerate(image_ids):
            object_count = index % 3
            expected_boxes[f"{split}/{image_id:012}.jpg"] = object_boxes[:object_count]
            instances += [
                fields | {"area": 45.0, "image_id": image_id, "id": 10 * image_id + fields["iscrowd"]}
                for fields in objects[:object_count]
            ]
        no_keypoints = {"num_keypoints": 0, "keypoints": [0] * 51}
        people = [instance | no_keypoints for instance in instances if instance["category_id"] == 1]
        captions = [{"image_id": image_id, "id": image_id, "caption": "A blur."} for image_id in image_ids]
        write_coco_json(root, f"instances_{split}", image_ids, annotations=instances, categories=categories)
        write_coco_json(root, f"person_keypoints_{split}", image_ids, annotations=people, categories=categories[:1])
        write_coco_json(root, f"captions_{split}", image_ids, annotations=captions)

    test_ids = (1, 16)
    write_coco_json(root, "image_info_test2017", test_ids, categories=categories)
    write_coco_json(root, "image_info_test-dev2017", test_ids[:1], categories=categories)
    expected_boxes |= {f"test2017/{image_id:012}.jpg": [] for image_id in test_ids}
    write_tree(root, *expected_boxes)
    return expected_boxes


def write_cityscapes(root):
    """Writes Cityscapes, with four files in `gtFine` for each image. Returns the values in each image's `labelIds`."""
    expected_values = {}
    cities = [("train", "aachen"), ("train", "bochum"), ("val", "lindau"), ("test", "bonn")]
    for index, (split, city) in enumerate(cities):
        prefix = f"{split}/{city}/{city}_00000{index}_000019"
        label_ids = [0, 1, 3] if split == "test" else [1, 7, 20 + index]
        expected_values[f"leftImg8bit/{prefix}_leftImg8bit.png"] = label_ids
        annotations = {
            "labelIds.png": make_mask(*label_ids),
            "instanceIds.png": make_mask(1, 7, 26),
            "color.png": make_mask((0, 0, 0), (128, 64, 128)),
            "polygons.json": '{"imgHeight": 24, "imgWidth": 32, "objects": []}',
        }
        write_tree(root, {f"gtFine/{prefix}_gtFine_{suffix}": content for suffix, content in annotations.items()})
    write_tree(root, *expected_values, {"README": "", "license.txt": ""}, format="PNG")
    return expected_values
