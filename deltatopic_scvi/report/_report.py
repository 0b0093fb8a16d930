"""One offline page about a trained model."""

from base64 import b64encode
from typing import Any

import jinja2
import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.colors import to_hex

from .. import __version__, _keys, tl
from .._checks import require_column
from .._inputs import MAX_GROUPS, as_groups, as_proportions, stored_components, stored_table
from ..pl import topic_colors
from ..tl import GeneSets
from ._figures import convergence_png, structure_png

_N_GROUPS = 4
_N_GENE_SETS = 6
_TECHNICAL_SHARE = 0.5


def check_options(
    adata: AnnData, groupby: str | None, gene_symbols: str | None, gene_sets: GeneSets | None = None
) -> None:
    """Raise now, before any training, what a report would raise about these options."""
    if groupby is not None and (n := len(as_groups(groupby, adata, adata.obs_names).categories)) > MAX_GROUPS:
        raise ValueError(f"`obs[{groupby!r}]` has {n} groups, and {MAX_GROUPS} fit. Choose a coarser label.")
    symbols = _symbols(adata, gene_symbols)
    if gene_sets is not None:
        ranking = pd.Series(np.random.default_rng(0).normal(size=adata.n_vars), adata.var_names)
        tl.gsea(ranking.rename(symbols), gene_sets)


def _symbols(adata: AnnData, column: str | None) -> dict[str, str]:
    """The symbols of the genes that have one."""
    if column is None:
        return {}
    symbols = require_column(adata.var, column, "var").dropna()
    return {gene: str(symbol) for gene, symbol in symbols.items() if symbol != ""}


def settings_of(model: Any) -> dict[str, Any]:
    """The arguments that a model and its `setup_anndata` were given."""
    settings = model.init_params_["non_kwargs"] | model.registry["setup_args"]
    return {
        name: value if np.isscalar(value) else "a table"
        for name, value in settings.items()
        if value is not None
    }


class Report:
    """The tables and pictures of a model, given an AnnData that it has annotated."""

    def __init__(
        self,
        model: Any,
        adata: AnnData,
        *,
        groupby: str | None = None,
        gene_sets: GeneSets | None = None,
        gene_symbols: str | None = None,
        fdr: float = 0.05,
    ) -> None:
        self._model, self._adata, self._groupby, self._fdr = model, adata, groupby, fdr
        symbols = _symbols(adata, gene_symbols)
        self._loadings = {
            name: stored_table(adata, _keys.loadings_key(name)).rename(symbols)
            for name in stored_components(adata)
        }
        self._has_calls = hasattr(model, "get_gene_table")
        self.gene_tables: dict[str, pd.DataFrame] = {
            name: model.get_gene_table(name, fdr) if self._has_calls else _noise_table(model)
            for name in self._loadings
        }
        """For each component, the discoveries; or every gene's values, if the model makes no calls."""
        if gene_symbols is not None:
            for table in self.gene_tables.values():
                table.insert(2, "symbol", table["gene"].map(symbols).fillna(table["gene"]))
        self.enrichment = None if gene_sets is None else self._enrichment(gene_sets)
        self.structure_png = structure_png(adata, groupby)

    def _enrichment(self, gene_sets: GeneSets) -> pd.DataFrame:
        results = {name: tl.gsea(table, gene_sets) for name, table in self._loadings.items()}
        return pd.concat(results, names=["component", None]).reset_index(level=0).reset_index(drop=True)

    def html(self, *, title: str | None = None, n_genes: int = 10) -> str:
        """The page, with its pictures inside it."""
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__, "."),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        environment.filters["png"] = lambda picture: f"data:image/png;base64,{b64encode(picture).decode()}"
        model, history = self._model, self._model.history or {}
        return environment.get_template("report.html.jinja").render(
            title=title or f"{type(model).__name__} topics",
            model=type(model).__name__,
            version=__version__,
            shape=(self._adata.n_obs, len(model.genes)),
            settings=settings_of(model),
            n_epochs=len(history.get("elbo_train", ())),
            convergence=convergence_png(history) if "elbo_train" in history else None,
            structure=self.structure_png,
            groupby=self._groupby,
            components=list(self._loadings),
            has_calls=self._has_calls,
            has_gene_sets=self.enrichment is not None,
            fdr=self._fdr,
            topics=self._topics(n_genes),
        )

    def _topics(self, n_genes: int) -> list[dict[str, Any]]:
        """What the page says of each topic, the largest first."""
        adata, theta = self._adata, as_proportions(self._adata)
        arguments = self._model.registry["setup_args"]
        batch_keys = [key for key in [arguments["batch_key"]] if key is not None]
        summary = tl.topic_summary(adata, batch_keys, layers=_keys.registered_layers(arguments))
        summary = summary.sort_values(["n_cells", "mean_proportion"], ascending=False)
        colors = topic_colors(theta.columns, palette=adata)
        groups = None
        if self._groupby is not None:
            sums = theta.groupby(as_groups(self._groupby, adata, theta.index), observed=True)
            groups = sums.sum() / theta.sum(), sums.mean()
        return [
            {
                "name": topic,
                "color": to_hex(colors[topic]),
                "share": row["mean_proportion"],
                "n_cells": row["n_cells"],
                "warnings": _warnings(row, has_batches=bool(batch_keys)),
                "groups": [] if groups is None else _top_groups(groups[0][topic], groups[1][topic]),
                "genes": {name: self._genes(name, topic, n_genes) for name in self._loadings},
                "gene_sets": self._gene_sets(topic),
            }
            for topic, row in summary.iterrows()
        ]

    def _genes(self, component: str, topic: str, n_genes: int) -> dict[str, Any]:
        table = self.gene_tables[component]
        calls = table[table["topic"] == topic]
        calls = calls.assign(gene=calls.get("symbol", calls["gene"]))
        up, down = calls[calls["effect"] > 0], calls[calls["effect"] < 0]
        return {
            "up": up.nlargest(n_genes, "effect").to_dict("records"),
            "down": down.nsmallest(-(-n_genes // 2), "effect").to_dict("records"),
            "n_up": len(up),
            "n_down": len(down),
        }

    def _gene_sets(self, topic: str) -> list[dict[str, Any]]:
        if (table := self.enrichment) is None:
            return []
        found = table[(table["topic"] == topic) & (table["qvalue"] <= self._fdr)]
        return found.groupby("component", sort=False).head(_N_GENE_SETS).to_dict("records")


def _noise_table(model: Any) -> pd.DataFrame:
    """NoisyTopic's values in the long form of the other models' tables."""
    tables = {
        "effect": model.get_loadings(),
        "mean": model.get_topic_means(),
        "dispersion": model.get_dispersions(),
    }
    genes = np.argsort(-tables["effect"].to_numpy().T, kind="stable").ravel()
    topics = np.arange(model.n_topics).repeat(len(model.genes))
    labels = {"topic": pd.Index(model.topics)[topics], "gene": model.genes[genes]}
    return pd.DataFrame(labels | {name: table.to_numpy()[genes, topics] for name, table in tables.items()})


def _warnings(summary: pd.Series, *, has_batches: bool) -> dict[str, str]:
    """From a row of `topic_summary`: each warning's label and its explanation."""
    if summary["status"] == "unused":
        return {"unused": "Hardly any cell is made mainly of this topic, so read its genes with care."}
    found = {}
    if summary["status"] == "duplicate":
        found["duplicate"] = (
            f"Its loadings are nearly those of {summary['nearest']} "
            f"(correlation {summary['similarity']:.2f}), so read the two as one."
        )
    covariates = {"depth": "depth", "unspliced_fraction": "unspliced share"}
    if has_batches:
        covariates[summary.index[-1]] = "batch"
    for column, label in covariates.items():
        if (explained := summary.get(column, 0) ** 2) >= _TECHNICAL_SHARE:
            found[f"follows {label}"] = (
                f"The cells' {label} explains {explained:.0%} of its variance, so it may be technical."
            )
    return found


def _top_groups(of_topic: pd.Series, of_group: pd.Series) -> list[dict[str, Any]]:
    return [
        {"name": name, "of_topic": share, "of_group": of_group[name]}
        for name, share in of_topic.nlargest(_N_GROUPS).items()
        if share >= 0.01
    ]
