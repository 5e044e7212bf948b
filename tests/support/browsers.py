"""Chromium, and a JupyterLab on loopback for it to open."""

import os
import shutil
import sys
from contextlib import contextmanager

import pytest

from support.servers import free_port, running

_QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1",
]


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=_QUIET)


@contextmanager
def jupyterlab(folder):
    """It yields a function from a notebook's name to its URL. It trusts no notebook, having signed none."""
    pytest.importorskip("jupyterlab")
    port, token = free_port(), os.urandom(16).hex()
    options = [
        *("--allow-root", "--no-browser", "--ip=127.0.0.1", f"--port={port}", "--ServerApp.port_retries=0"),
        *(f"--IdentityProvider.token={token}", "--LabApp.news_url=", "--LabApp.extension_manager=readonly"),
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    env = {f"JUPYTER_{kind}_DIR": str(folder / kind) for kind in ("CONFIG", "DATA", "RUNTIME")}
    with running([sys.executable, "-m", "jupyterlab", f"--ServerApp.root_dir={folder}", *options], port, env):
        yield lambda name: f"http://127.0.0.1:{port}/lab/tree/{name}?token={token}&reset"
