"""What the page says of one topic, from its rows of the analyses' tables."""

from typing import Any

import pandas as pd

_N_GROUPS = 4
_N_GENE_SETS = 6
_N_CHANGES = 8
_WORTH_NAMING = 0.3  # of the topic's mean in its top group
_TECHNICAL_SHARE = 0.5


def warnings_of(summary: pd.Series, batch_column: str | None) -> dict[str, str]:
    """From a row of `topic_summary`: each warning's label and its explanation."""
    if summary["status"] == "unused":
        return {"unused": "Hardly any cell has a share of this topic, so read its genes with care."}
    found = {}
    if summary["status"] == "duplicate":
        found["duplicate"] = (
            f"Its loadings are nearly those of {summary['nearest']} "
            f"(correlation {summary['similarity']:.2f}), so read the two as one."
        )
    if summary.get("one_sample", False):
        found["one sample"] = (
            f"Sample {summary['top_sample']} holds {summary['top_sample_share']:.0%} of it, "
            "so it may not occur in others."
        )
    for column, label in {
        "depth": "depth",
        "unspliced_fraction": "unspliced share",
        batch_column: "batch",
    }.items():
        if (explained := summary.get(column, 0) ** 2) >= _TECHNICAL_SHARE:
            found[f"follows {label}"] = (
                f"The cells' {label} explains {explained:.0%} of its variance, so it may be technical."
            )
    return found


def top_groups(means: pd.Series, sizes: pd.Series) -> list[dict[str, Any]]:
    """The groups whose cells have most of the topic, however few those cells are."""
    held = means * sizes / (means @ sizes)
    return [
        {"name": name, "of_topic": held[name], "of_group": mean, "main": mean >= _WORTH_NAMING * means.max()}
        for name, mean in means.nlargest(_N_GROUPS).items()
        if mean > 0
    ]


def top_calls(calls: pd.DataFrame, n_genes: int) -> dict[str, Any]:
    """The strongest raised genes, and half as many lowered ones."""
    calls = calls.assign(gene=calls.get("symbol", calls["gene"]))
    up, down = calls[calls["effect"] > 0], calls[calls["effect"] < 0]
    if "kind" in calls:  # δ's table is in order, with the calls on few molecules last
        strongest = up.head(n_genes), down.head(-(-n_genes // 2))
    else:
        strongest = up.nlargest(n_genes, "effect"), down.nsmallest(-(-n_genes // 2), "effect")
    return {
        "up": strongest[0].to_dict("records"),
        "down": strongest[1].to_dict("records"),
        "n_up": len(up),
        "n_down": len(down),
    }


def top_gene_sets(enrichment: pd.DataFrame | None, topic: str, fdr: float) -> list[dict[str, Any]]:
    """The best significant sets of each component."""
    if enrichment is None:
        return []
    found = enrichment[(enrichment["topic"] == topic) & (enrichment["qvalue"] <= fdr)]
    return found.groupby("component", sort=False).head(_N_GENE_SETS).to_dict("records")


def top_changes(usage: pd.DataFrame | None, topic: str, fdr: float) -> dict[str, Any] | None:
    """The strongest significant differences between conditions, and how many go each way."""
    if usage is None:
        return None
    tested = usage[usage["topic"] == topic].dropna(subset="qvalue")
    found = tested[tested["qvalue"] <= fdr]
    return {
        "rows": found.nsmallest(_N_CHANGES, "pvalue").to_dict("records"),
        "n_up": (found["effect"] > 0).sum(),
        "n_down": (found["effect"] < 0).sum(),
        "n_tested": len(tested),
    }
