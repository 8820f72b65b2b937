"""Spares a test the wait for a silent stream's keep-alive."""

from unittest.mock import patch


def patch_frontend():
    # Unlike an assignment, this fails if the name has moved.
    patch("plimsoll_router.frontend.api.response._KEEP_ALIVE_SECONDS", 0.2).start()
