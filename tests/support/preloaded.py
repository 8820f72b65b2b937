"""What the fork server imports, so that its forks need not."""

import gc
import importlib

for _module in (
    "plimsoll_launcher.nodes.worker",
    "plimsoll_launcher.hub.text_config",
    "plimsoll_router.engine.main",
    "plimsoll_router.frontend.main",
    "plimsoll_shard.kernels.cpu.tuned",
    "plimsoll_shard.service",
    "tests.support.forking",
    "tests.support.ranks",
):
    importlib.import_module(_module)
# Otherwise each fork's first full collection would copy all of these pages.
gc.freeze()
