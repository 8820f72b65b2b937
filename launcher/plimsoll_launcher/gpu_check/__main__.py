import sys

from plimsoll_launcher.gpu_check.check import check_gpus
from plimsoll_launcher.gpu_check.scale import Scale

if __name__ == "__main__":
    sys.exit(check_gpus(Scale()))
