"""A real server whose shard only waits, as for a GPU, so that all the load is on the router."""

import json
import random
import re
import select
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from tests.support.checkpoints import REAL_MODEL, REAL_REVISION, save_tiny_llama
from tests.support.injected.paced_shard import open_notes, recite
from tests.support.server import PATIENCE, ROOT, Server, greedy, http_request

STREAMS, REQUESTS = 256, 1280
PROSE = "".join(path.read_text() for path in sorted((ROOT / "docs").glob("*.md")))


class PacedServer(NamedTuple):
    server: Server
    tokenizer: Tokenizer
    text: np.ndarray  # the token ids that the shard recites
    steps: np.ndarray  # each step's start, end and number of tokens sampled
    first_steps: np.ndarray  # by seed, the step that sampled a request's first token

    def expected_text(self, body, prompt_tokens):
        positions = prompt_tokens + np.arange(body["max_tokens"])
        return self.tokenizer.decode(recite(self.text, body["seed"], positions))


@contextmanager
def paced_server(folder):
    """With a real model's tokenizer."""
    shape = {"hidden_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
    save_tiny_llama(folder, vocab_size=49152, max_position_embeddings=1024, **shape)
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copy(hf_hub_download(REAL_MODEL, name, revision=REAL_REVISION), folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    text = np.array(tokenizer.encode(PROSE).ids)
    np.save(folder / "text.npy", text)
    notes = open_notes(folder, "w+")
    flags = {"max_batch_size": STREAMS, "max_batch_total_tokens": STREAMS * 1024}
    with Server(folder, inject="paced_shard", env={"PACED_SHARD": folder}, **flags) as server:
        yield PacedServer(server, tokenizer, text, *notes)


def streaming_bodies():
    """Each one's seed is its index."""
    pick, bodies, usage = random.Random(0), [], {"include_usage": True}
    for seed in range(REQUESTS):
        start = pick.randrange(len(PROSE) - 300)
        prompt, count = PROSE[start : start + 300], pick.randint(128, 384)
        bodies.append(greedy(prompt, count, stream=True, seed=seed, stream_options=usage))
    return bodies


def read_streams(server, bodies):
    """Keep STREAMS requests going. Return each one's reads, as pairs of a time and bytes.

    This client shares the cores with the server, so it leaves all parsing until later.
    """
    unsent = enumerate([http_request("/v1/completions", body) for body in bodies])
    reads, live, poller = [[] for _ in bodies], {}, select.epoll()

    def send_next(connection):
        index, request = next(unsent, (None, None))
        if request is None:
            del live[connection.fileno()]
            connection.close()
        else:
            live[connection.fileno()] = connection, reads[index]
            connection.sendall(request)

    for _ in range(STREAMS):
        connection = socket.create_connection(server.address)
        poller.register(connection, select.EPOLLIN)
        send_next(connection)
    while live:
        ready = poller.poll(PATIENCE)
        assert ready
        for descriptor, _ in ready:
            connection, noted = live[descriptor]
            data = connection.recv(65536)
            assert data
            noted.append((time.monotonic(), data))
            if data.endswith(b"\r\n0\r\n\r\n") or data == b"0\r\n\r\n":
                send_next(connection)
        time.sleep(0.0005)  # or it would be woken for each write
    poller.close()
    return reads


def events_and_times(reads):
    """The events of one stream, but for its [DONE], and when each arrived."""
    whole = b"".join(data for _, data in reads)
    ends = np.cumsum([len(data) for _, data in reads])
    event_ends = [match.end() for match in re.finditer(b"\n\n", whole)][:-1]
    times = np.array([at for at, _ in reads])[np.searchsorted(ends, event_ends)]
    # A chunk may end inside an event.
    events = re.findall(rb"data: (\{.*)\n\n", re.sub(rb"\r\n[0-9a-f]+\r\n", b"", whole))
    assert len(events) == len(times)
    return list(map(json.loads, events)), times


def overload(server):
    """Streams, and 200 long /detokenize requests at once. Return the reads and the statuses."""
    streams = [greedy("x", 300, stream=True, seed=REQUESTS)] * 2 * STREAMS
    long = {"tokens": list(range(100, 20_000))}
    with ThreadPoolExecutor(2) as pool:
        reads = pool.submit(read_streams, server, streams)
        responses = pool.submit(server.post_all, "/detokenize", [long] * 200)
    return reads.result(), {status for status, _ in responses.result()}
