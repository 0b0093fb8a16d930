"""Real data and the yardstick, which lie in a `shared` folder beside the checkout."""

import importlib.util
import sys
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"


def shared_path(name):
    """A file or folder under `shared`; the calling test skips where it is absent."""
    path = SHARED / name
    if not path.exists():
        pytest.skip(f"needs shared/{name} beside the checkout")
    return path


def load_shared(name):
    """One of the folder's scripts, as a module."""
    spec = importlib.util.spec_from_file_location(name, shared_path(f"{name}.py"))
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
