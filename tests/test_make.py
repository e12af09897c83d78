"""The arguments that `make convert` passes to tfshard, checked with a stub that prints them."""

import os

import pytest

from tests.helpers import ROOT, run_process, write_tree


@pytest.fixture
def checkout(tmp_path):
    """A directory with an empty install script and the stub of the command."""
    stub_path = ".venv/bin/tfshard"
    directory = write_tree(
        tmp_path / "clone", {"scripts/install.sh": "", stub_path: '#!/bin/sh\nprintf "%s\\n" "$@"\n'}
    )
    (directory / stub_path).chmod(0o755)
    return directory


def run_make_convert(checkout, *variables, **environment):
    initial_files = set(checkout.iterdir())
    command = ["make", "--silent", "--file", ROOT / "Makefile", "convert", *variables]
    result = run_process(*command, cwd=checkout, env=environment | {"PATH": os.environ["PATH"]})
    assert set(checkout.iterdir()) == initial_files, "a variable was run as a command"
    return result


def get_convert_arguments(checkout, *variables, **environment):
    """Returns the arguments that follow `tfshard convert`."""
    result = run_make_convert(checkout, *variables, **environment)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()[1:]


@pytest.mark.parametrize(
    "variables, expected_arguments",
    [
        pytest.param([], ["sample"], id="default"),
        pytest.param(["DATASET=pets", "SOURCE=flowers"], ["./flowers", "--name=pets"], id="path like a catalog name"),
        pytest.param(["SOURCE=-dash"], ["./-dash"], id="path like an option"),
        pytest.param(
            ["DATASET=flowers", "SOURCE=a b", "SIZE=8"],
            ["flowers", "--from=a b", "--size=8"],
            id="catalog dataset from a path",
        ),
        pytest.param(["DATASET=my flowers", "SOURCE=a"], ["a", "--name=my flowers"], id="name with a catalog word"),
        pytest.param(
            ["SOURCE=a", "ARGS=--seed 1 --labels 'b $c'"], ["a", "--seed", "1", "--labels", "b $c"], id="quoted ARGS"
        ),
        pytest.param(
            ["SOURCE=~/pets", "RUNNER=flink", "OUTPUT=o"],
            ["~/pets", "--output=o", "--runner=flink"],
            id="tilde, runner and output",
        ),
    ],
)
def test_variables_become_arguments(checkout, variables, expected_arguments):
    assert get_convert_arguments(checkout, *variables) == expected_arguments


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("$(shell touch ran)", id="make function"),
        pytest.param("$(touch ran)", id="command substitution"),
        pytest.param("`touch ran`", id="backticks"),
        pytest.param("a flowers; touch ran", id="semicolon"),
        pytest.param("it's $x, #1 (100%) \\n", id="special characters"),
        pytest.param("%", id="make wildcard"),
    ],
)
def test_variables_are_not_evaluated(checkout, text):
    flags_by_variable = {"DATASET": "--name", "OUTPUT": "--output", "SIZE": "--size", "RUNNER": "--runner"}
    variables = [f"{name}={text}" for name in ("SOURCE", "OVERWRITE", *flags_by_variable)]
    expected_arguments = [text, *(f"{flag}={text}" for flag in flags_by_variable.values())]
    assert get_convert_arguments(checkout, *variables) == expected_arguments
    assert get_convert_arguments(checkout, SOURCE=text, TFSHARD_DATA_DIR=text) == [text]

    result = run_make_convert(checkout, f"DATASET={text}")
    assert result.returncode != 0
    assert f"{text} is not in the catalog" in result.stderr


def test_only_true_values_enable_overwrite(checkout):
    values = ["1", "yes", "true", "True", "0", "n", "no", "False", "off", "not true", ""]
    true_values = [value for value in values if "--overwrite" in get_convert_arguments(checkout, f"OVERWRITE={value}")]
    assert true_values == ["1", "yes", "true", "True"]
