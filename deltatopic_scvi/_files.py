"""Torch's files, for checkpoints and saved models: replaced only when complete, and read without trust."""

import io
import os
import pickle
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary name to write to, which takes `path`'s place only once it is complete and on disk."""
    partial = path.with_name(f".{uuid.uuid4().hex}-{path.name}")
    try:
        yield partial
        commit(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def commit(partial: Path, path: Path) -> None:
    """Put a finished file in `path`'s place, so that even a power cut leaves one of the two whole."""
    with partial.open("rb+") as file:
        os.fsync(file.fileno())
    partial.replace(path)


def load_tensors(path: Path, cure: str) -> Any:
    """What `torch.save` wrote, on the CPU, if it is intact and holds only tensors and plain values."""
    with path.open("rb") as file:
        try:
            return torch.load(_verified(file, path.stat().st_size), map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise ValueError(
                f"{path} holds more than tensors and plain values, and loading it could run code, so it is "
                f"refused. {cure}"
            ) from error
        except MemoryError:
            raise
        except Exception as error:  # a damaged header makes zipfile and torch raise almost anything
            raise ValueError(f"{path} is truncated or damaged, or not a model file. {cure}") from error


def _verified(file: io.BufferedReader, n_bytes: int) -> io.BytesIO:
    """A new archive of the entries, each of which has passed its checksum.

    Torch ignores the checksums, and acts on header fields that they don't cover.
    """
    copy = io.BytesIO()
    with zipfile.ZipFile(file) as source, zipfile.ZipFile(copy, "w") as target:
        if sum(entry.file_size for entry in source.infolist()) > n_bytes:
            raise zipfile.BadZipFile("Torch doesn't compress, so the entries can't be larger than the file.")
        for entry in source.infolist():
            target.writestr(entry.filename, source.read(entry))
    copy.seek(0)
    return copy
