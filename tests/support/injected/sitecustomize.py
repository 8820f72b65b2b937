"""Runs in every process of a server that a test starts with `inject`."""

import importlib
import os
import sys

_module = importlib.import_module(f"tests.support.injected.{os.environ['INJECTED_MODULE']}")
for _argument, _role in (
    ("serve", "launcher"),
    ("plimsoll_router.frontend", "frontend"),
    ("plimsoll_router.engine", "router"),
    ("plimsoll_shard", "shard"),
):
    if _argument in sys.orig_argv and hasattr(_module, f"patch_{_role}"):
        getattr(_module, f"patch_{_role}")()
