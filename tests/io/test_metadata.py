import pandas as pd
import pytest
from anndata import AnnData

from deltatopic_scvi.io import attach_metadata


def attach(tmp_path, text):
    adata = AnnData(obs=pd.DataFrame({"sample": ["01", "02", "01"]}, list("xyz")))
    (tmp_path / "sheet.csv").write_text(text)
    attach_metadata(adata, tmp_path / "sheet.csv")
    return adata.obs


@pytest.mark.parametrize(
    "text",
    [
        "sample,drug,dose\n02,IFN,2.5\n01,None,0\n03,IFN,1\n",
        "Our samples;;\n;;\ndrug;dose;id\nNone;0;01\nIFN;2.5;02\n",
        '"drug" "dose"\n"x" "None" 0\n"y" "IFN" 2.5\n"z" "None" 0\n',
    ],
)
def test_rows_of_samples_or_of_cells(tmp_path, text):
    obs = attach(tmp_path, text)
    assert (list(obs["drug"]), list(obs["dose"])) == (["None", "IFN", "None"], [0, 2.5, 0])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("01;a", "lacks the samples '02'"),
        ("01;a\n02;b\n01;c", "more than once"),
        ("1;a\n2;b", "No column"),
        ("01;0,5\n02;1", "decimal point"),
        ("01;ctrl\n02;Ctrl", "only in case"),
    ],
)
def test_slips_are_named(tmp_path, rows, message):
    with pytest.raises(ValueError, match=message):
        attach(tmp_path, f"sample;value\n{rows}\n")
