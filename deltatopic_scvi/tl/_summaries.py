"""Topics against what is already known: cell labels and marker genes."""

import warnings

import numpy as np
import pandas as pd
from anndata import AnnData

from .._checks import some
from .._gene_sets import GeneSets, membership
from .._inputs import (
    Labels,
    Loadings,
    Proportions,
    as_loadings,
    as_proportions,
    counted_groups,
    gene_expression,
)
from ._matched import matched_sums, strata_of


def topics_by_group(adata: Proportions, groupby: Labels | pd.DataFrame) -> pd.DataFrame:
    """Average each topic's proportion within groups of cells.

    Parameters
    ----------
    adata
        An annotated AnnData, or cells x topics proportions.
    groupby
        A column of `obs` or a list of them, or the labels themselves: one per cell, or a table of several.

    Returns
    -------
    Groups x topics. With several columns, the index has a level for each, and a row for each combination that
    has cells. Cells without counts are left out.

    Examples
    --------
    >>> dt.tl.topics_by_group(adata, ["cell_type", "condition"])
    """
    table = as_proportions(adata)
    if isinstance(groupby, pd.DataFrame):
        columns = dict(groupby.items())
    elif _names_columns(groupby, adata):
        columns = {key: key for key in groupby}
    else:
        return table.groupby(counted_groups(groupby, adata), observed=True).mean()
    groups = [
        pd.CategoricalIndex(counted_groups(labels, adata), name=name) for name, labels in columns.items()
    ]
    return table.groupby(groups, observed=True).mean()


def _names_columns(groupby: Labels, adata: Proportions) -> bool:
    if not (isinstance(adata, AnnData) and isinstance(groupby, list | tuple) and groupby):
        return False
    return groupby[0] in adata.obs if len(groupby) == adata.n_obs else len(groupby) <= adata.obs.shape[1] + 1


def marker_scores(
    loadings: Loadings,
    markers: GeneSets,
    *,
    component: str | None = None,
    expression: pd.Series | None = None,
) -> pd.DataFrame:
    """Score each list of marker genes in each topic, by the mean loading of its genes.

    Abundant genes get larger loadings, so where expression is known, the mean loading of random genes with the
    list's expression is subtracted.

    Parameters
    ----------
    loadings
        Genes x topics, or an annotated AnnData.
    markers
        A dict of gene lists, or any form that :func:`gsea` takes. Genes that the loadings lack are skipped.
    component
        Which loadings of an AnnData to use, such as `"rho"`.
    expression
        Each gene's mean expression, by name. Loadings from this package's models bring their own.

    Returns
    -------
    Marker lists x topics, with NaN for a list that has no gene in the loadings.
    """
    table = as_loadings(loadings, component)
    names, members = membership(markers, table.index)
    sizes = np.diff(members.indptr)
    if not sizes.all():
        warnings.warn(f"No marker of {some(names[sizes == 0])} is in the loadings.", stacklevel=2)
    sums, levels = members @ table.to_numpy(), gene_expression(loadings, table, expression)
    # A small panel is a single stratum, much of which may be the markers themselves.
    if levels is not None and (strata := strata_of(levels)).any():
        sums -= matched_sums(table.to_numpy(), members, strata)
    means = sums / np.where(sizes > 0, sizes, np.nan)[:, None]
    return pd.DataFrame(means, index=names, columns=table.columns)
