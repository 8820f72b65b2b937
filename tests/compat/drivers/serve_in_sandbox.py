"""Starts a server and uses it. It runs inside gVisor, whose loopback nothing outside can reach."""

import json
import subprocess
import sys
from pathlib import Path

import grpc

from plimsoll_launcher.bench.costly_requests import exploding_grammar
from plimsoll_proto import generation_pb2 as fmaas
from plimsoll_proto.generation_pb2_grpc import GenerationServiceStub
from plimsoll_proto.host import Host
from tests.support.server import COMMAND, Server, scored

model, flags, prompt, vocab_size = json.loads(sys.argv[1])
seen, free_before = {}, Host().available_memory()
with Server(model, **flags) as server:
    seen["memory"] = server.info["memory"]
    seen["start_log"] = server.log
    seen["greedy"] = server.post("/v1/completions", **scored(prompt, 8))
    with grpc.insecure_channel(server.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        request = fmaas.BatchedGenerationRequest(
            requests=[{"text": "x"}],
            params={"stopping": {"min_new_tokens": 3, "max_new_tokens": 3}},
        )
        (response,) = GenerationServiceStub(channel).Generate(request).responses
        seen["grpc_tokens"] = response.generated_token_count

    body = {"prompt": "x", "guided_grammar": exploding_grammar()}
    seen["costly_grammar"] = server.http.post("/v1/completions", json=body).text
    seen["grammar"] = server.post("/v1/completions", prompt="x", guided_regex="[0-9]{5}")

    bench = [COMMAND, "bench", server.url, "--worst-case", "--vocab-size", str(vocab_size)]
    subprocess.run([*bench, "--json", "/tmp/worst.json"], stdout=sys.stderr)
    seen["worst_case"] = json.loads(Path("/tmp/worst.json").read_text())
    server.wait_until_idle()
    seen["headroom"] = server.metric("plimsoll_memory_headroom_bytes")
    seen["taken_from_the_sandbox"] = free_before - Host().available_memory()

    server.process.terminate()
    seen["exit_status"] = server.process.wait()
print(json.dumps(seen))
