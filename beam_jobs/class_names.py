"""Class names: how their spellings are compared, and the files that list them."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from schemas import naming
from schemas.errors import TfshardError, format_list
from schemas.storage import files

_INTEGER = re.compile(r"-?[0-9]{1,30}")
NUMBERED_LINE = re.compile(r"(\d{1,9})[\s,;:=]+(\S.*)")  # as in `1 ant`
_CODED_LINE = re.compile(r"([^\W\d]+\d+)[\s,;:=]+\S.*")  # as in ImageNet's `n01440764 tench`
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")

# The Object Detection API's label map, which has `item { id: 1 name: "cat" }` for each class.
_PBTXT_START = re.compile(r"(?:\s|#.*\n)*item\s*:?\s*\{")
_PBTXT_TOKEN = re.compile(r"""#.*|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|[{}]|[\w.+-]+""")
_PBTXT_ESCAPE = re.compile(rb"\\([0-3][0-7]{2}|x[0-9a-fA-F]{2}|.)")
_PBTXT_CONTROL_CHARACTERS = {b"n": b"\n", b"r": b"\r", b"t": b"\t"}


def is_integer(label: str) -> bool:
    return _INTEGER.fullmatch(label) is not None


def normalize_name(label: str) -> str:
    """Returns `label` as a dataset stores it: in Unicode's NFC form, with control characters escaped."""
    return unicodedata.normalize("NFC", naming.escape_control_characters(label))


def get_class_key(label: str) -> str:
    """Returns a key that is equal for spellings that are certainly one class, such as `00001` and `1`."""
    return str(int(label)) if is_integer(label) else normalize_name(label)


def get_loose_key(label: str) -> str:
    """Returns a key that is also equal for spellings that differ in letter case or spacing."""
    return " ".join(get_class_key(label).casefold().split())


@dataclass(frozen=True)
class ClassList:
    """Class names in the order of their indices, from `--classes` or from a file of the source."""

    path: str  # for messages
    names: Sequence[str]
    first_line_number: int | None = None  # the label, 0 or 1, that stands for the first name; None if unknown

    @classmethod
    def from_file(cls, path: str, encoding: str | None) -> ClassList:
        names = [normalize_name(name) for name in read_class_names(path, encoding)]
        if repeated_names := [name for name, count in Counter(names).items() if count > 1]:
            raise TfshardError(
                f"{path} lists {format_list(repeated_names)} more than once. Give each class one line.",
                "repeated_class_name",
            )
        return cls(path, names)

    def get_indices_by_name(self) -> dict[str, int]:
        """Returns each class's index under its name, its class key and its loose key. Exact names take precedence."""
        return {
            to_key(name): index
            for to_key in (get_loose_key, get_class_key, normalize_name)
            for index, name in enumerate(self.names)
        }

    def get_codes(self) -> list[str]:
        """Returns the code that starts each line, such as `n01440764`, or nothing unless every line has its own."""
        codes = [match[1] for name in self.names if (match := _CODED_LINE.fullmatch(name))]
        return codes if len(set(codes)) == len(self.names) else []

    def get_names_by_number(self) -> dict[int, str]:
        """Parses lines such as `1 ant` and `7 bee`. Returns nothing unless every line has a number of its own."""
        matches = [match for name in self.names if (match := NUMBERED_LINE.fullmatch(name))]
        names_by_number = {int(match[1]): match[2] for match in matches}
        return names_by_number if len(names_by_number) == len(self.names) else {}

    def strip_line_numbers(self) -> ClassList:
        """Returns the list without the numbers that count its lines from 0 or 1, or unchanged if it has none."""
        names_by_number = self.get_names_by_number()
        if names_by_number and len(set(names_by_number.values())) == len(self.names):
            for first_number in (0, 1):
                if list(names_by_number) == list(range(first_number, first_number + len(self.names))):
                    return ClassList(self.path, list(names_by_number.values()), first_number)
        return self


def read_class_names(path: str, encoding: str | None) -> list[str]:
    """Reads a file with one class name on each line. A .pbtxt label map gives lines such as `1: cat`."""
    text = decode_text(path, files.read_bytes(path), encoding)
    raw_lines = _parse_label_map(text, path) if is_label_map(text) else text.splitlines()
    lines = [line.strip().rstrip(",;").strip() for line in raw_lines]
    for line_number, line in enumerate(lines, 1):
        check_decoded(line, path, line_number)
    names = [re.sub(r'^"(.*)"$', r"\1", line) for line in lines if line]
    if not names:
        raise TfshardError(f"{path} is empty. It needs one class name on each line.", "empty_class_list")
    return names


def decode_text(path: str, data: bytes, encoding: str | None) -> str:
    """Decodes a text file. Invalid bytes become surrogates, so that they matter only where `check_decoded` says so."""
    try:
        return data.decode(encoding or json.detect_encoding(data), "surrogateescape")
    except UnicodeDecodeError as error:
        raise TfshardError(
            f"{path} is not {error.encoding} text. Save it as UTF-8, or pass --text-encoding.", "text_encoding"
        ) from None


def check_decoded(text: str, path: str, line_number: int) -> None:
    """Raises `TfshardError` if `text`, a part of what `decode_text` returned, held invalid bytes."""
    if _UNDECODED_BYTE.search(text):
        raise TfshardError(
            f"{path}, line {line_number}: {naming.escape_non_utf8(text)} is not UTF-8. Save the file as UTF-8, or "
            "name its code page, as in --text-encoding cp1252",
            "text_encoding",
        )


def is_label_map(text: str) -> bool:
    """Returns whether `text` starts like a .pbtxt label map of the Object Detection API."""
    return _PBTXT_START.match(text) is not None


def _parse_label_map(text: str, path: str) -> list[str]:
    """Returns a line such as `1: cat` for each item, ordered by id."""
    items: list[dict[str, str]] = []
    depth = 0
    tokens = (token for token in _PBTXT_TOKEN.findall(text) if not token.startswith("#"))
    for token in tokens:
        if token == "{":
            depth += 1
            if depth == 1:
                items.append({})
        elif token == "}":
            depth -= 1
        elif depth == 1 and token in ("id", "name", "display_name"):  # nested keypoints have these fields too
            items[-1][token] = _unquote_pbtxt(next(tokens, ""))
    names_by_id = {item.get("id", ""): item.get("display_name") or item.get("name") for item in items}
    are_items_valid = all(re.fullmatch(r"\d{1,9}", id) and name for id, name in names_by_id.items())
    if depth or len(names_by_id) < len(items) or not are_items_valid:
        raise TfshardError(
            f"{path} is not a complete label map. Give each item a name and a unique id.", "invalid_label_map"
        )
    return [f"{int(id)}: {names_by_id[id]}" for id in sorted(names_by_id, key=int)]


def _unquote_pbtxt(token: str) -> str:
    def decode_escape(match: re.Match[bytes]) -> bytes:
        escape = match[1]
        if len(escape) == 1:
            return _PBTXT_CONTROL_CHARACTERS.get(escape, escape)
        return bytes([int(escape[1:], 16) if escape.startswith(b"x") else int(escape, 8)])

    text = token[1:-1] if token.startswith(("'", '"')) else token
    return _PBTXT_ESCAPE.sub(decode_escape, text.encode(errors="surrogateescape")).decode(errors="surrogateescape")
