"""How far this process's rank has got, which is what its launcher judges it by."""

import threading
from dataclasses import dataclass
from itertools import count
from multiprocessing.connection import Connection

from plimsoll_proto.control import BEAT_SECONDS, Ping, Pulse, fail
from plimsoll_proto.errors import StartError


@dataclass
class Progress:
    """The fields of a Pulse."""

    position: int = 0
    finished: int = 0
    is_waiting: bool = False


progress = Progress()


def answer_pings(launcher: Connection) -> None:
    """From now on. A shard that nobody watches could hang unseen, so it stops if the pings do."""

    def answer() -> None:
        while True:
            ping: Ping = launcher.recv()
            launcher.send(Pulse(**vars(progress)))
            beats = count(1)
            while not launcher.poll(BEAT_SECONDS):
                if next(beats) * BEAT_SECONDS > ping.patience:
                    fail(launcher, StartError(f"The launcher was silent for {ping.patience:g} s."))

    threading.Thread(target=answer, name="pulse", daemon=True).start()
