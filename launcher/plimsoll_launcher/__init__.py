"""The `plimsoll` command: settings, model download, and supervision of the other processes."""

import os
import signal
import sys

# The kernel ignores SIGTERM to a container's PID 1 unless it has a handler. Without this one, a pod
# that is deleted during the imports would keep running until SIGKILL, and a worker node could join
# the next node group.
if os.getpid() == 1 and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
