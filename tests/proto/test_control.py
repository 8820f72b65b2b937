"""A child whose launcher has gone, in the moment before the kernel kills it."""

import asyncio
import subprocess
from multiprocessing import Pipe

import pytest

from plimsoll_proto.control import Heartbeat, Ping, spawn_child
from plimsoll_proto.errors import SecondaryError
from plimsoll_proto.launcher_link import LauncherLink
from plimsoll_proto.logs import LogConfig
from tests.support.server import PATIENCE


@pytest.mark.parametrize("has_pinged", [False, True])
def test_a_shard_exits_without_a_traceback(has_pinged):
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    process, connection = spawn_child("shard 0", "plimsoll_shard", None, LogConfig(), **output)
    if has_pinged:
        connection.send(Ping(PATIENCE))
    connection.close()
    assert (process.communicate()[0], process.returncode) == (b"", 1)


@pytest.mark.parametrize("last_message", [None, Ping(PATIENCE)])
def test_an_event_loop_gets_an_error_that_needs_no_traceback(last_message):
    async def run():
        launcher, child = Pipe()
        link = asyncio.create_task(LauncherLink(child).run())
        launcher.send(Ping(PATIENCE))
        assert await asyncio.to_thread(launcher.recv) == Heartbeat()
        if last_message:
            launcher.send(last_message)
        launcher.close()
        with pytest.raises(SecondaryError, match="the connection to the launcher was lost"):
            await link

    asyncio.run(run())
