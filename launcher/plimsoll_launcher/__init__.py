"""The `plimsoll` command: settings, model download, and supervision of the other processes."""

import os
import signal
import sys

# The kernel drops a SIGTERM for which a container's first process has no handler. A pod deleted
# during the imports would run on until it was killed, and a worker could join the next group.
if os.getpid() == 1 and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
