"""Heuristics for names: the split that a directory, file, key or cell refers to, and the file type of a suffix."""

import functools
import re
import unicodedata

_SPLIT_SYNONYMS = {
    "train": "training|train|trn",
    "validation": "validation|validating|validate|valid|val|dev|eval",
    "test": "testing|test|tst|t10k",
}
# Each split has a named group, so `Match.lastgroup` is the split that matched.
_ANY_SPLIT = "|".join(f"(?P<{split}>{synonyms})" for split, synonyms in _SPLIT_SYNONYMS.items())
_GENERIC_WORD = "(?:set|data|dataset|images?|imgs?|dir|folder|split)"
_SPLIT_NAME_PATTERN = re.compile(rf"(?:.+ )?(?:{_ANY_SPLIT})(?: ?{_GENERIC_WORD}| ?(?:19|20)\d\d)?")
_SPLIT_WORD_PATTERN = re.compile(rf"(?:[xy]|{_GENERIC_WORD})?(?:{_ANY_SPLIT})(?:[xy]|labels?|{_GENERIC_WORD})?")
_SPLIT_LIKE_PATTERN = re.compile(
    rf"(?:.+ )?(?:(?:{_ANY_SPLIT})(?: ?{_GENERIC_WORD})?(?: ?v? ?\d+| [ab]| public| private| new| old| extra)"
    r"|pred|predict|predictions?|unlabell?ed|hold ?out|inference|submission|evaluation|trainval)"
)

IMAGE_SUFFIX = (
    r"\.(?:jpe?g|jpe|jfif|mpo|a?png|gif|bmp|webp|tiff?|avif|hei[cf]|psd|p[bgpn]m|jp2|jxl|svg|cr[23]|nef|arw|dng)"
)
# The name of a downloaded image may end in the rest of its URL, as in `cat.jpg?width=200`.
_IMAGE_NAME_PATTERN = re.compile(rf".*{IMAGE_SUFFIX}(?:[?&#!:@].*)?", re.IGNORECASE | re.DOTALL)
_COMMON_IMAGE_SUFFIXES = (".jpg", ".png", ".JPEG")  # a fast path that avoids the pattern for most files
_ANNOTATION_WORD_PATTERN = re.compile(
    r"\b(annotation|mask|label|trimap|segmentation|ground ?truth|gt|thumb(?:nail)?)s?\b"
)
_ARCHIVE_NAME_PATTERN = re.compile(r"(.+?)\.(zip|tar|tgz|tar\.(gz|bz2|xz))", re.IGNORECASE | re.DOTALL)


def is_image_name(name: str) -> bool:
    """Returns whether `name` has an image suffix. Such a file is rejected, not ignored, if it is not an image."""
    return name.endswith(_COMMON_IMAGE_SUFFIXES) or _IMAGE_NAME_PATTERN.fullmatch(name) is not None


def get_archive_stem(path: str) -> str | None:
    """Returns `path` without its archive suffix, or None if it has no such suffix."""
    match = _ARCHIVE_NAME_PATTERN.fullmatch(path)
    return match[1] if match else None


def split_words(name: str) -> list[str]:
    """Splits `name` into lowercase words: `trainLabels-v2.csv` gives train, labels, v2 and csv."""
    normalized_name = unicodedata.normalize("NFKC", name)
    spaced_name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", normalized_name)
    return re.findall(r"[^\W_]+", spaced_name.lower())


def _normalize_name(name: str) -> str:
    return " ".join(split_words(name))


@functools.lru_cache(4096)
def parse_split_name(name: str) -> str | None:
    """Returns the split that the whole of `name` denotes, as `Training`, `test_set`, `seg_train` and `val2017` do."""
    match = _SPLIT_NAME_PATTERN.fullmatch(_normalize_name(name))
    return match.lastgroup if match else None


def is_split_like(name: str) -> bool:
    """Returns whether `name` is unlikely to be a class but denotes no definite split, as `test1` and `seg_pred`."""
    return _SPLIT_LIKE_PATTERN.fullmatch(_normalize_name(name)) is not None


def find_mentioned_split(name: str) -> str | None:
    """Returns the split that a word of `name` refers to, or None unless there is exactly one such split.

    `xtrain`, `val_labels`, `t10k-images-idx3-ubyte` and `test2.npz` each mention a split.
    """
    matches = (_SPLIT_WORD_PATTERN.fullmatch(word.rstrip("0123456789")) for word in split_words(name))
    splits = {match.lastgroup for match in matches if match}
    return splits.pop() if len(splits) == 1 else None


def remove_split_words(name: str) -> list[str]:
    """Returns the words of `name` without their references to a split: `xtrain` gives x."""
    words = (
        re.sub(_ANY_SPLIT, "", word, count=1) if _SPLIT_WORD_PATTERN.fullmatch(word) else word
        for word in split_words(name)
    )
    return [word for word in words if word]


def find_annotation_word(path: str) -> str | None:
    """Returns the word, such as `mask`, by which the last component of `path` denotes annotations or thumbnails."""
    basename = path.rpartition("/")[2]
    match = _ANNOTATION_WORD_PATTERN.search(_normalize_name(basename))
    return match[1] if match else None
