"""The `tfshard` command: arguments, help, printed summaries, JSON output and exit statuses."""

import json
import os
import pty
import re
import shlex
import socket
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from beam_jobs.cli import arguments, reports
from beam_jobs.settings import ExportSettings, Settings
from schemas.errors import UsageError
from tests.helpers import (
    TFSHARD,
    convert_quietly,
    make_image,
    run_process,
    run_python,
    run_tfshard,
    write_pets,
    write_tree,
)

COMMAND_NAMES = ["convert", "export", "verify", "inspect", "list"]
LOADING_CODE_PREFIX = "Read it: "


def extract_loading_code(summary_lines):
    (line,) = [line for line in summary_lines if line.startswith(LOADING_CODE_PREFIX)]
    return line.removeprefix(LOADING_CODE_PREFIX)


def run_for_json(*command_arguments):
    return json.loads(run_tfshard(*command_arguments, "--json").stdout)


@pytest.fixture
def refusing_address():
    """The address of a local socket that is bound but does not listen."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound_socket.getsockname()[1]}"


def test_summary_reports_the_conversion_and_its_loading_code_runs(tmp_path):
    unusual_files = {"cat/x.jpg": "", "cat/\x1b[2J.txt": "", "dog/p.gif": make_image(format="GIF")}
    source = write_tree(write_pets(tmp_path / "pets", 12), unusual_files)

    result = run_tfshard("convert", source, "--validation", "0.25")

    assert result.returncode == 0
    assert result.stderr == "Converting 26 images\n"
    for expected in ("25 records", "0 cat", "validation", "1 palette to RGB", "cat/x.jpg is an empty file", "\\x1b[2J"):
        assert expected in result.stdout
    loading_code = extract_loading_code(result.stdout.splitlines())
    assert "[0, 1]" in loading_code
    run_python(loading_code, cwd="/")
    assert "is up to date" in run_tfshard("convert", source, "--validation", "0.25").stdout


@pytest.mark.parametrize(
    "name, split",
    [
        pytest.param("photos", "train", id="custom_name"),
        pytest.param("flowers", "train", id="catalog_name"),
        pytest.param("flowers", "test", id="catalog_name_without_train"),
    ],
)
def test_loading_code_resizes_images_that_are_too_large_to_pad(tmp_path, name, split):
    sizes = [(375, 500), (500, 333), (2400, 200), (200, 3200)]
    images = {f"{split}/{index % 2}/{index}.jpg": make_image(index, size) for index, size in enumerate(sizes)}
    report = convert_quietly(write_tree(tmp_path / "src", images), name=name)
    loading_code = extract_loading_code(reports.format_convert_report(report))

    namespace = {}
    exec(loading_code.replace("; ", "; dataset = "), namespace)

    batch_images, _ = next(iter(namespace["dataset"]))
    assert batch_images.shape == (4, 224, 224, 3)


@pytest.mark.parametrize("flags", [pytest.param([], id="conversion"), pytest.param(["--preview"], id="preview")])
def test_summary_names_the_table_columns_that_were_used(tmp_path, flags):
    write_tree(tmp_path, "src/1.jpg", "src/2.jpg", {"t.csv": "nr,file,kind,part\n1,1.jpg,a,train\n2,2.jpg,a,val\n"})
    result = run_tfshard("convert", "--labels", "t.csv", "src", *flags, cwd=tmp_path)
    assert "t.csv: files from column file, targets from column kind, splits from column part" in result.stdout


def test_list_without_datasets():
    assert "holds no dataset" in run_tfshard("list").stdout


def test_list_shows_intact_and_damaged_datasets(tmp_path):
    report = convert_quietly(write_pets(tmp_path / "pets"), validation=0.5)
    damaged_manifest = Path(convert_quietly(tmp_path / "pets", name="broken")["output"], "manifest.json")
    damaged_manifest.write_text("{")

    damaged_line, intact_line = run_tfshard("list").stdout.splitlines()

    assert damaged_line.startswith(f"{damaged_manifest} is damaged")
    assert intact_line.startswith(f"pets: 6 train, 6 validation; {report['target']}")
    assert run_for_json("list")["datasets"][1]["splits"] == {"train": 6, "validation": 6}


def test_version_is_that_of_the_package():
    assert run_tfshard("--version").stdout == f"tfshard {version('tfshard')}\n"


def test_terminal_shows_a_progress_bar_with_rate_and_remaining_time():
    controller_fd, terminal_fd = pty.openpty()
    subprocess.run(["stty", "cols", "100", "rows", "30"], stdin=terminal_fd, check=True)
    subprocess.run([*TFSHARD, "convert", "sample"], stdout=subprocess.DEVNULL, stderr=terminal_fd, check=True)
    terminal_output = os.read(controller_fd, 10_000).decode()
    assert "/400 [00:00<" in terminal_output
    assert "images/s" in terminal_output


@pytest.mark.parametrize(
    "command_line, exit_status, expected_text",
    [
        pytest.param("convert sample --sise 8", 2, "--sise", id="misspelled_flag"),
        pytest.param("convert sample --siz 8", 2, "--siz", id="abbreviated_flag"),
        pytest.param("convert sample extra", 2, "extra", id="extra_positional"),
        pytest.param("convert sample --size 0", 2, "size", id="zero_size"),
        pytest.param("convert sample --validation 20", 2, "0.2", id="percentage_for_fraction"),
        pytest.param("convert sample --validation .5 --test .5", 2, "--validation and --test", id="empty_train"),
        pytest.param("convert sample --fit crop", 2, "--size", id="fit_without_size"),
        pytest.param("convert sample --label-pattern cat", 2, "group", id="pattern_without_group"),
        pytest.param("convert sample --label t.csv", 2, "pass --labels", id="beam_label_flag"),
        pytest.param("convert sample --num_workers 4", 2, "--num_workers", id="flag_of_another_runner"),
        pytest.param(
            "convert sample --runner flink --flink_master {address} --label t.csv",
            2,
            "pass --labels",
            id="beam_label_flag_on_flink",
        ),
        pytest.param("convert sample --label-column 2", 2, "need a table", id="column_without_table"),
        pytest.param("convert sample --runner hadoop", 2, "flink", id="unknown_runner"),
        pytest.param("convert sample --direct_num_workers two", 2, "direct_num_workers", id="invalid_beam_value"),
        pytest.param("convert sample --runner flink --flink_master {address}", 1, "{address}", id="no_flink"),
        pytest.param("convert ftp://{address}/x", 2, "gs://", id="unsupported_url_scheme"),
        pytest.param("convert", 2, "SOURCE", id="missing_source_argument"),
        pytest.param("verify x --size 8", 2, "--size", id="flag_of_another_command"),
        pytest.param("convert ./nowhere", 1, "does not exist", id="nonexistent_source"),
        pytest.param("convert sample --classes nowhere", 1, "nowhere", id="nonexistent_class_list"),
        pytest.param("verify flowers", 1, "make convert DATASET=flowers", id="unconverted_catalog_dataset"),
        pytest.param("inspect ./nowhere", 1, "no dataset", id="nonexistent_dataset"),
    ],
)
def test_error_prints_one_line_and_sets_the_exit_status(refusing_address, command_line, exit_status, expected_text):
    result = run_tfshard(*command_line.format(address=refusing_address).split(), "--json")
    report = json.loads(result.stdout)
    assert result.returncode == exit_status
    assert report.keys() == {"status", "error", "code"}
    assert expected_text.format(address=refusing_address) in report["error"]
    assert result.stderr == f"tfshard: {report['error']}\n"
    assert result.stderr.count("\n") == 1


def test_json_failure_has_the_error_code():
    assert run_for_json("convert", "sample", "--validation", "20") == {
        "status": "failed",
        "error": "--validation must be a number in [0, 1], such as 0.2, got '20'.",
        "code": "invalid_fraction",
    }


AMBIGUOUS_INPUT_SCRIPT = """
from beam_jobs import api
from beam_jobs.cli import main
from schemas.errors import AmbiguousInputError, Interpretation

def raise_ambiguity(*arguments):
    interpretations = [Interpretation("the boxes", ("--boxes", "a b.json")), Interpretation("", ["--only-listed"])]
    raise AmbiguousInputError("The source has two layouts.", interpretations, "ambiguous_layout")

api.run_conversion = raise_ambiguity
main.main()
"""


def test_json_failure_lists_the_interpretations_of_an_ambiguous_input():
    result = run_process(sys.executable, "-c", AMBIGUOUS_INPUT_SCRIPT, "convert", "sample", "--json")
    report = json.loads(result.stdout)
    assert result.returncode == 1
    assert report["code"] == "ambiguous_layout"
    assert report["interpretations"] == [
        {"description": "the boxes", "arguments": ["--boxes", "a b.json"]},
        {"description": "", "arguments": ["--only-listed"]},
    ]


@pytest.mark.parametrize(
    "options, flag, code",
    [
        pytest.param({"test": "half"}, "--test", "invalid_fraction", id="fraction"),
        pytest.param({"folds": 1}, "--folds", "invalid_integer", id="integer"),
        pytest.param({"color": "cmyk"}, "--color", "invalid_choice", id="choice"),
        pytest.param({"exclude": [""]}, "--exclude", "invalid_string", id="empty_string"),
        pytest.param({"group_pattern": "("}, "--group-pattern", "invalid_regex", id="regex_syntax"),
        pytest.param({"label_pattern": "(a)(b)"}, "--label-pattern", "invalid_regex_group_count", id="regex_groups"),
        pytest.param({"split": "holdout=a"}, "--split", "invalid_split_prefix", id="split_name"),
        pytest.param({"text_encoding": "base64"}, "--text-encoding", "invalid_text_encoding", id="binary_codec"),
        pytest.param({"validation": 0.5, "test": 0.5}, "--test", "split_fractions_too_large", id="empty_train"),
        pytest.param({"from_path": "a"}, "--from", "from_requires_catalog", id="from_without_catalog"),
        pytest.param({"fit": "pad"}, "--size", "fit_requires_size", id="fit_without_size"),
        pytest.param({"target": "a", "classes": "b"}, "--classes", "conflicting_options", id="two_kinds_of_target"),
        pytest.param({"group": "a", "group_pattern": "(b)"}, "--group-pattern", "conflicting_options", id="two_groups"),
        pytest.param({"labels": "a", "label_pattern": "(b)"}, "--labels", "conflicting_options", id="two_labels"),
    ],
)
def test_invalid_option_error_has_a_code_and_names_the_flag(options, flag, code):
    with pytest.raises(UsageError, match=flag) as error_info:
        Settings("pets", **options)
    assert error_info.value.code == code


@pytest.mark.parametrize(
    "command_line",
    [
        pytest.param("pics --labels a.csv b.csv", id="source_first"),
        pytest.param("--labels a.csv b.csv pics", id="source_last"),
        pytest.param("--labels a.csv pics --labels b.csv", id="source_between_flags"),
        pytest.param("--labels a.csv --size 8 pics --labels=b.csv", id="source_after_another_option"),
    ],
)
def test_labels_accepts_an_expanded_glob(command_line):
    options = arguments.parse_arguments(["convert", *command_line.split()]).options
    assert options["source"] == "pics"
    assert options["labels"] == ["a.csv", "b.csv"]


def test_each_command_prints_one_json_object():
    report = run_for_json("convert", "sample", "--job_name", "a-beam-flag")
    assert report["status"] == "converted"
    assert report["splits"] == {"train": 400}
    assert "synthetic" in report["notes"][0]
    assert run_for_json("verify", "sample")["ok"]
    assert run_for_json("inspect", "sample")["class_counts"] == {"train": [80] * 5}


# Importing urllib3 binds a socket for a moment to detect IPv6. It never listens, so those events are allowed.
AUDITED_CONVERSION_SCRIPT = """
import sys

events = set()

def record_event(event, arguments):
    if event.startswith(("socket.", "subprocess.", "urllib.")):
        events.add(event)

sys.addaudithook(record_event)
import grpc, beam_jobs
grpc.server = None
beam_jobs.convert("sample", beam_options=sys.argv[1:])
print(sorted(events - {"socket.gethostname", "socket.__new__", "socket.bind"}), "tensorflow" in sys.modules)
"""


@pytest.mark.parametrize(
    "beam_flags", [pytest.param([], id="default_runner"), pytest.param(["--runner=DirectRunner"], id="direct_runner")]
)
def test_local_run_uses_no_network_no_subprocess_and_no_tensorflow(beam_flags):
    assert run_python(AUDITED_CONVERSION_SCRIPT, *beam_flags) == "[] False\n"


def test_help_imports_neither_numpy_nor_beam():
    result = run_process(sys.executable, "-X", "importtime", "-m", "beam_jobs", "convert", "--help")
    assert "--max-rejected" in result.stdout
    assert "numpy" not in result.stderr
    assert "apache_beam" not in result.stderr


@pytest.fixture(params=COMMAND_NAMES)
def help_text(request, monkeypatch, capsys):
    """The help of each command on a terminal of 80 columns."""
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("PYTHON_COLORS", "0")
    with pytest.raises(SystemExit):
        arguments.parse_arguments([request.param, "--help"])
    return capsys.readouterr().out


def test_help_fits_80_columns(help_text):
    assert [line for line in help_text.splitlines() if len(line) > 80] == []


def test_help_examples_have_valid_options(help_text):
    examples = help_text.partition("\nexamples:\n")[2].replace("\\\n", "")
    command_lines = re.findall(r"tfshard ([^>\n]+)", examples)
    assert command_lines
    for command_line in command_lines:
        command = arguments.parse_arguments(shlex.split(command_line))
        assert command.beam_flags == []
        if settings_type := {"convert": Settings, "export": ExportSettings}.get(command.name):
            settings_type(**command.options)
