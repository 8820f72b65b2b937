"""`plimsoll serve`."""

import asyncio
import logging
import os
import tempfile
from pathlib import Path

from plimsoll_launcher.nodes.leader import Leader
from plimsoll_launcher.placement import Placement, place
from plimsoll_launcher.settings import Settings

log = logging.getLogger(__name__)

# A Unix socket's path must be shorter than 108 bytes.
_LONGEST_TEMPORARY_FOLDER = 64


def serve(settings: Settings) -> int:
    """Run until told to stop or until something fails. Return the exit status."""
    placement = place(settings, os.environ)
    parent = None if len(tempfile.gettempdir()) <= _LONGEST_TEMPORARY_FOLDER else "/tmp"
    with tempfile.TemporaryDirectory(prefix="plimsoll-", dir=parent) as private_folder:
        failure = asyncio.run(_run_node(placement, Path(private_folder)))
    if failure is None:
        return 0
    log.error(failure)  # once all the others have fallen silent, so that it is the last line
    return 1


async def _run_node(placement: Placement, private_folder: Path) -> str | None:
    if placement.settings.node_index == 0:
        return await Leader(placement, private_folder).run()
    # Imported here, so that a leader does not carry a second HTTP server.
    from plimsoll_launcher.nodes.worker import Worker

    return await Worker(placement, private_folder).run()
