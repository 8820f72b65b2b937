"""One tool loop by a module of agent_loops/.

Its `loop` returns the answer, the reasoning of each turn, and the pieces of a streamed answer.
"""

import asyncio
import contextlib
import importlib
import json
import sys

from agent_loops import weather
from pydantic import BaseModel

refused_hosts = []


def allow_only_loopback(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in ("127.0.0.1", b"127.0.0.1"):
        # SDKs catch the errors of their telemetry and downloads, so the test is told as well.
        refused_hosts.append(str(host))
        raise PermissionError(f"{host} is not the server under test")


# Before the SDK is imported, which is when some would download.
sys.addaudithook(allow_only_loopback)
sdk, options = json.loads(sys.argv[1])
loop = importlib.import_module(f"agent_loops.with_{sdk}").loop
with contextlib.redirect_stdout(sys.stderr):  # LiteLLM prints advice
    answer, reasoning, pieces = asyncio.run(loop(**options))
report = {"answer": answer, "reasoning": reasoning, "pieces": [piece for piece in pieces if piece]}
report |= {"calls": weather.calls, "refused_hosts": refused_hosts}
print(json.dumps(report, default=BaseModel.model_dump))
