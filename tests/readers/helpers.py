"""Helpers that collect the output of the readers."""

from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

import readers

parametrize_cache = pytest.mark.parametrize("cache", [True, False], ids=["cached", "streamed"])


def collect_ids(batches):
    """Returns the ids, in order, of elements that were loaded with `extras="id"`."""
    return [record_id.decode() for *_, extras in batches for record_id in np.atleast_1d(extras["id"].numpy())]


def collect_images_by_id(batches):
    """Returns the images of batches that were loaded with `extras="id"`."""
    return {
        record_id.decode(): image
        for images, *_, extras in batches
        for image, record_id in zip(images.numpy(), extras["id"].numpy(), strict=True)
    }


def read_records_by_id(directory, split="train"):
    return {record.id: record for record in readers.records(directory, split)}


def get_load_error(*arguments, **options):
    """Returns the `UsageError` that `readers.load` must raise."""
    with pytest.raises(readers.UsageError) as caught:
        readers.load(*arguments, **options)
    return caught.value


class HtmlPage(HTMLParser):
    """A parsed HTML file. `sources` are the values of its `src`, `href` and event handler attributes."""

    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.sources = []
        self.text = ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href") or name.startswith("on")]

    def handle_data(self, data):
        self.text += data
