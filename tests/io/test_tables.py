import zipfile
from unittest import mock

import openpyxl
import pandas as pd
import pytest

from bus_seg import InputError
from bus_seg.io.tables import read_result_rows, read_result_table, read_table, write_table

CLEAN = [("a.png", "007", 0.075), ("b, c.png", "7", None)]


def read_rows(path):
    rows = read_table(path, ["image"], {"patient": ["patient_id"]})
    return [(row["image"], row["patient"], row.get_number("spacing")) for row in rows]


@pytest.mark.parametrize(
    "text",
    [
        'image,patient,spacing\na.png,007,0.075\n"b, c.png",7,\n',
        "\ufeffImage;Patient ID;SPACING\r\na.png;007;0,075\r\n;;\r\nb, c.png;7;not available\r\n;;\r\n",
        "sep=;\nOur study\n\n image ; patient ; spacing ;\n a.png ; 007 ; 7.5E-2 ;\nb, c.png;7\n",
        '```\nimage,patient,spacing\na.png,007\0,0.075\n"b, c.png",7,\n```',
        "image\tpatient\tspacing\na.png\t007\t0.075\nb, c.png\t7\tN/A",
    ],
)
def test_csv_dialects_give_same_rows(tmp_path, text):
    (tmp_path / "t.csv").write_text(text, encoding="utf-8", newline="")
    assert read_rows(tmp_path / "t.csv") == CLEAN


def test_workbook_gives_same_rows(tmp_path):
    pd.DataFrame(CLEAN, columns=["Image", "Patient", "Spacing"]).to_excel(tmp_path / "t.xlsx", index=False, startrow=2)
    assert read_rows(tmp_path / "t.xlsx") == CLEAN


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"image,spacing\na.png,0,075", "row 2: has more cells"),
        (b"image,spacing\na.png,fine", "row 2: `spacing` is 'fine'"),
        (b"image,patient,Patient\na.png,1,2", "twice"),
        (b"figure\na.png", "no header row"),
        ("image\nMärz.png".encode("cp1252"), "not UTF-8"),
    ],
)
def test_invalid_table_error_names_cause(tmp_path, content, cause):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_rows(tmp_path / "t.csv")


def test_formulas_are_written_as_text_and_read_back(tmp_path):
    names = ["=SUM(A1)", "-1x", "'=x", "007", "NA"]
    write_table(tmp_path / "t.csv", [{"id": name, "dice": -0.5} for name in names])
    assert (tmp_path / "t.csv").read_text().splitlines()[1] == "'=SUM(A1),-0.5"
    assert read_result_table(tmp_path / "t.csv", ["dice"])["id"].tolist() == names
    assert [row["id"] for row in read_table(tmp_path / "t.csv", ["id"])][:4] == names[:4]


def test_rewritten_table_keeps_negative_numbers(tmp_path):
    path = tmp_path / "t.csv"
    write_table(path, [{"id": "-1+1", "x": -16.021, "y": -1e-07}])
    before = path.read_text()
    write_table(path, read_result_rows(path))
    assert path.read_text() == before


def test_xlsx_with_distant_value_is_rejected_and_distant_formatting_is_not(tmp_path):
    workbook = openpyxl.Workbook()
    for row in [("image", "patient", "spacing"), *CLEAN]:
        workbook.active.append(row)
    workbook.active["Z1048576"].number_format = "0.0"
    workbook.save(tmp_path / "t.xlsx")
    assert read_rows(tmp_path / "t.xlsx") == CLEAN
    workbook.active["Z1048576"] = "x"
    workbook.save(tmp_path / "t.xlsx")
    with (
        mock.patch("bus_seg.io.workbooks.CalamineWorkbook", None),
        pytest.raises(InputError, match="up to row 1,048,576 and column 26"),
    ):
        read_rows(tmp_path / "t.xlsx")


def test_xlsx_error_cell_is_not_read_as_empty(tmp_path):
    workbook = openpyxl.Workbook()
    for row in [("image", "spacing"), ("a.png", "#DIV/0!")]:
        workbook.active.append(row)
    workbook.save(tmp_path / "t.xlsx")
    with pytest.raises(InputError, match="row 2: `spacing` is '#DIV/0!'"):
        read_rows(tmp_path / "t.xlsx")


def test_ods_with_distant_value_is_rejected(tmp_path):
    empty_rows = '<table:table-row table:number-rows-repeated="999999"><table:table-cell/></table:table-row>'
    cells = '<table:table-cell table:number-columns-repeated="25"/><table:table-cell office:value-type="float"/>'
    with zipfile.ZipFile(tmp_path / "t.ods", "w") as archive:
        archive.writestr("content.xml", f"<table:table>{empty_rows}<table:table-row>{cells}</table:table-row>")
    with pytest.raises(InputError, match="up to row 1,000,000 and column 26"):
        read_rows(tmp_path / "t.ods")
