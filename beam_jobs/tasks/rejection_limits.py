"""The limits on how much of a source may be rejected before the run fails."""

from collections import Counter
from collections.abc import Sequence

from schemas.errors import RejectionCode, TfshardError, format_list
from schemas.manifest import Rejection

_MAX_REASONS_SHOWN = 5


def check_rejected_fraction(
    rejections: Sequence[Rejection], kept_count: int, max_fraction: float, after_work: bool = False
) -> None:
    """Raises `TfshardError` if over `max_fraction` of the images were rejected.

    Images that the source itself marks with the label -1 do not count. `after_work` says that shards were written.
    """
    rejected_count = sum(rejection.code is not RejectionCode.PLACEHOLDER_LABEL for rejection in rejections)
    total_count = rejected_count + kept_count
    if rejected_count <= max_fraction * total_count:
        return
    if any(rejection.code is RejectionCode.NOT_ANNOTATED for rejection in rejections):
        remedy = (
            "If the images without annotations are omitted on purpose, pass --only-listed. "
            "Otherwise fix them, or raise --max-rejected."
        )
    else:
        remedy = "Fix those images, or raise --max-rejected."
    if after_work:
        remedy += " The finished shards are kept for the next run."
    raise TfshardError(
        f"Nothing was published, because {rejected_count:,} of {total_count:,} images "
        f"({rejected_count / total_count:.1%}) were rejected, above --max-rejected {max_fraction:g}:"
        f"{_format_reasons(rejections)}\n{remedy}",
        "too_many_rejected",
    )


def check_none_emptied(
    emptied_classes: Sequence[str], emptied_splits: Sequence[str], rejections: Sequence[Rejection]
) -> None:
    """Raises `TfshardError` if a class or a split has no record left, because all its images were rejected."""
    if emptied_classes:
        subject = f"the class {format_list(emptied_classes)}"
    elif emptied_splits:
        subject = f"the split {format_list(emptied_splits)}"
    else:
        return
    raise TfshardError(
        f"Nothing was published, because {subject} would lose all its images. Rejected:{_format_reasons(rejections)}\n"
        "Fix those files, or omit them with --exclude.",
        "class_or_split_emptied",
    )


def _format_reasons(rejections: Sequence[Rejection]) -> str:
    """Returns one line for each of the commonest reasons, with its count and its first image."""
    example_ids = {rejection.reason: rejection.id for rejection in reversed(rejections)}
    reason_counts = Counter(rejection.reason for rejection in rejections).most_common(_MAX_REASONS_SHOWN)
    return "".join(f"\n  {count:,} like {example_ids[reason]}, which {reason}" for reason, count in reason_counts)
