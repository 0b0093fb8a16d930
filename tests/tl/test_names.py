import numpy as np
import pandas as pd

import deltatopic_scvi as dt


def test_sets_name_the_topics_that_they_fit_and_genes_name_the_rest():
    genes = [f"g{gene}" for gene in range(2000)]
    loadings = pd.DataFrame(0.0, genes, ["a", "b", "c", "d", "e", "empty"])
    loadings.iloc[-2, 0] = -1
    for topic, first in enumerate([0, 100, 105, 300, 400]):
        loadings.iloc[first : first + 40, topic] = np.linspace(3, 1, 40)
    sets = {
        "HALLMARK_X/Y": genes[100:200],
        "markers": ["g1", "g7", "g999"],
        "vague": genes[330::20],
        "one": ["g400"],
    }
    assert dt.tl.suggest_names(loadings, sets, n_genes=2) == {
        "a": "markers",
        "b": "X-Y (g100)",
        "c": "X-Y (g105)",
        "d": "g300 g301",
        "e": "one",
        "empty": "empty",
    }
    twins = dt.tl.suggest_names(loadings.assign(b=loadings["a"]), n_genes=1)
    assert (twins["a"], twins["b"]) == ("g0", "g0 (b)")
    assert (
        dt.tl.suggest_names(loadings.abs() + 50 * (loadings.index == "g1999")[:, None], n_genes=1)["d"]
        == "g300"
    )
    assert dt.tl.gene_set_sizes(sets, genes[:150]).tolist() == [50, 2, 0, 0]
