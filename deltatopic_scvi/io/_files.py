"""Opening files, so that whatever goes wrong in one gets its name."""

import gzip
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

CONVERT_FIRST = "Convert it once, with read_counts(path).write_h5ad('counts.h5ad'), and read that file."


def option(name: str, value: str) -> str:
    """An option of `read_counts` for a message, which users of Python and of the command both read."""
    return f"{name}={value!r} (--{name.replace('_', '-')} {value})"


@contextmanager
def naming(path: Path, cure: str = "It may be damaged: copy it again.") -> Iterator[None]:
    """Give errors the file's name. Parsers raise almost any kind of error on a damaged file."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise ValueError(f"Cannot read {path}: it holds text that is not UTF-8. Save it as UTF-8.") from error
    except (MemoryError, PermissionError, BlockingIOError, ImportError, Warning):
        raise
    except Exception as error:
        if isinstance(error, ValueError | FileNotFoundError) and str(path) in str(error):
            raise
        raise ValueError(f"Cannot read {path}: {str(error).strip().rstrip('.')}. {cure}") from error


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Open a plain or gzipped file."""
    with naming(path), gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as stream:
        yield cast("IO[bytes]", stream)


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Open a plain or gzipped text file."""
    with open_bytes(path) as stream, io.TextIOWrapper(stream, encoding="utf-8-sig") as text:
        yield text


def extension(path: Path) -> str:
    """The file's kind, such as `.mtx`, whether gzipped or not."""
    return Path(path.name.lower().removesuffix(".gz")).suffix
