import numpy as np
import pandas as pd
import pytest

from deltatopic_scvi.report import _tables, write_csv, write_workbook

NAMES = ["SEPT2", "1E5", "007", "=1+1", "+a", "-b", "@c", 'x,"y"', "TNF-α", "https://example.org"]
TABLE = pd.DataFrame({"gene": NAMES, "effect": np.linspace(-1, 1.25, len(NAMES))})


def test_csv_holds_no_formula_and_leaves_other_names_and_numbers(tmp_path):
    write_csv(TABLE, tmp_path / "genes.csv")
    back = pd.read_csv(tmp_path / "genes.csv")
    assert back["gene"].tolist() == [*NAMES[:3], "'=1+1", "'+a", "'-b", "'@c", *NAMES[7:]]
    np.testing.assert_array_equal(back["effect"], TABLE["effect"])


def test_workbook_keeps_every_name_as_text_and_every_row(tmp_path, monkeypatch):
    openpyxl = pytest.importorskip("openpyxl")
    monkeypatch.setattr(_tables, "_ROWS_A_SHEET", 6)
    write_workbook({"rho": TABLE, "delta": TABLE[:0]}, tmp_path / "genes.xlsx")
    book = openpyxl.load_workbook(tmp_path / "genes.xlsx")
    assert book.sheetnames == ["rho", "rho (2)", "delta"]
    rows = [row for sheet in book for row in sheet.iter_rows(min_row=2)]
    assert [(gene.value, effect.value) for gene, effect in rows] == list(TABLE.itertuples(index=False))
    assert {(gene.data_type, effect.data_type) for gene, effect in rows} == {("s", "n")}
