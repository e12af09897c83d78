"""Label tables: their dialects, the inference of their columns, and the matching of their rows to images."""

import csv
import io
import json
import zipfile

import openpyxl
import pytest
from pytest import param

from schemas.errors import RejectionCode
from tests.beam_jobs.scan_helpers import (
    get_scan_error,
    get_suggested_options,
    scan_labels,
    scan_samples,
    write_empty_files,
)
from tests.helpers import read_files, write_tree

FILES = ["001.jpg", "002.jpg", "003.jpg"]
TABLE = "file,label\n001.jpg,cat\n002.jpg,big dog\n003.jpg,cat\n"
EXPECTED = {"001.jpg": "train cat", "002.jpg": "train big dog", "003.jpg": "train cat"}
JSON_ROWS = [
    {"file_name": name, "label": label.removeprefix("train "), "size": [3, 4]} for name, label in EXPECTED.items()
]
EIGHT_FILES = [f"{number}.jpg" for number in range(1, 9)]


def format_table(header, format_row, row_count=8):
    """Returns `header`, if it is not empty, and a row for each number from 1."""
    return "\n".join([*filter(None, [header]), *map(format_row, range(1, row_count + 1))]) + "\n"


def get_animal(number):
    return "cat" if number <= 4 else "dog"


def create_workbook(*sheets):
    workbook = openpyxl.Workbook()
    for rows in sheets:
        sheet = workbook.create_sheet()
        for row in rows:
            sheet.append(row)
    buffer = io.BytesIO()
    workbook.save(buffer)
    return buffer.getvalue()


@pytest.fixture
def write_source(tmp_path):
    """Writes a table, its images and perhaps a class list, and returns the arguments that select them."""

    def write_files(text, files=FILES, name="table.csv", class_list=None):
        write_tree(tmp_path, {name: text})
        arguments = {"source": write_empty_files(tmp_path / "src", *files), "labels": tmp_path / name}
        if class_list:
            arguments["classes"] = write_tree(tmp_path, {"classes.txt": class_list}) / "classes.txt"
        return arguments

    return write_files


# Dialects

DIALECTS = {
    "plain": TABLE,
    "bom-and-crlf": "\ufeff" + TABLE.replace("\n", "\r\n"),
    "cr": TABLE.replace("\n", "\r"),
    "utf-16": TABLE.encode("utf-16"),
    "semicolons": TABLE.replace(",", ";"),
    "tabs": TABLE.replace(",", "\t"),
    "space-after-comma": TABLE.replace(",", ", "),
    "no-extensions": TABLE.replace(".jpg", ""),
    "no-leading-zeros": TABLE.replace(".jpg", "").replace("00", ""),
    "uppercase-extensions": TABLE.replace(".jpg", ".JPG"),
    "windows-paths": TABLE.replace("\n0", "\nC:\\My photos\\0"),
    "empty-rows": TABLE.replace("\n", "\n,\n\n"),
    "empty-columns": TABLE.replace("\n", ",,\n"),
    "no-header": TABLE.removeprefix("file,label\n"),
    "concatenated": TABLE + TABLE,
    "title-rows": "sep=,\nMy pets, May\n\n" + TABLE,
    "label-first": "Label,Image ID,Notes\ncat,001,x\nbig dog,002,y\ncat,003,z\n",
    "pandas-index": ",id,breed\n1,003,cat\n2,001,cat\n3,002,big dog\n",
    "r-write-table": '"file" "label"\n"1" "001.jpg" "cat"\n"2" "002.jpg" "big dog"\n"3" "003.jpg" "cat"\n',
    "one-hot": "filename, big dog, cat\n001.jpg, 0, 1\n002.jpg, 1, 0\n003.jpg, 0.0, 1.0\n",
    "german": "Datei;Tier;Höhe\n001.jpg;cat;1,5\n002.jpg;big dog;2\n003.jpg;cat;0,25\n",
    "null-bytes": TABLE.replace("dog", "dog\0\0"),
    "mixed-flags": "id,big dog,cat\n001,0.0e+00,1.0e+00\n002,１,0\n003,FALSE,TRUE\n",
    "multi-line-cell": 'file,label,note\n001.jpg,cat,"a 5; ""b""\nsecond line"\n002.jpg,big dog,\n003.jpg,cat,;"\n',
    "cp1252-in-unused-cell": "file,label,note\n001.jpg,cat,20 °C\n002.jpg,big dog,\n003.jpg,cat,\n".encode("cp1252"),
    "name-and-path": "name,path,kind,fold\n001,x/001.jpg,cat,0\n002,x/002.jpg,big dog,1\n003,x/003.jpg,cat,0\n",
    "json-array": json.dumps(JSON_ROWS, indent=2),
    "json-lines": "\n".join(map(json.dumps, JSON_ROWS)),
    "workbook": create_workbook(
        [["About"]], [["Pets"], [], ["id", "label"], [1, "cat"], [2.0, "big dog"], ["003", "cat"]]
    ),
}


@pytest.mark.parametrize("text", DIALECTS.values(), ids=DIALECTS)
def test_dialects_give_the_same_labels(write_source, text):
    result = scan_labels(**write_source(text))
    assert result.format_labels() == EXPECTED
    assert not result.notes
    assert not result.rejection_reasons


INVALID_TABLES = {  # the text, the error's code, and what its message must name
    "letter-case": ("file,label\n001.jpg,cat\n002.jpg,Cat\n003.jpg,cat", "similar_labels", "'Cat'"),
    "misspelled-split": (
        "file,label,split\n001.jpg,cat,train\n002.jpg,dog,tarin\n",
        "invalid_split_name",
        "line 3: 'tarin'",
    ),
    "other-files": ("file,label\nother.jpg,cat\n", "no_matching_files", "other.jpg"),
    "empty": ("", "empty_table", "table.csv"),
    "empty-labels": ("file,label,site\n001.jpg,,a\n002.jpg,,a\n003.jpg,,b\n", "too_many_rejected", "has no label"),
    "dates": ("file,taken\n001.jpg,2024-01-01\n002.jpg,2024-01-01\n003.jpg,2024-01-02\n", "no_label_column", "dates"),
    "one-stray-quote": ('file,label\n001.jpg,"cat\n002.jpg,dog\n', "unclosed_quote", "line 2"),
    "two-stray-quotes": (
        'file,label,note\n001.jpg,cat,"big\n002.jpg,dog,x\n003.jpg,dog,small"\n',
        "unclosed_quote",
        "line 2",
    ),
    "long-row": (
        TABLE.replace("big dog", "big,dog"),
        "inconsistent_row_width",
        "line 3: it has 3 cells, and line 1 has 2",
    ),
    "short-row": ("file,owner,label\n001.jpg,Al,cat\n002.jpg,dog\n", "inconsistent_row_width", "line 3: it has 2"),
    "short-header": ("Bild,Klasse\n001.jpg,3,7\n002.jpg,4,8\n", "inconsistent_row_width", "line 2: it has 3"),
    "ragged-with-spaces": ("001.jpg 1\n002.jpg 1 5\n003.jpg 2\n", "inconsistent_row_width", "line 1: it has 2"),
    "list-label": ("file,label\n001.jpg,\"['cat']\"\n", "structured_label", "line 2"),
    "object-label": (json.dumps([{"file": "001.jpg", "label": {"name": "cat"}}]), "structured_label", "line 1"),
    "json-mapping": (json.dumps({"labels": {"001": 0, "002": 1}}, indent=1), "invalid_json_table", "table.csv"),
    "two-sheets": (create_workbook([["001.jpg", "cat"]], [["001.jpg", "dog"]]), "ambiguous_table_format", "'Sheet2'"),
    "truncated-workbook": (create_workbook([["001.jpg", "cat"]])[:900], "invalid_workbook", "table.csv"),
}


@pytest.mark.parametrize(("text", "code", "detail"), INVALID_TABLES.values(), ids=INVALID_TABLES)
def test_invalid_table_is_an_error(write_source, text, code, detail):
    error = get_scan_error(**write_source(text))
    assert error.code == code
    assert detail in str(error)


@pytest.mark.parametrize(
    "cell",
    [
        param("1234 56 " * 30_000, id="run-lengths"),
        param("QUJD" * 60_000, id="base64"),
        param('"' + "[1.5, 2], " * 30_000 + '"', id="quoted-polygon"),
    ],
)
def test_cell_may_exceed_the_csv_field_size_limit(write_source, cell):
    limit = csv.field_size_limit()
    assert len(cell) > limit
    text = f"file,outline,label\n001.jpg,{cell},cat\n002.jpg,{cell},big dog\n003.jpg,{cell},cat\n"
    assert scan_labels(**write_source(text)).format_labels() == EXPECTED
    assert csv.field_size_limit() == limit


def test_low_csv_field_size_limit_has_no_effect(write_source):
    original_limit = csv.field_size_limit(2)
    try:
        assert scan_labels(**write_source(TABLE)).format_labels() == EXPECTED
    finally:
        assert csv.field_size_limit(original_limit) == 2


def test_header_may_omit_the_file_column(write_source):
    rows = format_table("red round large", lambda n: f"{n}.jpg {1 if n > 4 else -1:2} {1 if n % 2 else -1:2} -1")
    arguments = write_source("8\n" + rows, EIGHT_FILES)  # CelebA starts with the number of rows
    result = scan_labels(**arguments, label_column="round")
    assert result.format_labels() == {f"{n}.jpg": f"train {1 if n % 2 else -1}" for n in range(1, 9)}
    assert {"multi_label": True} in get_suggested_options(get_scan_error(**arguments))


def test_caffe_list_may_have_spaces_in_file_names(write_source):
    expected = {"1.jpg": 0, "1 (2).jpg": 1, "my pics/3.jpg": 0}
    assert scan_labels(**write_source("1.jpg 0\n1 (2).jpg 1\nmy pics/3.jpg 0\n", expected)).class_indices == expected


# Columns

TABLES_WITH_DISTRACTORS = {
    "row-index-and-names": format_table("id,filename,label", lambda n: f"{n},{9 - n}.jpg,{get_animal(9 - n)}"),
    "row-index-and-ids": format_table("id,image_id,label", lambda n: f"{n},{9 - n},{get_animal(9 - n)}"),
    "row-index-without-header": format_table("", lambda n: f"{n} {9 - n}.jpg {get_animal(9 - n)}"),
    "pandas-default-header": format_table("0,1", lambda n: f"{n}.jpg,{get_animal(n)}"),
    "fold": format_table("id,fold,label", lambda n: f"{n},{n % 3},{get_animal(n)}"),
    "counter-and-decimals": format_table("file,nr,Tier,weight", lambda n: f"{n}.jpg,{100 + n},{get_animal(n)},{n / 3}"),
    "one-hot": format_table("file,label,indoor,outdoor", lambda n: f"{n}.jpg,{get_animal(n)},{n % 2},{1 - n % 2}"),
    "comments": "#Image CLASS ID BREED\n#SPECIES: 1:Cat\n" + format_table("", lambda n: f"{n} {get_animal(n)}"),
    "flag-that-mentions-test": format_table("file,label,service_test", lambda n: f"{n}.jpg,{get_animal(n)},{n % 2}"),
    "image-size": format_table("file,width,height,Tier", lambda n: f"{n}.jpg,640,480,{get_animal(n)}"),
}


@pytest.mark.parametrize("text", TABLES_WITH_DISTRACTORS.values(), ids=TABLES_WITH_DISTRACTORS)
def test_distracting_columns_are_not_used(write_source, text):
    expected = {f"{number}.jpg": f"train {get_animal(number)}" for number in range(1, 9)}
    assert scan_labels(**write_source(text, EIGHT_FILES)).format_labels() == expected


AMBIGUOUS_TABLES = {  # the text, and the number of options that the error suggests
    "two-text-columns": (
        format_table("file,kind,colour", lambda n: f"{n}.jpg,{get_animal(n)},{'red' if n % 2 else 'tan'}"),
        2,
    ),
    "no-header": (format_table("", lambda n: f"{n}.jpg,{get_animal(n)},{n % 3}"), 2),
    "text-or-one-hot": (
        format_table("file,animal,in,out", lambda n: f"{n}.jpg,{get_animal(n)},{n % 2},{1 - n % 2}"),
        2,
    ),
    "y-or-one-hot": (format_table("file,x,y", lambda n: f"{n}.jpg,{n % 2},{1 - n % 2}"), 2),
    "text-or-flag": (format_table("file,size,blurry", lambda n: f"{n}.jpg,{'SML'[n % 3]},{n % 2}"), 2),
    "y-as-coordinate": (format_table("file,x,y,kind", lambda n: f"{n}.jpg,{n % 4},{n % 3},{get_animal(n)}"), 3),
    "two-label-headers": (format_table("file,diagnosis,target", lambda n: f"{n}.jpg,{'abc'[n % 3]},{n % 2}"), 2),
    "two-id-columns": (format_table("id,nr,label", lambda n: f"{n},{9 - n},{get_animal(n)}"), 2),
    "two-file-columns": (format_table("left,right,label", lambda n: f"{n}.jpg,{9 - n}.jpg,{get_animal(n)}"), 2),
    "ids-and-urls": (format_table("id,url,label", lambda n: f"{n},http://x/p{n}.jpg,{get_animal(n)}"), 1),
    "ascending-labels": (format_table("file,label", lambda n: f"{n}.jpg,{n}"), 1),
    "ascending-labels-without-header": (format_table("", lambda n: f"{n}.jpg {n}"), 1),
    "split-codes": (format_table("file,label,partition", lambda n: f"{n}.jpg,{get_animal(n)},{n % 3}"), 2),
    "spaces-in-labels": (format_table("", lambda n: f"{n}.jpg {'Cessna 172' if n % 2 else 'A300'}"), 1),
    "half-unlisted": (format_table("file,label", lambda n: f"{n}.jpg,{get_animal(n)}", row_count=4), 1),
    "cp1252": (format_table("file,label", lambda n: f"{n}.jpg,{'café' if n % 2 else 'tea'}").encode("cp1252"), 1),
}


@pytest.mark.parametrize(("text", "option_count"), AMBIGUOUS_TABLES.values(), ids=AMBIGUOUS_TABLES)
def test_each_suggested_option_gives_a_different_dataset(write_source, text, option_count):
    arguments = write_source(text, EIGHT_FILES)
    suggestions = get_suggested_options(get_scan_error(**arguments))
    assert len(suggestions) == option_count
    assert len({str(scan_labels(**arguments, **options).labels) for options in suggestions}) == option_count


def test_options_select_columns_by_header_or_position(write_source):
    text = "a,b,c,d\n001.jpg,x,cat,val\n002.jpg,y,DOG,train\n003.jpg,y,Cat,train\n"
    arguments = write_source(text, class_list="dog\ncat")
    result = scan_labels(**arguments, file_column="A", label_column="c", split_column="d")
    assert result.class_indices == {"001.jpg": 1, "002.jpg": 0, "003.jpg": 1}
    assert "files from column a, targets from column c, splits from column d" in result.layout
    assert scan_labels(**arguments, file_column=1, label_column=3, split_column="4") == result
    error = get_scan_error(**write_source(text), label_column="e")
    assert error.code == "column_not_found"
    assert "'e'" in str(error)


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        param("split", ["Train", "valid", "TEST"], id="split-header"),
        param("Teil", ["train", "val", "test"], id="unknown-header"),
        param("Usage", ["Training", "dev", "test_set"], id="usage-header"),
    ],
)
def test_split_column_is_detected(write_source, header, cells):
    text = "file,label,{}\n001.jpg,cat,{}\n002.jpg,cat,{}\n003.jpg,,{}\n".format(header, *cells)
    result = scan_labels(**write_source(text))
    assert list(result.format_labels().values()) == ["train cat", "validation cat", "test None"]


@pytest.mark.parametrize(
    ("header", "flagged_split", "other_split"),
    [("is_valid", "validation", "train"), ("test", "test", "train"), ("is_train", "train", "test")],
)
def test_flag_column_gives_splits(write_source, header, flagged_split, other_split):
    result = scan_labels(**write_source(f"file,class,{header}\n001.jpg,a,1\n002.jpg,a,0\n003.jpg,a,True\n"))
    assert [split for split, _ in result.labels.values()] == [flagged_split, other_split, flagged_split]


def test_split_codes_are_not_classes(write_source):
    text = format_table("", lambda n: f"{n}.jpg {n % 3}")
    error = get_scan_error(**write_source(text, EIGHT_FILES, name="list_eval_partition.txt"))
    assert error.code == "no_label_column"
    assert "split codes" in str(error)


def test_fractions_are_not_classes(write_source):
    error = get_scan_error(**write_source(format_table("file,label", lambda n: f"{n}.jpg,{n / 4}"), EIGHT_FILES))
    assert error.code == "implausible_label_column"
    assert "--target label" in str(error)


def test_split_table_with_another_column_may_not_replace_directory_classes(write_source):
    files = [f"{get_animal(number)}/{number}.jpg" for number in range(1, 9)]
    text = format_table("file,split,blurry", lambda n: f"{n}.jpg,{'train' if n % 4 else 'val'},{n % 3 % 2}")
    arguments = write_source(text, files)
    error = get_scan_error(**arguments)
    assert error.code == "ambiguous_label_source"
    class_lists = [scan_labels(**arguments, **options).classes for options in get_suggested_options(error)]
    assert class_lists == [["cat", "dog"], ["0", "1"]]


# Labels


@pytest.mark.parametrize(
    ("row", "code"),
    [
        param("004.jpg,", RejectionCode.MISSING_TARGET, id="empty"),
        param("004.jpg,NaN", RejectionCode.MISSING_TARGET, id="nan"),
        param("004.jpg,cat|big dog", RejectionCode.MULTIPLE_LABELS, id="bar"),
        param('004.jpg,"cat, big dog"', RejectionCode.MULTIPLE_LABELS, id="comma"),
        param("004.jpg,cat\n004.jpg,big dog", RejectionCode.MULTIPLE_LABELS, id="two-rows"),
        param("005.jpg,cat", RejectionCode.NOT_ANNOTATED, id="no-row"),
    ],
)
def test_image_without_exactly_one_label_is_rejected(write_source, row, code):
    arguments = write_source(TABLE + row, [*FILES, "004.jpg"])
    result = scan_labels(**arguments, max_rejected=0.5)
    assert result.format_labels() == EXPECTED
    assert result.rejection_codes == {"004.jpg": code}
    expected_error = "possible_multi_label" if code is RejectionCode.MULTIPLE_LABELS else "too_many_rejected"
    assert get_scan_error(**arguments).code == expected_error


def test_one_hot_row_needs_exactly_one_flag(write_source):
    result = scan_labels(**write_source("filename,a,b\n001.jpg,1,1\n002.jpg,0,0\n003.jpg,0,1\n"), max_rejected=1)
    assert result.rejection_codes == {"001.jpg": RejectionCode.MULTIPLE_LABELS, "002.jpg": RejectionCode.MISSING_TARGET}
    assert "a, b" in result.rejection_reasons["001.jpg"]


@pytest.mark.parametrize(
    "labels",
    [param(["sea", "lion", "sea lion"], id="space"), param(["tench, Tinca tinca", "shark", "a;b"], id="punctuation")],
)
def test_label_with_a_separator_is_one_label(write_source, labels):
    text = format_table("file\tlabel", lambda n: f"{n}.jpg\t{labels[n % 3]}")
    assert scan_labels(**write_source(text, EIGHT_FILES)).classes == sorted(labels)


@pytest.mark.parametrize(
    ("header", "row_format", "last_row", "code"),
    [
        param("id,label", "{},1", "5,approx 1", "non_numeric_label", id="integers"),
        param("id,a,b", "{},0,1", "5,NaN,1", "invalid_indicator", id="one-hot"),
    ],
)
def test_word_among_numbers_is_an_error_unless_its_row_has_no_file(write_source, header, row_format, last_row, code):
    text = "\n".join([header, *map(row_format.format, range(5))])
    files = [f"{number}.jpg" for number in range(6)]
    error = get_scan_error(**write_source(f"{text}\n{last_row}", files))
    assert error.code == code
    assert "line 7" in str(error)
    assert len(scan_labels(**write_source(f"{text}\nTotal,5,5", files), only_listed=True).labels) == 5


@pytest.mark.parametrize(
    ("labels", "class_indices", "is_renumbered"),
    [
        param("0 1 3 4", [0, 1, 3, 4], False, id="small-gap"),
        param("00 1.0 01 2", [0, 1, 1, 2], False, id="mixed-formats"),
        param("1 2 3 3", [0, 1, 2, 2], True, id="from-1"),
        param("0 1 1 999999", [0, 1, 1, 2], True, id="large-gap"),
        param("-1 1 1 -1", [0, 1, 1, 0], True, id="signs"),
        param("-1 0 2 1", [None, 0, 2, 1], False, id="placeholder"),
    ],
)
def test_integer_labels_get_class_indices(write_source, labels, class_indices, is_renumbered):
    text = format_table("file,label", lambda n: f"{n}.jpg,{labels.split()[n % 4]}")
    result = scan_labels(**write_source(text, EIGHT_FILES))
    assert [result.class_indices.get(f"{number}.jpg") for number in range(4, 8)] == class_indices
    assert ("renumbered" in result.notes) == is_renumbered


@pytest.mark.parametrize(
    ("labels", "class_list", "expected"),
    [
        param("2.0 0 1", "ant\nbee\ncow", "cow ant bee", id="from-0"),
        param("3 1 2", "ant\nbee\ncow", "cow ant bee", id="from-1"),
        param("2 1 2", "1 ant\n2 bee\n3 cow", "bee ant bee", id="lines-numbered-from-1"),
        param("2 1 2", "0 ant\n1 bee\n2 cow", "cow bee cow", id="lines-numbered-from-0"),
        param("7 5 7", "7\n5", "7 5 7", id="integer-names"),
    ],
)
def test_integer_labels_refer_to_class_list_lines(write_source, labels, class_list, expected):
    text = "id,label\n001,{}\n002,{}\n003,{}\n".format(*labels.split())
    result = scan_labels(**write_source(text, class_list=class_list))
    assert [class_name for _, class_name in result.labels.values()] == expected.split()


def test_integer_labels_that_may_count_from_0_or_1_are_an_error(write_source):
    error = get_scan_error(**write_source("001 2\n002 1\n003 2\n", class_list="ant\nbee\ncow"))
    assert error.code == "unknown_first_line_number"


def test_index_column_orders_the_classes(write_source):
    text = format_table("file,label,label_name", lambda n: f"{n}.jpg,{int(n <= 4)},{get_animal(n)}")
    result = scan_labels(**write_source(text, EIGHT_FILES))
    assert result.classes == ["dog", "cat"]
    assert result.class_indices["1.jpg"] == 1


@pytest.mark.parametrize(
    ("directories", "row_format", "class_list"),
    [
        param(["n01", "n02", "n03"], "v{n}.jpg {n}", "n01\nn02\nn03", id="imagenet"),
        param(["00000", "00001", "00002"], "v{n}.jpg;{n}", None, id="gtsrb"),
        param(["n00", "n01", "n02"], "v{n}.jpg\tn0{n}\t0\t1\t4{n}\t50", None, id="tiny-imagenet"),
    ],
)
def test_validation_table_uses_the_classes_of_train_directories(write_source, directories, row_format, class_list):
    files = [*(f"train/{name}/a.jpg" for name in directories), *(f"val/images/v{n}.jpg" for n in range(3))]
    text = "\n".join(row_format.format(n=n) for n in range(3))
    result = scan_labels(**write_source(text, files, class_list=class_list))
    assert result.classes == directories
    assert [result.class_indices[path] for path in files] == [0, 1, 2, 0, 1, 2]


def test_labels_shifted_by_one_from_train_need_a_class_list(write_source):
    files = ["train/1/a.jpg", "train/2/a.jpg", "val/x.jpg", "val/y.jpg"]
    text = "x.jpg 0\ny.jpg 1\n"
    assert get_scan_error(**write_source(text, files)).code == "shifted_split_labels"
    result = scan_labels(**write_source(text, files, class_list="1\n2"))
    assert [result.class_indices[path] for path in files] == [0, 1, 0, 1]


# Matching rows to images


def test_rows_without_a_file_and_files_without_a_row_are_reported(write_source):
    text = TABLE.replace("label\n", "label\n000.jpg,cat\n")
    result = scan_labels(**write_source(text, [*FILES, "004.jpg"]), only_listed=True)
    assert result.format_labels() == EXPECTED
    assert "have no file: 000.jpg" in result.notes
    assert result.ignored_counts == {"no row in the label table": 1}


def test_rows_of_excluded_files_are_not_reported_and_label_no_other_file(write_source):
    assert not scan_labels(**write_source(TABLE), exclude="001.jpg").notes
    files = ["train/a/1.jpg", "train/b/2.jpg", "test/1.jpg", "test/2.jpg"]
    result = scan_labels(**write_source("id,label\n1,b\n2,a\n", files, name="test.csv"), exclude=["test", "00*"])
    assert result.format_labels() == {"train/a/1.jpg": "train a", "train/b/2.jpg": "train b"}
    assert not result.notes


def test_paths_match_in_whole_components(write_source):
    files = ["a/1.jpg", "b/1.jpg", "ba/2.jpg"]
    error = get_scan_error(**write_source("file,label\n1.jpg,cat\n", files))
    assert error.code == "ambiguous_file_name"
    assert "a/1.jpg, b/1.jpg" in str(error)
    text = "file,label\na/1.jpg,cat\n/x/y/b/1.jpg,dog\na/2.jpg,cat\n"
    result = scan_labels(**write_source(text, files), only_listed=True)
    assert result.format_labels() == {"a/1.jpg": "train cat", "b/1.jpg": "train dog"}
    assert "no file: a/2.jpg" in result.notes


def test_rows_for_a_sibling_of_the_source_label_nothing(write_source):
    result = scan_labels(**write_source("src/001.jpg,cat\nother/001.jpg,dog\nother/002.jpg,dog\n"), only_listed=True)
    assert result.format_labels() == {"001.jpg": "train cat"}
    error = get_scan_error(**write_source("a/001.jpg,cat\nb/001.jpg,dog\n"))
    assert error.code == "conflicting_path_prefixes"
    assert "a and b" in str(error)


def test_table_is_for_train_if_test_reuses_its_file_names(write_source):
    files = ["train/1.png", "train/2.png", "test/1.png", "test/3.png"]
    result = scan_labels(**write_source("id,label\n1,cat\n2,dog\n3,dog\n", files))
    assert list(result.format_labels().values()) == ["train cat", "train dog", "test None", "test None"]


def test_table_is_for_the_split_without_class_directories(write_source):
    files = ["train/cat/1.png", "train/dog/2.png", "test/1.png", "test/2.png"]
    labels = scan_labels(**write_source("id,label\n2,cat\n1,dog\n", files)).format_labels()
    assert [labels[path] for path in files] == ["train cat", "train dog", "test dog", "test cat"]


# Several tables, and tables that no option names


def write_tables(directory, tables):
    """Writes each table under its name, and returns their paths."""
    write_tree(directory, tables)
    return [directory / name for name in tables]


@pytest.mark.parametrize("name", ["_classes.csv", "metadata.csv"])
def test_each_split_directory_may_have_its_table(tmp_path, name):
    tables = {
        f"train/{name}": "filename, a, b\n1.jpg, 1, 0\n2.jpg, 0, 1\n",
        f"valid/{name}": "filename, a, b\n1.jpg, 0, 1\n",
    }
    source = write_empty_files(tmp_path / "src", "train/1.jpg", "train/2.jpg", "valid/1.jpg")
    table_paths = write_tables(source, tables)
    expected = {"train/1.jpg": "train a", "train/2.jpg": "train b", "valid/1.jpg": "validation b"}
    assert scan_labels(source).format_labels() == expected
    assert scan_labels(source, labels=table_paths).format_labels() == expected
    with zipfile.ZipFile(tmp_path / "export.zip", "w") as archive:
        for path, data in read_files(source).items():
            archive.writestr(path, data)
    assert scan_labels(tmp_path / "export.zip", labels=list(tables)).format_labels() == expected


def test_class_directories_override_a_detected_table(tmp_path):
    table = {"metadata.csv": "file_name,label\na/1.jpg,x\nb/2.jpg,y\n"}
    assert scan_labels(write_empty_files(tmp_path / "src", "a/1.jpg", "b/2.jpg", table)).classes == ["a", "b"]


def test_detected_caption_table_can_be_used_or_excluded(tmp_path):
    write_empty_files(tmp_path, "1.jpg", "2.jpg", {"metadata.csv": "file_name,text\n1.jpg,A cat.\n2.jpg,A dog.\n"})
    suggestions = get_suggested_options(get_scan_error(tmp_path))
    assert [len(scan_labels(tmp_path, **options).classes) for options in suggestions] == [2, 1]


def test_table_names_give_splits(tmp_path):
    table_paths = write_tables(tmp_path, {"train.txt": "001.jpg 0\n002.jpg 1\n", "val.txt": "003.jpg 1\n"})
    result = scan_labels(write_empty_files(tmp_path / "src", *FILES), labels=table_paths)
    assert list(result.format_labels().values()) == ["train 0", "train 1", "validation 1"]


@pytest.mark.parametrize(
    ("label_tables", "expected"),
    [
        param({}, ["train pie", "train soup", "test soup"], id="directories"),
        param({"all.csv": "id,label\n1,x\n2,y\n3,x\n4,x\n"}, ["train x", "train y", "test x"], id="table"),
    ],
)
def test_file_lists_give_splits_while_labels_come_from_elsewhere(tmp_path, label_tables, expected):
    table_paths = write_tables(tmp_path, {"train.txt": "pie/1\nsoup/2\n", "test.txt": "soup/3\n", **label_tables})
    source = write_empty_files(tmp_path / "src", "images/pie/1.jpg", "images/soup/2.jpg", "images/soup/3.jpg")
    assert list(scan_labels(source, labels=table_paths).format_labels().values()) == expected
    write_empty_files(source, "images/pie/4.jpg")
    assert "--only-listed" in str(get_scan_error(source, labels=table_paths))


def test_sample_submission_gives_test_its_order_and_no_labels(tmp_path):
    tables = {"train.csv": "id,label\n1,a\n2,b\n", "sample_submission.csv": "id,label\n2,a\n1,a\n"}
    source = write_empty_files(tmp_path / "src", "train/1.jpg", "train/2.jpg", "test/1.jpg", "test/2.jpg")
    labels = scan_labels(source, labels=write_tables(tmp_path, tables)).format_labels()
    assert list(labels.items())[2:] == [("test/2.jpg", "test None"), ("test/1.jpg", "test None")]


def test_files_that_were_read_are_not_reported_as_ignored(tmp_path):
    text_files = {"a.csv": TABLE, "b.csv": TABLE, "held.txt": "003.jpg", "names.txt": "cat\nbig dog"}
    write_empty_files(tmp_path, *FILES, text_files)
    annotated = scan_samples(tmp_path, labels="a.csv", split="validation=held.txt", classes="names.txt")
    ignored_paths = {reason: files.examples for reason, files in annotated.diagnostics.ignored.items()}
    assert ignored_paths == {"not an image": ["b.csv"]}
