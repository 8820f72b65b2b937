"""The command line of the GPU check."""

import argparse
import signal
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

from plimsoll_launcher.gpu_check.check import check_gpus
from plimsoll_launcher.gpu_check.parts import PARTS
from plimsoll_launcher.gpu_check.report import Report
from plimsoll_launcher.gpu_check.scale import Scale
from plimsoll_launcher.gpu_check.stage import Part


def main(
    scale: Scale | None = None, parts: Mapping[str, Part] = PARTS, is_rehearsal: bool = False
) -> NoReturn:
    parser = argparse.ArgumentParser(description="Check Plimsoll on this machine's GPUs.")
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"Any of {', '.join(parts)}. Default: all."
    )
    parser.add_argument(
        "--report",
        type=Path,
        default=Path("gpu-check-report"),
        metavar="FOLDER",
        help="Where report.txt and log.txt are written, or added to. Default: %(default)s.",
    )
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.parts if name not in parts]:
        parser.error(f"there is no part {unknown[0]!r}. The parts are {', '.join(parts)}.")
    try:
        report = Report(arguments.report, list(parts), is_rehearsal)
    except OSError as error:
        parser.error(f"cannot write the report in {arguments.report}: {error.strerror}.")
    # These stop the check as Ctrl-C does, so that it ends its processes and deletes its weights.
    for number in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, signal.default_int_handler)
    chosen = {name: parts[name] for name in arguments.parts or parts}
    sys.exit(check_gpus(scale or Scale(), chosen, report))
