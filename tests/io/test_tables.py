import gzip

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deltatopic_scvi.io import _tables, read_counts
from tests.io.layouts import random_counts

COUNTS = random_counts(4, 50)
GENES = ["ACTB", "RPS4", "MT-CO1", "NA", "PIP1;2", *COUNTS.symbols[5:]]
TABLE = pd.DataFrame(COUNTS.spliced.T, GENES, ["a", "b", "c", "d"])


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setattr(_tables, "CHUNK_VALUES", 70)

    def read(text, **options):
        (tmp_path / "counts.txt").write_bytes(text.encode())
        return read_counts(tmp_path / "counts.txt", **options)

    return read


def assert_table(adata, table=TABLE):
    assert (list(adata.var_names), list(adata.obs_names)) == (list(table.index), list(table.columns))
    np.testing.assert_array_equal(adata.X.toarray(), table.T)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    sep=st.sampled_from("\t,; "),
    turned=st.booleans(),
    corner=st.sampled_from([False, "gene", "GENE", "ID"]),
    quoting=st.sampled_from([0, 1, 2]),
    title=st.sampled_from(["", "\ufeff", "Counts\n\n", "# Program:featureCounts v2; Command: a b\n"]),
    end=st.sampled_from(["\n", "\r\n", "\n\n"]),
)
def test_any_way_of_saving_gives_the_same_counts(tmp_path_factory, sep, turned, corner, quoting, title, end):
    text = (TABLE.T if turned else TABLE).to_csv(
        sep=sep, index_label=corner, quoting=quoting, lineterminator=end
    )
    path = tmp_path_factory.mktemp("table") / "counts.csv.gz"
    path.write_bytes(gzip.compress((title + text).encode()))
    assert_table(read_counts(path))


def test_featurecounts(read):
    about = pd.DataFrame({"Chr": "1;1", "Start": "5;90", "End": 99, "Strand": "+;+", "Length": 40}, GENES)
    adata = read("# Program:featureCounts\n" + about.join(TABLE).to_csv(sep="\t", index_label="Geneid"))
    assert_table(adata)
    assert adata.var["Length"].sum() == 40 * 50


def test_htseq_without_a_header(read):
    adata = read(TABLE[["a"]].to_csv(sep="\t", header=False) + "__no_feature\t900\n__ambiguous\t7\n")
    assert_table(adata, TABLE[["a"]].set_axis(["cell_1"], axis=1))
    assert adata.obs.iloc[0].to_dict() == {"__no_feature": 900, "__ambiguous": 7}


def test_ids_symbols_cell_types_and_spike_ins(read):
    table = TABLE.reset_index(names="Symbol").set_axis(COUNTS.ids).to_csv().split("\n")
    adata = read("\n".join([table[0], "type,,T,T,B,B", *table[1:], "ERCC-00002,,1,2,3,4"]))
    assert_table(adata)
    assert (list(adata.var["gene_id"]), list(adata.obs["type"])) == (COUNTS.ids, list("TTBB"))
    assert adata.obsm["spike_in"].toarray().ravel().tolist() == [1, 2, 3, 4]


def test_cells_in_rows_with_their_annotations(read):
    adata = read(TABLE.T.assign(type=list("TTBB"), cluster=[1, 1, 2, 2]).reset_index(names="cell").to_csv())
    assert_table(adata)
    assert adata.obs.to_dict("list") == {"type": list("TTBB"), "cluster": [1, 1, 2, 2]}


def test_names_that_could_be_either_need_the_option(read):
    table = TABLE[5:]
    with pytest.raises(ValueError, match="genes_in='rows'"):
        read(table.to_csv())
    assert_table(read(table.T.to_csv(), genes_in="columns"), table)
    assert_table(read(table.to_csv(index_label="Gene")), table)
    table = table.set_axis(COUNTS.barcodes, axis=1)
    assert_table(read(table.T.to_csv()), table)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("CD4,1,NA,3,4", "'NA' in row 'CD4', column 'b'"),
        ("CD4,1,,3,4", "'' in row 'CD4'"),
        ("CD4,1,nan,3,4", "'nan' in row 'CD4'"),
        ('CD4,"1,000",2,3,4', "'1,000' in row 'CD4'"),
        ("CD4,1.234,2,3,4", "may mean 1234"),
        ("CD4,1,2", "Row 'CD4' .* 3 fields"),
        ("CD4,1,2,3,4,5", "Row 'CD4' .* 6 fields"),
    ],
)
def test_what_is_not_a_count_is_named(read, row, message):
    with pytest.raises(ValueError, match=message):
        read(TABLE.to_csv() + row)


@pytest.mark.parametrize("text", ["", "AAAC\nAAAG\n", "a,b\nc,d\n", "gene,a,b\n"])
def test_other_text_is_refused(read, text):
    with pytest.raises(ValueError, match=r"counts\.txt is not a table of counts"):
        read(text)
