"""The front end and the router return their free memory to the kernel when a test asks.

What is resident afterwards is what a process holds. To ask, connect to the socket named after its
pid in the folder TRIMMABLE_HEAP, and wait for it to close the connection.
"""

import os
import socket
import threading

from plimsoll_proto.host import trim_heap


def patch_router():
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"{os.environ['TRIMMABLE_HEAP']}/{os.getpid()}")
    listener.listen()

    def serve():
        while True:
            with listener.accept()[0]:
                trim_heap()

    threading.Thread(target=serve, daemon=True).start()


def patch_frontend():
    patch_router()
    if "KEEPS_BODIES" in os.environ:
        _keep_bodies()


def _keep_bodies():
    """A fault for the tests to find: each request keeps its body, which it no longer pays for."""
    from plimsoll_router.frontend.requests.preprocessor import Preprocessor

    plain_run = Preprocessor.run

    def run(self, body, charge, translate):
        charge.kept_body = body
        return plain_run(self, body, charge, translate)

    Preprocessor.run = run
