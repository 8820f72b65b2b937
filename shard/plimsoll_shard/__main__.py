import gc
from multiprocessing.connection import Connection

from plimsoll_proto.control import run_child
from plimsoll_shard.config import ShardConfig
from plimsoll_shard.progress import answer_pings


def _main(config: ShardConfig, launcher: Connection) -> None:
    answer_pings(launcher)
    # Collections would add a sixth to the time of the imports, and free only 1 MiB.
    gc.disable()
    # Only now, since torch takes seconds to load, in which the launcher might die.
    from plimsoll_shard.service import serve

    gc.freeze()
    gc.enable()
    serve(config, launcher)


run_child(_main)
