"""The feature class for each `kind` in a manifest."""

from schemas.features.base import Feature
from schemas.features.boxes import BoxesFeature
from schemas.features.classification import FoldFeature, LabelFeature, MultiLabelFeature
from schemas.features.mask import MaskFeature
from schemas.features.tabular import RegressionFeature, ScalarFeature

FEATURE_TYPES: dict[str, type[Feature]] = {
    feature_type.kind: feature_type
    for feature_type in (
        LabelFeature,
        MultiLabelFeature,
        RegressionFeature,
        BoxesFeature,
        MaskFeature,
        ScalarFeature,
        FoldFeature,
    )
}
