"""Importing a library that ckptio does not install."""

from importlib import import_module
from typing import Any

from ckptio._core.errors import UnsupportedError


def library(module: str, purpose: str, requirement: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise UnsupportedError(f"{purpose} needs {module}: run pip install {requirement} ({error})") from None
