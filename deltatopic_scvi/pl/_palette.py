"""One colour a topic, the same in every plot."""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import TypeAlias

import numpy as np
from anndata import AnnData
from matplotlib.colors import TABLEAU_COLORS, to_hex, to_rgb
from mudata import MuData

from .. import _keys

Palette: TypeAlias = AnnData | MuData | Mapping[str, str] | None

_RGB_TO_CONES = np.array([[0.4122, 0.5363, 0.0514], [0.2119, 0.6807, 0.1074], [0.0883, 0.2817, 0.6300]])
_CONES_TO_OKLAB = np.array([[0.2105, 0.7936, -0.0041], [1.9780, -2.4286, 0.4506], [0.0259, 0.7828, -0.8087]])
_N_COLORS = 256


def _oklab(rgb: np.ndarray) -> np.ndarray:
    return np.cbrt(rgb**2.2 @ _RGB_TO_CONES.T) @ _CONES_TO_OKLAB.T


@cache
def _colors() -> list[str]:
    """Matplotlib's usual colours, then each time the colour that looks least like all before it."""
    chosen = [to_rgb(color) for name, color in TABLEAU_COLORS.items() if name != "tab:gray"]
    grid = np.stack(np.meshgrid(*[np.linspace(0.08, 0.96, 12)] * 3), axis=-1).reshape(-1, 3)
    lightness, chroma = _oklab(grid)[:, 0], np.hypot(*_oklab(grid)[:, 1:].T)
    # Grey is kept for "other", and the extremes vanish against the page or the text.
    grid = grid[(lightness > 0.36) & (lightness < 0.85) & (chroma > 0.06) & (chroma < 0.21)]
    looks = _oklab(grid)
    distance = np.linalg.norm(looks[:, None] - _oklab(np.array(chosen)), axis=2).min(axis=1)
    while len(chosen) < _N_COLORS:
        best = distance.argmax()
        chosen.append(tuple(grid[best]))
        distance = np.minimum(distance, np.linalg.norm(looks - looks[best], axis=1))
    return [to_hex(color) for color in chosen]


def topic_colors(topics: Iterable[str], *, palette: Palette = None) -> dict[str, str]:
    """The colour of each topic.

    `topic_7` has the eighth colour wherever it stands, and a topic with another name has the colour of
    its position, so renaming a topic or adding more changes no colour.

    Parameters
    ----------
    topics
        The topics' names, in the model's order.
    palette
        Colours that take precedence: a mapping from topic to colour, or an annotated AnnData, whose
        `uns["topic_colors"]` scanpy uses too.

    Returns
    -------
    A hex colour for each topic's name.
    """
    topics = list(topics)
    numbers = {name: number for number, name in enumerate(_keys.topic_names(_N_COLORS))}
    slots = [numbers.get(topic, position) for position, topic in enumerate(topics)]
    if len(set(slots)) < len(slots):
        slots = list(range(len(slots)))
    if isinstance(palette, AnnData | MuData):
        palette = _stored_colors(palette)
    given = palette or {}
    return {
        topic: given.get(topic, _colors()[slot % _N_COLORS])
        for topic, slot in zip(topics, slots, strict=True)
    }


def colors_for(
    shown: Iterable[str], topics: Iterable[str], palette: Palette, data: object = None
) -> list[str]:
    """The colours of some of a model's topics; the plotted `data` gives them if no palette does."""
    colors = topic_colors(
        topics, palette=data if palette is None and isinstance(data, AnnData | MuData) else palette
    )
    return [colors[topic] for topic in shown]


def _stored_colors(adata: AnnData | MuData) -> dict[str, str]:
    colors = topic_colors(adata.uns.get(_keys.TOPICS, {}).get("names", []))
    if _keys.DOMINANT_TOPIC in adata.obs:
        # Subsetting drops unused categories and their colours, so they follow `obs`, not the names.
        categories = adata.obs[_keys.DOMINANT_TOPIC].astype("category").cat.categories
        stored = adata.uns.get(_keys.TOPIC_COLORS, [])
        if len(stored) == len(categories):
            colors.update(zip(categories, stored, strict=True))
    return colors
