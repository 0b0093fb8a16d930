"""Topics on an embedding or a tissue."""

from collections.abc import Sequence

import numpy as np
from anndata import AnnData
from matplotlib.colors import LinearSegmentedColormap
from mudata import MuData

from .._checks import require_annotated, require_positive
from .._inputs import as_proportions, embedding_key, has_counts, pick_topics, used_topics
from ._axes import Panels, panels, plain

_MAX_POINTS = 50_000
_TOP_CELLS = 5  # the colours end at this cell from the top, so that one outlier doesn't wash out the rest
_SHADES = LinearSegmentedColormap.from_list("topic", ["#dcdcdc", "#f6b26b", "#d7301f", "#4a0a3c"])


def embedding(
    adata: AnnData | MuData,
    basis: str | None = None,
    *,
    topics: str | Sequence[str] | None = None,
    n_columns: int = 4,
    vmax: float | None = None,
    size: float | None = None,
    ax: Panels = None,
) -> np.ndarray:
    """Draw each topic's proportion on an embedding or on tissue coordinates, one panel per topic.

    Parameters
    ----------
    adata
        An annotated AnnData. At most 50,000 of its cells are drawn.
    basis
        The coordinates in `obsm`, such as `"umap"`, `"X_tsne"` or `"spatial"`. By default the first of
        `spatial`, `X_umap`, `X_tsne` and the like. Tissue is drawn as in its image, with y running down.
    topics
        The topics to show, in order. By default those in use.
    n_columns
        Panels per row.
    vmax
        Where every panel's colours end. By default each ends near its topic's largest proportion.
    size
        The area of a point; by default less with more cells.
    ax
        The axes to draw on, one per topic.

    Returns
    -------
    The axes, one per topic.

    Examples
    --------
    >>> dt.pl.embedding(adata, "umap")
    """
    if not isinstance(adata, MuData):
        require_annotated(adata)
    require_positive("vmax", 1 if vmax is None else vmax)
    key, table = embedding_key(adata, basis), as_proportions(adata)
    if key is None:
        raise KeyError(
            "There is no embedding in `obsm`. Run `scanpy.tl.umap`, or name the coordinates as `basis`."
        )
    shown = pick_topics(table.columns, topics, used_topics(table))
    points = np.asarray(adata.obsm[key])[has_counts(adata), :2].astype(float)
    drawn = np.random.default_rng(0).permutation(np.flatnonzero(np.isfinite(points).all(axis=1)))[
        :_MAX_POINTS
    ]
    if not len(drawn):
        raise ValueError(f"`obsm[{key!r}]` gives no cell a position.")
    is_tissue = "spatial" in key.lower()
    size = size or float(np.clip((18_000 if is_tissue else 9000) / len(drawn), 0.4, 30))
    axes = panels(ax, len(shown), n_columns, 2.7, 2.3)
    for number, (panel, topic) in enumerate(zip(axes, shown, strict=True), 1):
        values = table[topic].to_numpy()
        cells = drawn[
            np.argsort(values[drawn], kind="stable")
        ]  # the highest on top, or a rare topic would be hidden
        top = vmax or values[cells[-_TOP_CELLS:][0]] or values.max() or 1
        x, y = points[cells].T
        dots = panel.scatter(x, y, size, values[cells], cmap=_SHADES, vmin=0, vmax=top, lw=0, rasterized=True)
        bar = panel.figure.colorbar(dots, ax=panel, shrink=0.55, aspect=14, pad=0.02)
        if number % n_columns == 0 or number == len(shown):
            bar.set_label("Proportion", fontsize=8)
        bar.ax.tick_params(labelsize=8)
        bar.ax.locator_params(nbins=4)
        panel.set_title(plain(topic, 30), fontsize=10)
        panel.set_axis_off()
        if is_tissue:
            panel.set_aspect("equal")
            panel.yaxis.set_inverted(True)
    return axes
