"""A start that a test can watch: loading and warmup stop partway, and progress is logged often.

A shard goes on with a stage once the folder in HELD_START has a file with the stage's name.
"""

import os
import time
from collections import Counter
from pathlib import Path
from unittest.mock import patch


def patch_shard():
    from plimsoll_shard.progress import Progress

    folder, advance, calls = Path(os.environ["HELD_START"]), Progress.advance, Counter()

    def advance_and_wait(progress, *amount):
        advance(progress, *amount)
        stage = progress.start.stage
        calls[stage] += 1
        if calls[stage] == 2:
            while not (folder / stage).exists():
                time.sleep(0.02)
            os.write(1, b"from C\n")  # as NCCL writes, without the logging module

    Progress.advance = advance_and_wait


def patch_launcher():
    from plimsoll_launcher.progress import display as progress

    patch.multiple(progress, FIRST_LINE_SECONDS=0, LINE_INTERVAL_SECONDS=0.2).start()
