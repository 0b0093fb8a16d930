"""The output folder, in which earlier results stay whole until the new ones are."""

import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkdtemp

MODEL, ANNOTATED, WORKBOOK = "model", "annotated.h5ad", "genes.xlsx"
STRUCTURE, REPORT, ENRICHMENT = "structure.png", "report.html", "enrichment.csv"
ANNOTATED_MUDATA, FEATURES, USAGE = "annotated.h5mu", "features.csv", "conditions.csv"

MODEL_NAME = "model.pt"
_MODEL_FILE = f"{MODEL}/{MODEL_NAME}"


def gene_table_name(component: str) -> str:
    return f"genes_{component}.csv"


# Exact names, of every model: whatever else lies in the folder is the user's.
_RESULTS = (
    *(_MODEL_FILE, ANNOTATED, WORKBOOK, STRUCTURE, REPORT, ENRICHMENT, ANNOTATED_MUDATA, FEATURES, USAGE),
    *map(gene_table_name, ("beta", "rho", "delta")),
)


def check_folder(out: Path, *, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
    """Raise if writing the results would fail, or destroy something unasked."""
    for folder in (out, out / MODEL):
        if folder.exists() and not folder.is_dir():
            raise ValueError(f"{folder} is a file, and must be a folder. Choose another --out.")
    earlier = [out / name for name in _RESULTS if (out / name).exists()]
    for path in earlier:
        if path.is_dir() or any(source.exists() and source.samefile(path) for source in inputs):
            raise ValueError(f"A result would replace {path}, an input or a folder. Choose another --out.")
    if earlier and not overwrite:
        raise ValueError(
            f"{out} already holds {', '.join(str(path.relative_to(out)) for path in earlier)}. "
            "Choose another --out, or pass --overwrite to replace them."
        )


@contextmanager
def staged(out: Path, *, overwrite: bool) -> Iterator[Path]:
    """A folder to write in, whose files move to `out` at the end. After a failure it keeps a saved model."""
    out.mkdir(parents=True, exist_ok=True)
    stage = Path(mkdtemp(prefix="unfinished-", dir=out))
    try:
        yield stage
        check_folder(out, overwrite=overwrite)  # another run may have finished meanwhile
    except BaseException:
        if (stage / _MODEL_FILE).exists():
            print(f"The model trained so far is kept in {stage / MODEL}.", file=sys.stderr)
        else:
            shutil.rmtree(stage)
        raise
    (out / MODEL).mkdir(exist_ok=True)
    for name in _RESULTS:
        if not (stage / name).exists():
            (out / name).unlink(missing_ok=True)  # it would pass for a result of this run
    for path in [path for path in stage.rglob("*") if path.is_file()]:
        path.replace(out / path.relative_to(stage))
    shutil.rmtree(stage)
