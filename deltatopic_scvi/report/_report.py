"""One offline page about a trained model."""

from base64 import b64encode
from collections.abc import Sequence
from textwrap import shorten
from typing import Any

import jinja2
import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.colors import to_hex

from .. import __version__, _keys, pl, tl
from .._checks import require_column
from .._inputs import (
    EXPRESSION,
    MAX_GROUPS,
    Study,
    as_groups,
    as_proportions,
    counted_groups,
    embedding_key,
    gene_symbols_of,
    stored_components,
    stored_table,
)
from ..stats import DUPLICATE_CORRELATION
from . import _topics
from ._figures import DPI, convergence, png

_SET_SIZES = (15, 500)  # smaller sets are marker lists, which only name the topics
_MOST_PANELS = 32
_MOST_CONDITIONS = 8  # with more, a panel of samples gets too wide
_DRIVERS = 5
_LABEL_LETTERS = 24
_NO_SHARE = 1e-6


def check_options(
    adata: AnnData,
    groupby: str | None,
    gene_symbols: str | None,
    gene_sets: tl.GeneSets | None = None,
    *,
    condition_key: str | None = None,
    sample_key: str | None = None,
    covariates: str | Sequence[str] = (),
    reference: Any = None,
) -> None:
    """Raise now, before any training, what a report would raise about these options."""
    if groupby is not None and (n := len(as_groups(groupby, adata, adata.obs_names).categories)) > MAX_GROUPS:
        raise ValueError(f"`obs[{groupby!r}]` has {n} groups, and {MAX_GROUPS} fit. Choose a coarser label.")
    symbols = gene_symbols_of(adata, gene_symbols)
    if gene_sets is not None:
        tl.gene_set_sizes(gene_sets, [symbols.get(gene, gene) for gene in adata.var_names])
    if sample_key is not None:
        require_column(adata.obs, sample_key, "obs")
    _study(adata, condition_key, sample_key, covariates, reference)


def _study(
    adata: AnnData,
    condition_key: str | None,
    sample_key: str | None,
    covariates: str | Sequence[str],
    reference: Any,
) -> Study | None:
    if condition_key is None:
        if len(covariates) or reference is not None:
            raise ValueError("`covariates` and `reference` apply only with a `condition_key`.")
        return None
    if sample_key is None:
        raise ValueError("A `condition_key` needs a `sample_key`, since samples are the replicates.")
    study = Study(adata.obs, condition_key, sample_key, covariates, reference)
    study.require_answerable()
    return study


def settings_of(model: Any) -> dict[str, Any]:
    """The arguments that a model and its `setup_anndata` were given."""
    settings = model.init_params_["non_kwargs"] | model.registry["setup_args"]
    return {
        name: value if np.isscalar(value) or isinstance(value, list | tuple) else "a table"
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
        gene_sets: tl.GeneSets | None = None,
        gene_symbols: str | None = None,
        fdr: float = 0.05,
        condition_key: str | None = None,
        sample_key: str | None = None,
        covariates: str | Sequence[str] = (),
        reference: Any = None,
    ) -> None:
        self._model, self._adata, self._groupby, self._fdr = model, adata, groupby, fdr
        self._sample_key, self._study = (
            sample_key,
            _study(adata, condition_key, sample_key, covariates, reference),
        )
        self._symbols = symbols = gene_symbols_of(adata, gene_symbols)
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
        self.feature_tables: dict[str, pd.DataFrame] = {
            name: model.get_gene_table(fdr=fdr, modality=name) for name in model.modalities[1:]
        }
        """For each further modality, the discoveries."""
        self._names = tl.suggest_names(adata, gene_sets, gene_symbols=gene_symbols)
        self.enrichment = None if gene_sets is None else self._enrichment(gene_sets, symbols)
        """The table of `tl.gsea` for each component, or None without sets that are large enough to test."""
        self.usage = None
        """The table of `tl.differential_usage`, or None without a condition."""
        if condition_key is not None and sample_key is not None:
            self.usage = tl.differential_usage(
                adata,
                condition_key,
                sample_key=sample_key,
                covariates=covariates,
                groupby=self._cell_types(),
                reference=reference,
            )
        self.transitions = self._transitions()
        """The table of `tl.topic_transitions`, or None without spliced and unspliced counts."""
        self.structure_png = png(pl.structure(adata, groupby=groupby))

    def _transitions(self) -> pd.DataFrame | None:
        if "delta" not in self._loadings:
            return None
        spliced, unspliced = self._model.count_layers
        try:
            return tl.topic_transitions(self._adata, spliced_layer=spliced, unspliced_layer=unspliced)
        except ValueError:  # new data may lack a layer
            return None

    def _suggestion(self, topic: str) -> str | None:
        """The suggested name of a topic that has only its number."""
        is_numbered = topic in _keys.topic_names(len(self._names))
        return self._names[topic] if is_numbered and self._names[topic] != topic else None

    def _label(self, topic: str) -> str:
        """For pictures, which a reader would otherwise have to look up in the table."""
        suggestion = self._suggestion(topic)
        return (
            topic
            if suggestion is None
            else f"{topic}\n{shorten(suggestion, _LABEL_LETTERS, placeholder=' …')}"
        )

    def _embedding(self, basis: str, topics: list[str] | None) -> bytes:
        panels = pl.embedding(self._adata, basis, topics=topics)
        for panel, topic in zip(panels, topics or (), strict=False):
            if suggestion := self._label(topic).removeprefix(topic):
                panel.set_title(topic + suggestion, fontsize=9, parse_math=False)
        return png(panels)

    def _flows(self) -> dict[str, Any] | None:
        if self.transitions is None:
            return None
        edges = self.transitions[self.transitions["qvalue"] <= self._fdr]
        rows = edges.to_dict("records")
        for row in rows:
            for column in ("rising", "falling"):
                row[column] = [self._symbols.get(gene, gene) for gene in row[column].split(";")[:_DRIVERS]]
        colors = pl.topic_colors(self._model.topics, palette=self._adata)
        palette = {self._label(topic): color for topic, color in colors.items()}
        edges = edges.assign(**{end: edges[end].map(self._label) for end in ("source", "target")})
        graph = png(pl.topic_transitions(edges, fdr=self._fdr, palette=palette)) if rows else None
        return {"rows": rows, "graph": graph}

    def _cell_types(self) -> str | None:
        """`groupby`, unless it describes whole samples, as the sample or the condition do."""
        if self._groupby is None or self._study is None:
            return self._groupby
        by_replicate = self._adata.obs[self._groupby].groupby(self._study.replicate).nunique()
        return self._groupby if (by_replicate.drop(-1, errors="ignore") > 1).any() else None

    def _enrichment(self, gene_sets: tl.GeneSets, symbols: dict[str, str]) -> pd.DataFrame | None:
        if (
            not tl.gene_set_sizes(gene_sets, next(iter(self._loadings.values())).index)
            .between(*_SET_SIZES)
            .any()
        ):
            return None
        expression = self._adata.var.get(EXPRESSION)
        expression = None if expression is None else expression.rename(symbols)
        results = {
            name: tl.gsea(table, gene_sets, expression=expression) for name, table in self._loadings.items()
        }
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
        # A PNG's width in pixels follows its signature and the header's length and name.
        environment.filters["inches"] = lambda picture: int.from_bytes(picture[16:20]) / DPI
        model, adata, topics = self._model, self._adata, self._topics(n_genes)
        in_use = [topic["name"] for topic in topics if topic["kind"]][:_MOST_PANELS] or None
        basis = embedding_key(adata, None)
        return environment.get_template("report.html.jinja").render(
            title=title or f"{type(model).__name__} topics",
            model=type(model).__name__,
            version=__version__,
            shape=(adata.n_obs, len(model.genes)),
            modalities={name: len(model.registration.features(name)) for name in self.feature_tables},
            n_without_counts=adata.n_obs - len(as_proportions(adata)),
            n_empty=len(self._names) - len(topics),
            settings=settings_of(model),
            convergence=convergence(model.history or {}),
            structure=self.structure_png,
            basis=basis,
            embedding=basis and self._embedding(basis, in_use),
            conditions=self._conditions(in_use),
            flows=self._flows(),
            groupby=self._groupby,
            components=list(self._loadings),
            has_calls=self._has_calls,
            has_gene_sets=self.enrichment is not None,
            fdr=self._fdr,
            topics=topics,
        )

    def _conditions(self, topics: list[str] | None) -> dict[str, Any] | None:
        if (study := self._study) is None or self.usage is None:
            return None
        adata, key, samples = self._adata, study.condition_key, None
        if study.is_numeric:
            samples = png(pl.usage_over_time(adata, key, sample_key=study.sample_key, topics=topics))
        elif len(study.contrasts) < _MOST_CONDITIONS:
            samples = png(
                pl.usage_by_sample(
                    adata, key, sample_key=study.sample_key, pair_key=study.pair_key(), topics=topics
                )
            )
        fits = len(study.contrasts) * self.usage["group"].nunique() <= MAX_GROUPS
        effects = (
            png(pl.differential_usage(self.usage, fdr=self._fdr, topics=topics, palette=adata))
            if fits
            else None
        )
        return {"study": study, "groupby": self._cell_types(), "samples": samples, "effects": effects}

    def _topics(self, n_genes: int) -> list[dict[str, Any]]:
        """What the page says of each topic that isn't empty: those in use first, and the largest first."""
        adata, theta = self._adata, as_proportions(self._adata)
        arguments = self._model.registry["setup_args"]
        batch_keys = [key for key in [arguments["batch_key"]] if key is not None]
        layers = [key for key in self._model.count_layers if key is None or key in adata.layers]
        summary = tl.topic_summary(
            adata, batch_keys, groupby=self._cell_types(), sample_key=self._sample_key, layers=layers
        )
        for name in self.feature_tables:  # topics with the same genes may differ in proteins or peaks
            repeats = summary[summary["status"] == "duplicate"]
            loadings = self._model.get_loadings(modality=name)
            alike = loadings[repeats.index].corrwith(
                loadings[repeats["nearest"]].set_axis(repeats.index, axis=1)
            )
            summary.loc[alike.index[alike < DUPLICATE_CORRELATION], "status"] = "used"
        summary = summary[theta.max() > _NO_SHARE].sort_values("mean_proportion", ascending=False)
        summary = summary.sort_values("kind", key=pd.isna, kind="stable")
        colors = pl.topic_colors(theta.columns, palette=adata)
        if self._groupby is not None:
            means, sizes = (
                tl.topics_by_group(adata, self._groupby),
                counted_groups(self._groupby, adata).value_counts(),
            )
        return [
            {
                "name": topic,
                "suggestion": self._suggestion(topic),
                "kind": None if pd.isna(row["kind"]) else row["kind"],
                "is_program": row["program"],
                "color": to_hex(colors[topic]),
                "share": row["mean_proportion"],
                "n_cells": row["n_cells"],
                "warnings": _topics.warnings_of(row, summary.columns[-1] if batch_keys else None),
                "groups": [] if self._groupby is None else _topics.top_groups(means[topic], sizes),
                "genes": {
                    name: _topics.top_calls(table[table["topic"] == topic], n_genes)
                    for name, table in self.gene_tables.items()
                },
                "features": {
                    name: _topics.top_calls(table[table["topic"] == topic], n_genes)
                    for name, table in self.feature_tables.items()
                },
                "gene_sets": _topics.top_gene_sets(self.enrichment, topic, self._fdr),
                "changes": _topics.top_changes(self.usage, topic, self._fdr),
            }
            for topic, row in summary.iterrows()
        ]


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
