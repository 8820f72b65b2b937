"""Each grammar that is loaded is in the log before its request goes on, so tests can count them.

The log's own thread may write a line after the request has ended.
"""

import logging


def patch_router():
    from plimsoll_router.grammar.loader import log

    log.setLevel(logging.DEBUG)
    log.addHandler(logging.StreamHandler())
    log.propagate = False
