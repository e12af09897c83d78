"""Runs the examples in the README and the manual, and checks their links. tests/cluster runs those for a cluster."""

import csv
import importlib.util
import os
import re
import runpy
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import readers
from tests import downloads
from tests.beam_jobs.annotation_helpers import write_annotated_source
from tests.helpers import ROOT, convert_quietly, run_process, run_python, run_tfshard, write_pets, write_tree

README = ROOT / "README.md"
MANUAL_PAGES = sorted(ROOT.glob("docs/*.md"))
ALL_PAGES = [README, *MANUAL_PAGES]
RECIPES_PAGE = ROOT / "docs/recipes.md"
# PyTorch is too large to be a test dependency. This stub takes the documented arguments, and reads the records by
# index as PyTorch's loader does.
TORCH_STUB = """
from types import SimpleNamespace as Module
def DataLoader(dataset, batch_size, shuffle, num_workers):
    assert [dataset[index] for index in range(len(dataset))]
torch = Module(utils=Module(data=Module(DataLoader=DataLoader)))
"""


def find_code_blocks(markdown, language):
    return re.findall(rf"```{language}\n(.*?)```", markdown, re.DOTALL)


@pytest.fixture
def example_directory(tmp_path):
    """A working directory with the files that the examples refer to."""
    directory = tmp_path / "home"
    write_pets(directory / "pets")
    write_tree(directory, "new_photo.jpg")
    write_tree(directory / "dogs-vs-cats", "train/cat.0.jpg", "train/dog.0.jpg", "test1/1.jpg")
    write_tree(directory / "oxford-pets", "images/Bengal_1.jpg", "images/pug_1.jpg", "annotations/pug_1.png")

    header = "image_id,diagnosis,findings,diameter,age,site,patient_id"
    rows = [f"{index},{'ab'[index % 2]},itchy|red,{index}.5,{40 + index},arm,p{index // 2}" for index in range(4)]
    write_tree(directory, *(f"lesions/{index}.jpg" for index in range(4)), {"lesions.csv": "\n".join([header, *rows])})

    write_annotated_source(directory / "street", "boxes")
    write_annotated_source(directory / "cells", "masks")
    np.savez(directory / "scans.npz", scans=np.zeros((2, 4, 4)), masks=np.ones((2, 4, 4)), grade=[0, 1])
    convert_quietly("flowers", from_path=directory / "pets")
    convert_quietly("sample")
    return directory


def run_shell_example(line, working_directory):
    program, *arguments = shlex.split(line, comments=True) or [""]
    if program.endswith("tfshard"):
        result = run_tfshard(*arguments, cwd=working_directory)
    elif program.endswith("python") and arguments[0] == "-c":
        result = run_process("sh", "-c", line.replace(program, sys.executable, 1), cwd=working_directory)
    elif program == "make":
        result = run_process("make", "--dry-run", *arguments, cwd=ROOT, env={"PATH": os.environ["PATH"]})
    elif arguments[:1] == ["-m"]:
        result = run_process(sys.executable, *arguments, cwd=working_directory)
    else:
        assert program in ("", "docker"), f"no test runs this: {line}"
        return
    assert result.returncode == 0, f"{line}\n{result.stderr}"


def run_examples(markdown, working_directory):
    """Runs each line of the shell blocks, and then all Python blocks as one script."""
    for line in "".join(find_code_blocks(markdown, "sh")).splitlines():
        run_shell_example(line, working_directory)
    script = "\n".join(find_code_blocks(markdown, "python"))
    if not importlib.util.find_spec("torch"):
        script = script.replace("import torch", TORCH_STUB)
    run_python(script, cwd=working_directory)


@pytest.mark.parametrize("page", [page for page in ALL_PAGES if page != RECIPES_PAGE], ids=lambda page: page.name)
def test_examples_run(page, example_directory):
    run_examples(page.read_text(), example_directory)


def run_recipe(section_title, working_directory):
    text_after_title = RECIPES_PAGE.read_text().split(f"\n## {section_title}\n")[1]
    run_examples(text_after_title.split("\n## ")[0], working_directory)


def test_kaggle_recipe_groups_folds_by_patient_and_writes_a_submission(tmp_path):
    lesions, test_names = downloads.write_melanoma(tmp_path / "melanoma")
    run_recipe("A Kaggle competition", tmp_path)

    labels_by_fold = [
        {Path(record.id).stem: record.label for record in readers.records("melanoma", "val", fold=fold)}
        for fold in range(5)
    ]
    stored_labels = sorted(item for labels in labels_by_fold for item in labels.items())
    assert stored_labels == sorted((name, lesion.target) for name, lesion in lesions.items())
    patients_by_fold = [{lesions[name].patient_id for name in labels} for labels in labels_by_fold]
    assert all(patients_by_fold)
    assert sum(map(len, patients_by_fold)) == len(set().union(*patients_by_fold))

    header, *rows = csv.reader((tmp_path / "submission.csv").read_text().splitlines())
    assert header == ["image_name", "target"]
    assert [name for name, _ in rows] == test_names
    probabilities = {float(probability) for _, probability in rows}
    assert len(probabilities) == len(test_names)
    assert all(0 < probability < 1 for probability in probabilities)


def test_imagenet_recipe_gives_each_image_its_split_and_synset(tmp_path):
    expected = downloads.write_imagenet(tmp_path / "imagenet")
    run_recipe("ImageNet", tmp_path)
    info = readers.info("imagenet")
    assert info.classes == [f"{synset} {words}" for synset, words in downloads.IMAGENET_SYNSETS.items()]
    synsets = [*downloads.IMAGENET_SYNSETS, None]  # an unlabelled record has the label -1
    actual = {
        record.id.removeprefix("ILSVRC/Data/CLS-LOC/"): (split, synsets[record.label])
        for split in info.splits
        for record in readers.records("imagenet", split)
    }
    assert actual == expected


def test_coco_recipe_stores_the_instance_boxes(tmp_path):
    expected_boxes = downloads.write_coco2017(tmp_path / "coco")
    run_recipe("COCO", tmp_path)
    info = readers.info("coco")
    assert info.classes == ["person", "stop sign", "toothbrush"]
    assert info.splits == {"train": 4, "validation": 3, "test": 2}
    for record in readers.records("coco", "train+validation+test"):
        objects = zip(record.label["labels"], record.label["boxes"].round(2).tolist(), strict=True)
        assert [(info.classes[class_index], *box) for class_index, box in objects] == expected_boxes[record.id]


def test_targets_figure_can_be_regenerated(tmp_path):
    figure = runpy.run_path(ROOT / "docs/make_figures.py")["render_targets_figure"](tmp_path)
    assert figure.size == Image.open(ROOT / "docs/targets.png").size
    assert readers.info(tmp_path / "Detection").classes == ["tree", "house", "sun"]


def list_anchors(page):
    """Returns the anchor that GitHub generates for each section title of `page`."""
    titles = re.findall(r"(?m)^#+ (.+)", page.read_text())
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_every_relative_link_resolves():
    for page in ALL_PAGES:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                assert anchor in list_anchors(target), f"{page.name}: {path}#{anchor}"


def test_readme_lists_every_page():
    readme_text = README.read_text()
    unlisted_pages = [page.name for page in MANUAL_PAGES if f"](docs/{page.name}) |" not in readme_text]
    assert unlisted_pages == []


def test_every_convert_option_is_documented():
    flag_pattern = re.compile(r"--[a-z-]+")
    help_flags = set(flag_pattern.findall(run_tfshard("convert", "--help").stdout)) - {"--help", "--runner"}
    documented_flags = set(flag_pattern.findall((ROOT / "docs/convert.md").read_text()))
    assert help_flags <= documented_flags
