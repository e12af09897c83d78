"""The features of a dataset's records, and which of them is the target."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from schemas.features.base import Feature


@dataclass(frozen=True)
class Schema:
    """`features` are in the order of their keys in a record. `target_name` is None if none of them is a target."""

    features: tuple[Feature, ...] = ()
    target_name: str | None = None

    @classmethod
    def from_stored_features(cls, features: Iterable[Feature]) -> Schema:
        """Returns the schema of a manifest's list of features, which starts with the target."""
        features = tuple(features)
        return cls(features, next((feature.name for feature in features), None))

    @property
    def target(self) -> Feature:
        """The feature that a model predicts. Raises `LookupError` if `target_name` is None."""
        if target := self.find_feature(self.target_name):
            return target
        raise LookupError("The schema has no target.")

    @property
    def columns(self) -> tuple[Feature, ...]:
        """The features besides the target, such as kept table columns and the fold."""
        return tuple(feature for feature in self.features if feature.name != self.target_name)

    def find_feature(self, name: str | None) -> Feature | None:
        return next((feature for feature in self.features if feature.name == name), None)

    def with_feature(self, feature: Feature) -> Schema:
        """Returns a schema in which `feature` replaces the one of the same name, or else is appended."""
        features_by_name = {existing.name: existing for existing in self.features} | {feature.name: feature}
        return replace(self, features=tuple(features_by_name.values()))
