"""Each case gives the result that release 0.3.0 gave."""

import pytest

from tests.regression.cases import CASES
from tests.regression.runner import prepare_case, run_case
from tests.regression.snapshot import SNAPSHOT_DIRECTORY, assert_snapshots_match, find_differences, load_snapshot


@pytest.mark.parametrize("case_name", CASES)
def test_result_matches_release(case_name, tmp_path):
    prepare_case(CASES[case_name], tmp_path)
    assert_snapshots_match(load_snapshot(case_name), run_case(CASES[case_name], tmp_path))


def test_each_snapshot_belongs_to_a_case():
    assert {path.stem for path in SNAPSHOT_DIRECTORY.glob("*.json")} == CASES.keys()


@pytest.mark.parametrize(
    ("expected", "actual", "difference_count"),
    [
        pytest.param({"report": {}}, {"report": {"new": 1}}, 0, id="report-gains-key"),
        pytest.param({"report": {"old": 1}}, {"report": {}}, 1, id="report-loses-key"),
        pytest.param({"report": {"changes": {}}}, {"report": {"changes": {"new": 1}}}, 1, id="changes-gain-key"),
        pytest.param({"error_options": {"--keys": "named"}}, {"error_options": {}}, 1, id="error-loses-option"),
        pytest.param({"block_means": [100]}, {"block_means": [102]}, 0, id="mean-within-tolerance"),
        pytest.param({"block_means": [100]}, {"block_means": [103]}, 1, id="mean-beyond-tolerance"),
        pytest.param({"target": 1}, {"target": 2}, 1, id="label-changes"),
        pytest.param({"age": [1]}, {"age": [1.0]}, 1, id="type-changes"),
        pytest.param({"train": ["a"]}, {"train": ["a", "b"]}, 1, id="record-added"),
    ],
)
def test_comparison_counts_differences(expected, actual, difference_count):
    assert len(list(find_differences(expected, actual))) == difference_count
