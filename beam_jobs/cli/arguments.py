"""Parses the command line and defines `--help`. The options of `convert` and `export` come from settings.py."""

import argparse
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, override

from beam_jobs.option import HelpSection, Option
from beam_jobs.settings import CONVERT_OPTIONS, EXPORT_OPTIONS
from schemas import naming
from schemas.errors import UsageError

_BEAM_COMMANDS = ("convert", "export")  # these pass unknown flags on to Beam
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".xlsx")
_DATASET_OR_FILES_HELP = "dataset name, directory or URL; or a file, directory or glob of other tools' TFRecord files"


class _CommandHelp(NamedTuple):
    """The help of a command. `description` and `examples` are printed verbatim, so their lines fit 80 columns."""

    summary: str
    usage: str
    description: str
    examples: str


_PROGRAM_DESCRIPTION = """\
Converts image datasets to sharded TFRecords for classification, regression,
detection and segmentation, and verifies, inspects and exports the result."""

_PROGRAM_EXAMPLES = """\
  tfshard convert pets --size 192 --validation 0.2
  tfshard inspect pets --html pets.html
  tfshard convert --help"""

_COMMAND_HELP = {
    "convert": _CommandHelp(
        summary="convert images, arrays or TFRecord files to a dataset",
        usage="SOURCE [options] [Beam options]",
        description="""\
Converts SOURCE to a dataset of sharded TFRecords, or updates that dataset.
The layout, the splits and the task are inferred from the source unless options
set them. Other options, such as --runner flink, are passed to Apache Beam.
See docs/convert.md.""",
        examples="""\
  # Classification from one directory per class, with a stratified split
  tfshard convert pets --size 192 --validation 0.2

  # Multi-label classification, with 5 folds that keep each patient together
  tfshard convert lesions --labels lesions.csv --multi-label \\
      --label-column findings --folds 5 --group patient_id

  # Regression on a table column
  tfshard convert lesions --labels lesions.csv --target diameter

  # Object detection from COCO annotations, letterboxed to 640 x 640
  tfshard convert street/images --boxes instances.json --size 640 --fit pad

  # Semantic segmentation: check the layout without writing anything
  tfshard convert cells/images --masks cells/masks --preview""",
    ),
    "export": _CommandHelp(
        summary="export a dataset for the TensorFlow Model Garden",
        usage="DATASET --output DIR [options] [Beam options]",
        description="""\
Rewrites a dataset with the feature keys that the TensorFlow Model Garden reads
for classification, detection and segmentation, and prints a trainer
configuration. Other options, such as --runner flink, are passed to Apache Beam.
See docs/export.md.""",
        examples="""\
  # Export a dataset, and save the trainer configuration
  tfshard export pets --output garden > pets.yaml

  # Replace that export with one of another dataset
  tfshard export street --output garden --overwrite""",
    ),
    "verify": _CommandHelp(
        summary="check the integrity of a dataset",
        usage="DATASET [options]",
        description="""\
Checks every checksum, record count and index of a dataset. Lists each fault
with its file, record and offset, and exits with status 1 if there is any.
See docs/reader.md.""",
        examples="""\
  # Check a dataset, and decode every image and target
  tfshard verify pets --deep

  # Check the record checksums of files that another tool wrote
  tfshard verify 'records/train-*'""",
    ),
    "inspect": _CommandHelp(
        summary="show a dataset's statistics and near-duplicates",
        usage="DATASET [options]",
        description="""\
Prints the splits, class counts and settings of a dataset from its manifest.
With --html or --json, it also reads the records to compute image statistics
and to find near-duplicates, data leakage between splits and conflicting labels.
See docs/reader.md.""",
        examples="""\
  # Review example images, class balance and data leakage in a browser
  tfshard inspect pets --html pets.html

  # List the feature keys of files that another tool wrote
  tfshard inspect 'records/train-*'""",
    ),
    "list": _CommandHelp(
        summary="list the datasets in $TFSHARD_DATA_DIR",
        usage="[options]",
        description="""\
Lists the datasets in $TFSHARD_DATA_DIR (default: ~/tfshard_data), with their
splits, targets and sizes.""",
        examples="""\
  tfshard list
  TFSHARD_DATA_DIR=/mnt/datasets tfshard list --json""",
    ),
}


@dataclass(frozen=True)
class Command:
    """A parsed command line. The option values are not validated yet."""

    name: str
    options: dict[str, Any]  # by Python keyword
    beam_flags: list[str]
    as_json: bool


class _ArgumentParser(argparse.ArgumentParser):
    """Raises `UsageError` instead of exiting, so that `--json` can report the error."""

    def __init__(self, examples: str, **options: Any) -> None:
        super().__init__(
            epilog=f"examples:\n{examples}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # an unknown flag may be one of Beam's
            **options,
        )

    @override
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See {self.prog} --help.", "invalid_arguments")


def parse_arguments(arguments: Sequence[str]) -> Command:
    """Parses the arguments after the program name. Exits for `--help` and `--version`. Raises `UsageError`."""
    parser, command_parsers = _create_parsers()
    namespace, unknown_arguments = parser.parse_known_args(arguments)
    options = vars(namespace)
    command_name = options.pop("command")
    as_json = options.pop("json")
    command_parser = command_parsers[command_name]

    if unknown_arguments and command_name not in _BEAM_COMMANDS:
        command_parser.error(f"unrecognized argument: {unknown_arguments[0]}")
    if command_name == "convert":
        label_groups = options["labels"] or []
        if options["source"] is None:
            options["source"] = _pop_trailing_source(label_groups, command_parser)
        options["labels"] = [path for group in label_groups for path in group]
    return Command(command_name, options, unknown_arguments, as_json)


def _pop_trailing_source(label_groups: list[list[str]], parser: argparse.ArgumentParser) -> str:
    """Removes and returns the source in `--labels a.csv b.csv SOURCE`, which argparse takes for one more table.

    `label_groups` has the values of each occurrence of `--labels`.
    """
    candidate_groups = [
        group for group in label_groups if len(group) > 1 and os.path.splitext(group[-1])[1] not in _TABLE_SUFFIXES
    ]
    if len(candidate_groups) != 1:
        parser.error("the following arguments are required: SOURCE")
    return candidate_groups[0].pop()


def _create_parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """Returns the top-level parser, and the parser of each command by name."""
    parser = _ArgumentParser(_PROGRAM_EXAMPLES, prog="tfshard", description=_PROGRAM_DESCRIPTION)
    parser.add_argument("--version", action="version", version=f"tfshard {naming.RELEASE}")
    subparsers = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    command_parsers: dict[str, argparse.ArgumentParser] = {}
    for name, command_help in _COMMAND_HELP.items():
        command_parser = subparsers.add_parser(
            name,
            help=command_help.summary,
            usage=f"%(prog)s {command_help.usage}",
            description=command_help.description,
            examples=command_help.examples,
            add_help=False,  # it is added to the last group instead
        )
        _add_command_arguments(command_parser, name)
        general_group = command_parser.add_argument_group("general")
        general_group.add_argument("--json", action="store_true", help="print the report as one JSON object")
        general_group.add_argument("-h", "--help", action="help", help="show this help message and exit")
        command_parsers[name] = command_parser
    return parser, command_parsers


def _add_command_arguments(parser: argparse.ArgumentParser, command_name: str) -> None:
    match command_name:
        case "convert":
            _add_declared_options(parser, CONVERT_OPTIONS)
        case "export":
            _add_dataset_argument(parser, "dataset name, directory or URL")
            _add_declared_options(parser, EXPORT_OPTIONS)
        case "verify":
            _add_dataset_argument(parser, _DATASET_OR_FILES_HELP)
            parser.add_argument_group("checks").add_argument(
                "--deep", action="store_true", help="also decode every record and recompute the class counts"
            )
        case "inspect":
            _add_dataset_argument(parser, _DATASET_OR_FILES_HELP)
            parser.add_argument_group(HelpSection.OUTPUT).add_argument(
                "--html", metavar="FILE", help="write a self-contained page of examples, statistics and duplicates"
            )


def _add_dataset_argument(parser: argparse.ArgumentParser, help_text: str) -> None:
    parser.add_argument_group(HelpSection.INPUT).add_argument("dataset", metavar="DATASET", help=help_text)


def _add_declared_options(parser: argparse.ArgumentParser, options: Sequence[Option[Any, Any]]) -> None:
    """Adds `options` without types or defaults, because the settings classes validate and complete the values."""
    for section in HelpSection:
        group = parser.add_argument_group(section)  # `--help` omits an empty group
        for option in options:
            if option.section is not section:
                continue
            if not option.flag.startswith("--"):
                # It is optional for argparse, because `--labels` may have consumed it. See `_pop_trailing_source`.
                group.add_argument(option.name, nargs="?", metavar=option.metavar, help=option.help)
            elif not option.metavar:
                group.add_argument(option.flag, dest=option.name, action="store_true", help=option.help)
            else:
                group.add_argument(
                    option.flag,
                    dest=option.name,
                    metavar=option.metavar,
                    action="append" if option.is_repeated else "store",
                    nargs="+" if option.is_variadic else None,
                    help=_format_option_help(option),
                )


def _format_option_help(option: Option[Any, Any]) -> str:
    if option.is_repeated:
        return f"{option.help} (repeatable)"
    if option.constant_default is not None:
        return f"{option.help} (default: {option.constant_default})"
    return option.help
