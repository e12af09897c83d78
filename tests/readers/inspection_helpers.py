"""Writes and parses the HTML page of `inspect`."""

import base64
import io

from PIL import Image

import readers
from tests.readers.helpers import HtmlPage


def inspect_with_page(dataset, output_directory):
    """Writes `page.html` into `output_directory`. Returns the report and the parsed page."""
    page_path = output_directory / "page.html"
    report = readers.inspect(dataset, html=page_path)
    return report, HtmlPage(page_path)


def decode_data_url(url):
    _, _, base64_data = url.partition(",")
    return Image.open(io.BytesIO(base64.b64decode(base64_data)))
