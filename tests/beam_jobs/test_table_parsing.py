"""Compares the parser of delimited text with the standard library's, on random input."""

import csv
import random
import re

import pytest

from beam_jobs import TfshardError
from beam_jobs.annotations.tables.parsing import SEPARATORS, Dialect

TEXT_COUNT = 3000


def generate_lines(rng, separator):
    tokens = ['"', '"', '""', separator, separator, " ", "\t", "\n", "a", "b c", "\xa0"]
    return "".join(rng.choices(tokens, k=rng.randint(0, 12))).split("\n")


def parse_with_csv(lines, separator, strict):
    """Returns the rows with their first line numbers, or else the line number of the invalid row."""
    if separator == " ":
        lines = [line.replace("\t", " ").strip() for line in lines]
    else:
        lines = [re.sub(rf'" +(?={re.escape(separator)}|$)', '"', line) for line in lines]
    reader = csv.reader((line + "\n" for line in lines), delimiter=separator, skipinitialspace=True, strict=strict)
    rows = []
    line_number = 1
    try:
        for cells in reader:
            rows.append((line_number, [cell.strip() for cell in cells]))
            line_number = reader.line_num + 1
    except csv.Error:
        return line_number
    return rows


@pytest.mark.parametrize("separator", [*SEPARATORS, " "], ids=repr)
def test_dialect_matches_csv_reader(separator):
    rng = random.Random(0)
    dialect = Dialect(separator)
    for _ in range(TEXT_COUNT):
        lines = generate_lines(rng, separator)
        assert [(1, dialect.parse_line(lines[0]))] == parse_with_csv(lines[:1], separator, strict=False)
        expected = parse_with_csv(lines, separator, strict=True)
        if isinstance(expected, int):
            with pytest.raises(TfshardError, match=f"line {expected}:"):
                list(dialect.parse_lines("table.csv", lines))
        else:
            assert list(dialect.parse_lines("table.csv", lines)) == expected
