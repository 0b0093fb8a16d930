import gzip
import json

import pytest

from deltatopic_scvi._gene_sets import read_gene_sets

SETS = {"cycle": ["MKI67", "TOP2A"], "stress": ["FOS", "JUN", "ATF3"]}
MSIGDB = {
    name: {"pmid": "1", "geneSymbols": genes, "externalNamesForSimilarTerms": []}
    for name, genes in SETS.items()
}
SPECTRA = {"global": {"cycle": SETS["cycle"]}, "B": {}, "T": {"stress": SETS["stress"]}}


@pytest.mark.parametrize(
    "text",
    [
        "cycle\t\tMKI67,1.0\tTOP2A,0.25\t\nstress\t\tFOS,1.0\tJUN,1.0\tATF3,1.0\t\n",
        'cycle\t"5 prime\tMKI67\tTOP2A\nstress\tna\tFOS\tJUN\tATF3',
        '"cycle"\t""\t"MKI67"\t"TOP2A"\r\n\r\n"stress"\t"a ""b"""\t"FOS"\t"JUN"\t"ATF3"\r\n',
        *map(json.dumps, (SETS, MSIGDB, SPECTRA)),
    ],
)
def test_each_writers_file_gives_the_same_sets(tmp_path, text):
    (tmp_path / "sets.txt").write_bytes(text.encode())
    (tmp_path / "sets.gz").write_bytes(gzip.compress(text.encode()))
    assert read_gene_sets(tmp_path / "sets.txt") == read_gene_sets(tmp_path / "sets.gz") == SETS


def test_nested_dicts():
    assert read_gene_sets(MSIGDB) == read_gene_sets(SPECTRA) == SETS
    assert read_gene_sets({"cycle": {"MKI67": 1.0, "TOP2A": 2}}) == {"cycle": SETS["cycle"]}
    twice = {"B": {"memory": ["CD27"]}, "T": {"memory": ["IL7R"], "naive": "CCR7"}}
    assert read_gene_sets(twice) == {"B: memory": ["CD27"], "T: memory": ["IL7R"], "naive": ["CCR7"]}


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"a": ["B"', "not valid JSON"), ("[]", "JSON object"), ('{"a": 1}', "list of genes")],
)
def test_other_json_is_refused(tmp_path, text, message):
    (tmp_path / "sets.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_gene_sets(tmp_path / "sets.json")
