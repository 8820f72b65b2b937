"""The process that runs a part's stages. It sends each one's notes, and then its outcome."""

import faulthandler
import signal
import traceback
from multiprocessing.connection import Connection

from plimsoll_launcher.gpu_check.stage import Job, Outcome, SkippedError, Verdict
from plimsoll_proto.control import run_child
from plimsoll_proto.errors import describe


def _run_stages(job: Job, parent: Connection) -> None:
    # A crash, or the signal that ends a part which is out of time, leaves a traceback in the log.
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    for stage in job.stages:
        try:
            for note in stage(job.setup) or ():
                parent.send(note)
        except SkippedError as reason:
            parent.send(Outcome(Verdict.SKIPPED, str(reason)))
        except Exception as error:
            traceback.print_exc()
            parent.send(Outcome(Verdict.FAILED, describe(error)))
            return  # after a CUDA error, every later CUDA call in this process would fail too
        else:
            parent.send(Outcome(Verdict.PASSED))


if __name__ == "__main__":
    run_child(_run_stages)
