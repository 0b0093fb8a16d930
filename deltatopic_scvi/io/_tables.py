"""Text tables of counts, as GEO, featureCounts and htseq have them, read a block of lines at a time."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata.utils import make_index_unique
from scipy import sparse

from .._checks import some
from ._builder import CHUNK_VALUES, CountsBuilder
from ._features import FEATURE_TYPES, GENE_EXPRESSION, Modalities, from_features
from ._files import open_text, option
from ._limits import MAX_CELLS, MAX_GENES, check_limit
from ._naming import CELL_LABELS, ID_LABELS, SYMBOL_LABELS, are_row_numbers, find_column, gene_likeness, plain

GenesIn = Literal["auto", "rows", "columns"]

_HEAD_LINES = 40
_SEPARATORS = ("\t", ";", ",", "|", " ")  # a table's own comes before those that its fields may hold
_BLANK = "".join(_SEPARATORS) + '"\n'
_MISSING = {"", "na", "nan", "n/a", "null", "-", "#n/a"}
# Columns of numbers that aren't counts.
_ANNOTATIONS = {
    *("chr", "chrom", "chromosome", "seqnames", "start", "end", "strand", "length", "genelength", "width"),
    *("entrez", "entrezid", "entrezgeneid", "geneid", "cluster", "clusters", "seuratclusters", "batch"),
}
# Reads of no gene, from htseq (without the underscores before 0.5.4) and STAR, and a spreadsheet's sums.
_TALLY = re.compile(
    r"__\w+|no_feature|ambiguous|too_low_aQual|not_aligned|alignment_not_unique"
    r"|N_(unmapped|multimapping|noFeature|ambiguous)|(?i:(grand )?total|sum)"
)
_SPIKE_IN = re.compile(r"ERCC[-_.]\d{5}")


@dataclass
class _Layout:
    """What the first lines say about a table."""

    separator: str
    header: list[str]
    text_columns: list[int]
    notes: list[list[str]] = field(default_factory=list)
    """Rows of text under the header, such as each cell's type."""

    @property
    def count_columns(self) -> np.ndarray:
        return np.setdiff1d(np.arange(len(self.header)), self.text_columns)


def read_table_of_counts(path: Path, *, genes_in: GenesIn, by_symbol: bool) -> Modalities:
    """The counts, with the table's other columns and rows as annotations."""
    with open_text(path) as text:
        lines = (line for line in text if line.strip(_BLANK) and not line.startswith(("!", "##", "# ")))
        head = list(islice(lines, _HEAD_LINES))
        layout, n_above = _find_layout(head, path)
        counts, rows = _read_body(chain(head[n_above:], lines), layout, path)
    _refuse_points_between_thousands(counts.data, path)
    places = layout.count_columns
    notes = {note[0] or "note": np.array(note)[places] for note in layout.notes}
    columns = pd.DataFrame({"name": np.array(layout.header)[places], **notes})
    if genes_in == "auto":
        genes_in = _find_genes(rows, columns, path)
    features, cells = (rows, columns) if genes_in == "rows" else (columns, rows)
    counts = counts.T.tocsr() if genes_in == "rows" else counts
    check_limit(path, len(features), MAX_GENES, "genes")

    names = pd.Index(cells.iloc[:, 0]).rename(None)
    if (labelled := find_column(cells, CELL_LABELS)) is not None and not names.is_unique:
        names = labelled
    obs = cells.iloc[:, 1:].set_axis(make_index_unique(names))
    is_tally = features.iloc[:, 0].str.fullmatch(_TALLY.pattern).to_numpy(bool)
    for place in np.flatnonzero(is_tally):
        obs[features.iloc[place, 0]] = counts[:, [place]].toarray().ravel()
    if is_tally.any():
        counts, features = counts[:, ~is_tally], features[~is_tally]
    if (is_total := names.str.fullmatch(_TALLY.pattern)).any():
        counts, obs = counts[~is_total], obs[~is_total]
    if (is_spike := features.iloc[:, 0].str.match(_SPIKE_IN.pattern)).any():
        features = features.assign(**{FEATURE_TYPES: np.where(is_spike, "Spike-in", GENE_EXPRESSION)})
    return from_features(counts, obs, features, by_symbol=by_symbol)


def _fields(line: str, separator: str) -> list[str]:
    line = line.strip() if separator == " " else line
    return [text.strip() for text in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _is_number(text: str) -> bool:
    try:
        return bool(np.isfinite(float(text)))
    except ValueError:
        return False


def _is_text(text: str) -> bool:
    """Neither a number, however it is spelled, nor a missing one."""
    return not (_is_number(re.sub(r"[,\s']", "", text)) or text.lower() in _MISSING)


def _are_names(label: str, values: tuple[str, ...]) -> bool:
    """Whether a first column names the rows. Numbers do, such as Entrez ids, unless they repeat as counts do."""
    return not label or not all(map(_is_number, values)) or len(set(values)) == len(values)


def _find_separator(head: list[str], path: Path) -> str:
    last = [re.sub(r'"[^"]*"', "x", line).strip("\n ") for line in head[len(head) // 2 :]]
    for separator in _SEPARATORS:
        if 2 * sum(separator in line for line in last) > len(last):
            return separator
    raise ValueError(
        f"{path} is not a table of counts, which has names in its first row and column, and tabs or commas "
        "between its numbers."
    )


def _find_layout(head: list[str], path: Path) -> tuple[_Layout, int]:
    """The layout, and how many of the lines lie above the counts."""
    separator = _find_separator(head, path)
    rows = [_fields(line, separator) for line in head]
    body = rows[len(rows) // 2 :]
    width = int(np.bincount([len(row) for row in body]).argmax())
    check_limit(path, width, MAX_CELLS, "columns")
    body = [row for row in body if len(row) == width]
    filled = [place for place in range(width) if any(row[place] for row in body)]
    # A title has fewer fields, or empty ones. R's header lacks the first.
    top = next(
        (n for n, row in enumerate(rows) if len(row) <= width and sum(map(bool, row)) >= len(filled) - 1), 0
    )
    header = [""] * (width - len(rows[top])) + rows[top]
    body = [row for row in body if row is not rows[top]] or body
    text_columns = [
        place
        for place, values in enumerate(zip(*body, strict=True))
        if (place == filled[0] and _are_names(header[place], values))
        or plain(header[place]) in _ANNOTATIONS
        or not (header[place] or any(values))
        or (not _is_number(values[-1]) and 2 * sum(map(_is_text, values)) > len(values))
    ]
    layout = _Layout(separator, header, text_columns)
    places = layout.count_columns
    if not len(places):
        raise ValueError(f"{path} is not a table of counts: none of its columns holds numbers.")
    if not set(text_columns) & set(filled):
        raise ValueError(f"{path} is not a table of counts: none of its columns names the rows.")

    labels, corner = [header[place] for place in places], plain(header[filled[0]])
    has_label = corner in ("", "id", "name", *ID_LABELS, *SYMBOL_LABELS, *CELL_LABELS)
    if not has_label and all(map(_is_number, labels)) and not (len(labels) > 2 and are_row_numbers(labels)):
        return _without_header(layout, path), top
    for row in rows[top + 1 :]:
        if len(row) != width or 2 * sum(_is_text(row[place]) for place in places) <= len(places):
            break
        layout.notes.append(row)
    return layout, top + 1 + len(layout.notes)


def _without_header(layout: _Layout, path: Path) -> _Layout:
    """Names for the columns of a table such as htseq's, which has genes in its rows and no header."""
    if layout.header[0] == "N_unmapped":
        raise ValueError(
            f"{path} has STAR's counts for three kinds of strandedness. Keep the gene column and the one that "
            "fits your library, under a header."
        )
    header = ["gene" if place == layout.text_columns[0] else "" for place in range(len(layout.header))]
    for number, place in enumerate(layout.count_columns, 1):
        header[place] = f"cell_{number}"
    return _Layout(layout.separator, header, layout.text_columns)


def _blocks(lines: Iterable[str], size: int) -> Iterator[list[str]]:
    lines = iter(lines)
    return iter(lambda: list(islice(lines, size)), [])


def _read_body(lines: Iterable[str], layout: _Layout, path: Path) -> tuple[sparse.csr_matrix, pd.DataFrame]:
    """The numbers as the table has them, and its columns of text."""
    texts: dict[int, list[str]] = {place: [] for place in layout.text_columns}
    keepers: Any = {
        place: lambda text, kept=kept: kept.append(text.strip()) or 0 for place, kept in texts.items()
    }
    places, builder, n_rows = layout.count_columns, CountsBuilder(), 0
    delimiter = None if layout.separator == " " else layout.separator
    for block in _blocks(lines, max(1, CHUNK_VALUES // len(layout.header))):
        try:
            values = np.loadtxt(
                block, "f4", None, delimiter, keepers, ndmin=2, quotechar='"', encoding="utf-8"
            )
        except ValueError as error:
            raise _fault_in(block, layout, path) from error
        if values.shape != (len(block), len(layout.header)) or not np.isfinite(values).all():
            raise _fault_in(block, layout, path)
        values = values[:, places]
        rows, columns = np.nonzero(values)
        builder.add(n_rows + rows, columns, values[rows, columns])
        n_rows += len(block)
        check_limit(path, n_rows, MAX_CELLS, "rows")
    if not n_rows:
        raise ValueError(f"{path} has a header, but no counts under it.")
    kept = [place for place in texts if any(texts[place])]
    if len(kept) > 1 and are_row_numbers(texts[kept[0]]):
        kept = kept[1:]
    labels = make_index_unique(pd.Index([layout.header[place] or "name" for place in kept]))
    table = pd.DataFrame({label: texts[place] for label, place in zip(labels, kept, strict=True)})
    for label in labels[1:]:
        if plain(label) in _ANNOTATIONS and table[label].str.fullmatch(r"\d{1,15}").all():
            table[label] = table[label].astype(np.int64)
    return builder.build((n_rows, len(places))), table


def _fault_in(block: list[str], layout: _Layout, path: Path) -> ValueError:
    """The error that names the first row that is not all counts."""
    for row in (_fields(line, layout.separator) for line in block):
        if len(row) != len(layout.header):
            return ValueError(
                f"Row {row[0][:60]!r} of {path} has {len(row):,} fields, and the others {len(layout.header):,}. "
                "If the file is cut short, copy it again; if the row holds no counts, remove it."
            )
        for place in layout.count_columns:
            if not _is_number(row[place]):
                return ValueError(
                    f"{path} has {row[place]!r} in row {row[0]!r}, column {layout.header[place]!r}, where a "
                    "count should be. Write plain numbers, with 0 where nothing was counted."
                )
    return ValueError(f"{path} has a stray quote or sign in the rows from {block[0][:40]!r}. Remove it.")


def _refuse_points_between_thousands(values: np.ndarray, path: Path) -> None:
    """Whole counts up to 999, and a few above 1 with three decimals, are how some spreadsheets write 1234."""
    fractions = values[values % 1 != 0].astype(float)
    if not 0 < len(fractions) < len(values) / 2 or fractions.min() < 1 or values.max() >= 1000:
        return
    thousandths = np.round(fractions * 1000)
    if np.allclose(fractions * 1000, thousandths, rtol=1e-7, atol=0) and (thousandths % 10).any():
        raise ValueError(
            f"{path} has {fractions[0]:.3f} among whole counts, which may mean {thousandths[0]:.0f}. Save it without "
            "points between the thousands, or round it."
        )


def _find_genes(rows: pd.DataFrame, columns: pd.DataFrame, path: Path) -> GenesIn:
    """By the names, and only then by the label in the corner, which stays when a table is turned."""
    row_names, column_names = pd.Index(rows.iloc[:, 0]), pd.Index(columns.iloc[:, 0])
    evidence = gene_likeness(row_names) - gene_likeness(column_names)
    if evidence == 0:
        labels = set(map(plain, rows.columns))
        evidence = bool(labels & {*ID_LABELS, *SYMBOL_LABELS}) - bool(labels & set(CELL_LABELS))
    if evidence == 0:
        raise ValueError(
            f"The names in {path} don't show whether its genes are the rows ({some(row_names, 3)}) or the columns "
            f"({some(column_names, 3)}). Pass {option('genes_in', 'rows')} or {option('genes_in', 'columns')}."
        )
    return "rows" if evidence > 0 else "columns"
