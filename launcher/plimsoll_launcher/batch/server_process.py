"""The launcher of a private server. It is a child of `plimsoll batch`, and reports to it."""

import mmap
import os
import select
from multiprocessing.connection import Connection

from plimsoll_launcher.nodes.placement import place
from plimsoll_launcher.progress.display import ProgressDisplay
from plimsoll_launcher.serve import run_node
from plimsoll_launcher.settings import Settings
from plimsoll_proto.control import Heartbeat, Listening, StartProgress, run_child
from plimsoll_proto.errors import StartError
from plimsoll_proto.logs import configure_logging


class _ForwardedDisplay(ProgressDisplay):
    def __init__(self, parent: Connection) -> None:
        super().__init__()
        self._parent = parent

    def update(self, progress: StartProgress | None) -> None:
        # After Ctrl-Z the parent reads nothing, and a full socket must not stop this process.
        if select.select([], [self._parent], [], 0)[1]:
            self._parent.send(Heartbeat(start=progress))


def main(start: tuple[Settings, int], parent: Connection) -> None:
    settings, reserved_bytes = start
    configure_logging("launcher", settings.logs)
    # Warmup measures this process and sizes the pool from what is left. So memory that is held
    # until then stays free for the parent, whether the limit is a flag, a cgroup or the machine.
    flags = mmap.MAP_PRIVATE | mmap.MAP_POPULATE
    with mmap.mmap(-1, reserved_bytes, flags) as reserve:

        def on_ready(url: str) -> None:
            reserve.close()
            parent.send(Listening(url))

        if failure := run_node(place(settings, os.environ), _ForwardedDisplay(parent), on_ready):
            raise StartError(failure)


if __name__ == "__main__":
    run_child(main)
