"""Numba's compiled code, kept between runs in a cache that can never stop one or make it wrong."""

import hashlib
import inspect
import pickle
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, serialize

OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True}

_KERNELS = Path(__file__).with_name("kernels")
_DIGEST_BYTES = hashlib.sha256().digest_size


def compiled(function: Callable[..., Any], *, defined_by: Callable[..., Any] | None = None) -> Any:
    """Compile on first use, to run without the GIL. A wrapper is cached as the function `defined_by`."""
    dispatcher: Any = numba.njit(function, nogil=True, **OPTIONS)
    # Without a writable folder, or without source files, every run compiles.
    with suppress(RuntimeError, OSError):
        dispatcher._cache = _Cache(defined_by or function)
    return dispatcher


def numba_thread_limit() -> int:
    """`numba.get_num_threads()`, without loading a threading layer to find out."""
    try:
        numba.threading_layer()
    except ValueError:  # none is loaded, so nobody has called `set_num_threads`
        return numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
    return numba.get_num_threads()


class _Cache(caching.FunctionCache):
    """Numba's choice of folder and its format for code, with our files."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        stem = Path(self.cache_path, self._impl.filename_base)
        self._cache_file = _Files(stem, _source_digest(Path(inspect.getfile(function))))

    def _index_key(self, signature: Any, codegen: Any) -> str:
        return repr((signature, codegen.magic_tuple()))

    def save_overload(self, signature: Any, code: Any) -> None:
        """A full disk costs the next run a compilation, and this one nothing."""
        with suppress(OSError):
            super().save_overload(signature, code)


class _Files:
    """One file for each signature and CPU, used only if it is whole and was made from today's source.

    Numba's own files have no checksum, notice edits to one source file only, and share an index over which
    different machines race.
    """

    def __init__(self, stem: Path, source_digest: bytes) -> None:
        self._stem, self._source_digest = stem, source_digest

    def load(self, key: str) -> Any:
        try:
            content = self._path(key).read_bytes()
        except OSError:
            return None
        seal, code = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
        return pickle.loads(code) if seal == self._seal(code) else None

    def save(self, key: str, data: Any) -> None:
        code, path = serialize.dumps(data), self._path(key)
        partial = path.with_name(uuid.uuid4().hex)
        try:
            partial.write_bytes(self._seal(code) + code)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def _path(self, key: str) -> Path:
        return Path(f"{self._stem}.{hashlib.sha256(key.encode()).hexdigest()[:16]}.nbc")

    def _seal(self, code: bytes) -> bytes:
        return hashlib.sha256(self._source_digest + code).digest()


@cache
def _source_digest(file: Path) -> bytes:
    """Covers all that compiled code can call into: its own file, every kernel, and numba."""
    digest = hashlib.sha256(numba.__version__.encode())
    for path in [file, Path(__file__), *sorted(_KERNELS.glob("*.py"))]:
        digest.update(path.read_bytes())
    return digest.digest()
