"""Topics against what is already known: cell labels and marker genes."""

import warnings

import numpy as np
import pandas as pd

from .._checks import some
from .._inputs import Labels, Loadings, Proportions, as_groups, as_loadings, as_proportions
from ._gene_sets import GeneSets, membership


def topics_by_group(adata: Proportions, groupby: Labels) -> pd.DataFrame:
    """Groups x topics: each topic's mean proportion in each group of cells.

    Parameters
    ----------
    adata
        An annotated AnnData, or cells x topics proportions.
    groupby
        A column of `obs`, or one label a cell.
    """
    table = as_proportions(adata)
    return table.groupby(as_groups(groupby, adata, table.index), observed=True).mean()


def marker_scores(loadings: Loadings, markers: GeneSets, *, component: str | None = None) -> pd.DataFrame:
    """Marker lists x topics: the mean loading of each list's genes.

    Parameters
    ----------
    loadings
        Genes x topics, or an annotated AnnData.
    markers
        A dict of gene lists, or any form that :func:`gsea` takes. Genes that the loadings lack are
        skipped, and a list with none left gets NaN.
    component
        Which loadings of an AnnData to use, such as `"rho"`.
    """
    table = as_loadings(loadings, component)
    names, members = membership(markers, table.index)
    sizes = np.diff(members.indptr)
    if not sizes.all():
        warnings.warn(f"No marker of {some(names[sizes == 0])} is in the loadings.", stacklevel=2)
    means = members @ table.to_numpy() / np.where(sizes > 0, sizes, np.nan)[:, None]
    return pd.DataFrame(means, index=names, columns=table.columns)
