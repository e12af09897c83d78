"""What a conversion reports about its source besides the records."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from schemas import naming
from schemas.manifest import IgnoredFiles, Rejection

_MAX_EXAMPLES = 10  # paths that are kept for each reason to ignore files


@dataclass(frozen=True)
class Diagnostics:
    """How the source was interpreted, and what became of each file that is no record. `+` concatenates two."""

    layout: tuple[str, ...] = ()  # phrases that say what decided the targets and the splits
    rejected: tuple[Rejection, ...] = ()
    ignored: Mapping[str, IgnoredFiles] = field(default_factory=dict)  # by reason
    notes: tuple[str, ...] = ()  # warnings, as whole sentences

    @classmethod
    def from_ignored_paths(cls, paths_by_reason: Mapping[str, Sequence[str]]) -> Diagnostics:
        ignored = {
            reason: IgnoredFiles(len(paths), [naming.escape_non_utf8(path) for path in paths[:_MAX_EXAMPLES]])
            for reason, paths in paths_by_reason.items()
            if paths
        }
        return cls(ignored=ignored)

    def __add__(self, other: Diagnostics) -> Diagnostics:
        ignored = dict(self.ignored)
        for reason, added in other.ignored.items():
            existing = ignored.get(reason, IgnoredFiles(0, []))
            examples = [*existing.examples, *added.examples]
            ignored[reason] = IgnoredFiles(existing.count + added.count, examples[:_MAX_EXAMPLES])
        return Diagnostics(
            self.layout + other.layout, self.rejected + other.rejected, ignored, self.notes + other.notes
        )
