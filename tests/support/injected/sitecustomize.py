"""Runs in every process of a server that a test starts with `inject`."""

import importlib
import os
import sys

_module = importlib.import_module(f"tests.support.injected.{os.environ['INJECTED_MODULE']}")
for _process in ("shard", "router"):
    if any(a.startswith(f"plimsoll_{_process}") for a in sys.orig_argv) and hasattr(
        _module, f"patch_{_process}"
    ):
        getattr(_module, f"patch_{_process}")()
if "serve" in sys.orig_argv and hasattr(_module, "patch_launcher"):
    _module.patch_launcher()
