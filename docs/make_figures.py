"""Regenerates the manual's figures from synthetic data: `python docs/make_figures.py`. It needs Chromium."""

import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

import beam_jobs
import readers

IMAGE_SIDE = 448
HORIZON_Y = 250
CAPTION_HEIGHT = 52
SCENE_COUNT = 8
CLASS_NAMES = ["background", "tree", "house", "sun"]


class SeasonColors(NamedTuple):
    sky: str
    grass: str
    leaves: str


class Shape(NamedTuple):
    draw_method: str  # the name of a method of `ImageDraw`
    coordinates: tuple[int, ...]
    color: str


class Panel(NamedTuple):
    """One column of targets.png, and the options of `convert` that select its kind of target."""

    title: str
    subtitle: str
    options: dict[str, Any]


SEASON_COLORS = {
    "summer": SeasonColors("#9fd3f5", "#8cc269", "#2f7d46"),
    "autumn": SeasonColors("#fbe0b5", "#cdb365", "#d4692b"),
}
PANELS = [
    Panel("Classification", "from directories or a table", {"labels": "table.csv", "label_column": "season"}),
    Panel("Multi-label", "from a table", {"labels": "table.csv", "label_column": "tags", "multi_label": True}),
    Panel("Regression", "from a table", {"labels": "table.csv", "target": "trees"}),
    Panel("Detection", "from COCO, VOC or YOLO", {"boxes": "boxes.json"}),
    Panel("Segmentation", "from a directory of masks", {"masks": "masks", "classes": "classes.txt"}),
]


@dataclass
class Scene:
    """A synthetic landscape with its annotations."""

    season: str
    image: Image.Image
    mask: Image.Image
    boxes: list[tuple[str, tuple[int, int, int, int]]]  # the class name, and left, top, right, bottom

    def add_object(self, class_name: str, shapes: list[Shape]) -> None:
        """Draws `shapes` as one object, and adds it to the mask and the boxes."""
        silhouette = Image.new("L", self.mask.size)
        for shape in shapes:
            getattr(ImageDraw.Draw(self.image), shape.draw_method)(shape.coordinates, shape.color)
            getattr(ImageDraw.Draw(silhouette), shape.draw_method)(shape.coordinates, 255)
        self.mask.paste(CLASS_NAMES.index(class_name), mask=silhouette)
        self.boxes.append((class_name, silhouette.getbbox() or (0, 0, 0, 0)))


def make_tree(x: int, ground_y: int, leaf_color: str) -> list[Shape]:
    trunk = Shape("rectangle", (x - 10, ground_y - 60, x + 10, ground_y), "#7a5230")
    crown = Shape("ellipse", (x - 52, ground_y - 160, x + 52, ground_y - 45), leaf_color)
    return [trunk, crown]


def make_house(x: int, ground_y: int) -> list[Shape]:
    walls = Shape("rectangle", (x - 48, ground_y - 72, x + 48, ground_y), "#f7f1e3")
    door = Shape("rectangle", (x - 12, ground_y - 44, x + 12, ground_y), "#55657a")
    roof = Shape("polygon", (x - 60, ground_y - 72, x, ground_y - 125, x + 60, ground_y - 72), "#b8433a")
    return [walls, door, roof]


def make_random_scene(rng: random.Random) -> Scene:
    season = rng.choice(list(SEASON_COLORS))
    colors = SEASON_COLORS[season]
    size = (IMAGE_SIDE, IMAGE_SIDE)
    scene = Scene(season, Image.new("RGB", size, colors.sky), Image.new("L", size), [])
    ImageDraw.Draw(scene.image).ellipse((-300, HORIZON_Y, IMAGE_SIDE + 300, 2 * IMAGE_SIDE), colors.grass)

    sun_x = rng.randint(60, IMAGE_SIDE - 60)
    sun_y = rng.randint(70, 100)
    scene.add_object("sun", [Shape("ellipse", (sun_x - 36, sun_y - 36, sun_x + 36, sun_y + 36), "#ffd23f")])

    class_names = ["house", "tree", rng.choice(["tree", "house"])]
    for class_name, x in zip(class_names, rng.sample([80, 224, 368], 3), strict=True):
        ground_y = rng.randint(320, 420)
        shapes = make_tree(x, ground_y, colors.leaves) if class_name == "tree" else make_house(x, ground_y)
        scene.add_object(class_name, shapes)
    return scene


def write_source(directory: Path, rng: random.Random) -> None:
    """Writes scenes with every kind of annotation: a label table, COCO boxes and masks."""
    (directory / "images").mkdir(parents=True)
    (directory / "masks").mkdir()
    table_lines = ["file,season,tags,trees"]
    coco_images = []
    coco_annotations = []
    for index in range(SCENE_COUNT):
        scene = make_random_scene(rng)
        image_path = f"images/{index}.png"
        scene.image.save(directory / image_path)
        scene.mask.save(directory / f"masks/{index}.png")
        class_names = [class_name for class_name, _ in scene.boxes]
        table_lines.append(f"{image_path},{scene.season},{'|'.join(class_names)},{class_names.count('tree')}")
        coco_images.append({"id": index, "file_name": image_path})
        for class_name, (left, top, right, bottom) in scene.boxes:
            box = [left, top, right - left, bottom - top]
            coco_annotations.append({"image_id": index, "category_id": CLASS_NAMES.index(class_name), "bbox": box})
    categories = [{"id": index, "name": name} for index, name in enumerate(CLASS_NAMES) if name != "background"]
    coco = {"images": coco_images, "annotations": coco_annotations, "categories": categories}
    (directory / "boxes.json").write_text(json.dumps(coco))
    (directory / "table.csv").write_text("\n".join(table_lines))
    (directory / "classes.txt").write_text("\n".join(CLASS_NAMES))


def render_targets_figure(work_directory: Path) -> Image.Image:
    """Returns one record of each kind of target, as `readers.show` renders it, side by side."""
    source = work_directory / "scenes"
    write_source(source, random.Random(0))
    columns = []
    for index, panel in enumerate(PANELS):
        dataset = work_directory / panel.title
        excluded_paths = [] if "masks" in panel.options else ["masks"]
        beam_jobs.convert(source, output=dataset, exclude=excluded_paths, quiet=True, **panel.options)
        record_image = readers.show(dataset, f"train[{index}:]", n=1)
        column = Image.new("RGB", (record_image.width, record_image.height + CAPTION_HEIGHT), "white")
        column.paste(record_image, (0, CAPTION_HEIGHT))
        ImageDraw.Draw(column).text((6, 6), panel.title, "black", ImageFont.load_default(21))
        ImageDraw.Draw(column).text((6, 33), panel.subtitle, "#555555", ImageFont.load_default(15))
        columns.append(np.asarray(column))
    return Image.fromarray(np.hstack(columns))


def render_inspect_figure(work_directory: Path) -> Image.Image:
    """Returns a screenshot of the page that `inspect --html` writes for the sample dataset."""
    browser = shutil.which("chromium")
    if not browser:
        sys.exit("inspect.png needs chromium on the PATH.")
    dataset = work_directory / "sample"
    page_path = work_directory / "page.html"
    screenshot_path = work_directory / "page.png"
    beam_jobs.convert("sample", output=dataset, validation=0.2, quiet=True)
    readers.inspect(dataset, html=page_path)

    flags = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")  # Chromium does not start as root without it
    flags += ["--headless", "--disable-gpu", "--hide-scrollbars", "--window-size=960,990"]
    flags += [f"--screenshot={screenshot_path}", f"--user-data-dir={work_directory / 'browser'}"]
    subprocess.run([browser, *flags, page_path.as_uri()], check=True, capture_output=True)
    return Image.open(screenshot_path).convert("RGB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        render_targets_figure(Path(directory)).save(Path(__file__).with_name("targets.png"), optimize=True)
        render_inspect_figure(Path(directory)).save(Path(__file__).with_name("inspect.png"), optimize=True)
