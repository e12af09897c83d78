"""The result of scanning a source: its samples, their raw columns, and what was learned on the way."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from beam_jobs.diagnostics import Diagnostics
from beam_jobs.raw_column import RawColumn
from beam_jobs.sample_table import SampleTable
from schemas import naming
from schemas.errors import RejectionCode
from schemas.features.schema import Schema
from schemas.manifest import Rejection


@dataclass(frozen=True)
class PixelFormat:
    """The form in which a source holds its images."""

    is_encoded: bool  # they are image files such as JPEGs; otherwise they are pixels, which are stored raw by default
    dtype: str = "uint8"  # of the stored pixels
    intensity_range: tuple[float, float] | None = None  # the values of black and white, if padding or encoding needs it
    opening_cost: int = 0  # the fixed cost of reading one image, as a number of bytes that take as long
    color: str | None = None  # the default of `--color`, if the source has its own
    decoded_from_files: bool = False  # they are pixels that an earlier conversion decoded from image files

    @property
    def from_files(self) -> bool:
        """Whether the images are, or once were, image files. White is then the highest value of their bit depth."""
        return self.is_encoded or self.decoded_from_files


@dataclass(frozen=True)
class AuxiliaryFiles:
    """What a source holds besides its samples, as paths within it. Annotations may be among it, or refer to it."""

    files: Sequence[str] = ()  # that are no images, and that no annotation parser has consumed yet
    excluded: Sequence[str] = ()  # that an option leaves out
    directories: Sequence[str] = ()  # that have no image directly in them


@dataclass(frozen=True)
class Exclusion:
    """Why an image does not become a record. With a `code` it is rejected, and with None it is only ignored."""

    reason: str  # of a rejection, a predicate that follows the id, as in "has no row"; otherwise a key of `ignored`
    code: RejectionCode | None


@dataclass(frozen=True, eq=False)
class SourceScan:
    """A source's samples while they are parsed. It is immutable, so each parsing step returns a new one."""

    samples: SampleTable  # in the source's order
    pixel_format: PixelFormat
    diagnostics: Diagnostics = field(default_factory=Diagnostics)
    auxiliary_files: AuxiliaryFiles = field(default_factory=AuxiliaryFiles)
    target: RawColumn | None = None  # set by `builders.targets.add_target`
    columns: tuple[RawColumn, ...] = ()  # besides the target

    @property
    def feature_names(self) -> list[str]:
        """The names that the target and the other columns will have in a record."""
        return [column.feature_name for column in (self.target, *self.columns) if column]

    def with_diagnostics(self, diagnostics: Diagnostics) -> SourceScan:
        """Returns the scan with `diagnostics` appended to its own."""
        return replace(self, diagnostics=self.diagnostics + diagnostics)

    def with_column(self, column: RawColumn) -> SourceScan:
        return replace(self, columns=(*self.columns, column))

    def with_splits(self, splits: np.ndarray) -> SourceScan:
        """Returns the scan with each sample in the split that `splits` gives, as an index into `naming.SPLITS`."""
        return replace(self, samples=self.samples.with_columns(split=splits))

    def select_samples(self, selection: np.ndarray) -> SourceScan:
        """Returns the samples that an index array or a boolean mask selects. The caller accounts for the others."""
        return replace(
            self,
            samples=self.samples[selection],
            target=self.target and self.target.select_rows(selection),
            columns=tuple(column.select_rows(selection) for column in self.columns),
        )

    def exclude_samples(self, exclusions: Mapping[int, Exclusion]) -> SourceScan:
        """Returns the scan without the samples at the indices of `exclusions`, which its diagnostics then report."""
        if not exclusions:
            return self
        rejections = []
        ignored_ids = defaultdict(list)
        for index, exclusion in exclusions.items():
            sample_id = self.samples.ids[index]
            if exclusion.code is None:
                ignored_ids[exclusion.reason].append(sample_id)
            else:
                rejections.append(Rejection(naming.escape_non_utf8(sample_id), exclusion.reason, exclusion.code))
        diagnostics = Diagnostics(rejected=tuple(rejections)) + Diagnostics.from_ignored_paths(ignored_ids)
        kept_indices = np.delete(np.arange(len(self.samples)), list(exclusions))
        return self.select_samples(kept_indices).with_diagnostics(diagnostics)


def apply_exclusions[Value](scan: SourceScan, outcomes: Sequence[Value | Exclusion]) -> tuple[SourceScan, list[Value]]:
    """Takes a value or an `Exclusion` for each sample. Returns the scan of the samples with a value, and the values."""
    values = [outcome for outcome in outcomes if not isinstance(outcome, Exclusion)]
    if len(values) == len(outcomes):
        return scan, values
    exclusions = {index: outcome for index, outcome in enumerate(outcomes) if isinstance(outcome, Exclusion)}
    return scan.exclude_samples(exclusions), values


@dataclass(frozen=True, eq=False)
class AnnotatedSamples:
    """A scan whose raw columns were built into features. `samples.values` has the values of each one in `schema`."""

    samples: SampleTable  # in the source's order
    schema: Schema
    pixel_format: PixelFormat
    diagnostics: Diagnostics
