"""Spares a test the wait for a silent stream's keep-alive."""


def patch_router():
    from plimsoll_router.api import reply

    reply._KEEP_ALIVE_SECONDS = 0.2
