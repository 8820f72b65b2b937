"""What `plimsoll batch` does once its flags are read: signals, the summary and the exit status."""

import asyncio
import logging
import signal
import sys
from contextlib import suppress

import uvloop

from plimsoll_launcher.batch import BatchError, StoppedError
from plimsoll_launcher.batch.progress import BatchDisplay
from plimsoll_launcher.batch.run import Job, Run
from plimsoll_launcher.batch.tally import Tally
from plimsoll_launcher.bench.target import Target
from plimsoll_launcher.progress.display import show_progress
from plimsoll_launcher.settings import Settings
from plimsoll_launcher.supervisor.processes import Supervisor
from plimsoll_proto.control import Failed
from plimsoll_proto.logs import LogConfig, configure_logging, flush_log

log = logging.getLogger(__name__)

_HAS_ERRORS, _REFUSED, _STOPPED = 1, 2, 3
_Ending = BatchError | StoppedError | signal.Signals | None


def run_batch(job: Job, server: Target | Settings, warnings: list[str]) -> int:
    """Returns the exit status."""
    logs = server.logs if isinstance(server, Settings) else LogConfig()
    configure_logging("batch", logs)
    for warning in warnings:
        log.warning(warning)
    tally = Tally()
    display = BatchDisplay(tally)
    with show_progress(logs, display):
        ending = uvloop.run(_supervise(job, server, logs, tally, display))
    flush_log()
    if ending is None or tally.began is not None:
        print(tally.summary(job.output), flush=True)
    match ending:
        case None:
            return _HAS_ERRORS if tally.failed else 0
        case BatchError():
            message, status = f"Error: {ending}", _REFUSED
        case StoppedError():
            message, status = f"Error: {ending}\nThe same command resumes the run.", _STOPPED
        case _:
            message, status = f"Stopped on {ending.name}. The same command resumes.", 128 + ending
    print(message, file=sys.stderr)
    return status


async def _supervise(
    job: Job, server: Target | Settings, logs: LogConfig, tally: Tally, display: BatchDisplay
) -> _Ending:
    """Run until the work ends, a signal arrives or the private server fails."""
    ending: asyncio.Future[_Ending] = asyncio.get_running_loop().create_future()

    def end(cause: _Ending) -> None:
        if not ending.done():
            ending.set_result(cause)

    def on_server_failure(_: str, failure: Failed) -> None:
        reason = " ".join(failure.reason.splitlines())
        if tally.began is None:
            end(BatchError(reason))
        elif tally.ended is None:
            end(StoppedError(f"The server failed: {reason}"))

    async def on_signal() -> None:
        end(await supervisor.signals.get())

    async def work() -> None:
        run = Run(job, tally, display)
        try:
            if isinstance(server, Settings):
                await run.on_private_server(server, supervisor)
            else:
                await run.on_shared_server(server)
        except (BatchError, StoppedError) as error:
            end(error)
        finally:
            end(None)

    supervisor = Supervisor(logs, on_server_failure)
    supervisor.start(on_signal())
    supervisor.start(display.log_progress())
    working = asyncio.create_task(work())
    try:
        await ending
        working.cancel()
        with suppress(asyncio.CancelledError):
            await working
    finally:
        await supervisor.close()
    return ending.result()
