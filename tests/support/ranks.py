"""Real ranks in processes of their own, forked from one that has already imported torch."""

import ctypes
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import pytest
import torch

from plimsoll_proto import shard_pb2 as pb
from plimsoll_proto.process_memory import process_memory
from plimsoll_router.engine.scheduling.scheduler import Scheduler
from plimsoll_shard.devices.device import open_device
from plimsoll_shard.distributed.group import Group
from plimsoll_shard.models.loading import import_runtime, load_model
from plimsoll_shard.models.reading import read_spec
from plimsoll_shard.shard import Shard
from plimsoll_shard.spec.decoder import Residual
from plimsoll_shard.spec.layers.base import LayerSpec
from tests.support.forking import FORKS
from tests.support.local_shard import request, shard_config
from tests.support.oracle import TOLERANCE, random_prompt
from tests.support.step_outputs import Results

_M_MMAP_THRESHOLD = -3


def _serve(config, warmup, connection):
    shard = Shard(config, open_device(config))
    connection.send_bytes(shard.warm_up(pb.WarmupRequest.FromString(warmup)).SerializeToString())
    while True:
        plan = pb.StepPlan.FromString(connection.recv_bytes())
        connection.send_bytes(shard.runner.run(plan).SerializeToString())


def _start(config, warmup, stack):
    """Return a function that runs a plan, and the reply to warmup."""
    if config.shard_count == 1:
        shard = Shard(config, open_device(config))
        return shard.runner.run, shard.warm_up(warmup)
    rendezvous, connections = f"file://{stack.enter_context(tempfile.TemporaryDirectory())}/r", []
    for rank in range(config.shard_count):
        ours, theirs = FORKS.Pipe()
        own = replace(config, rank=rank, rendezvous=rendezvous)
        process = FORKS.Process(target=_serve, args=(own, warmup.SerializeToString(), theirs))
        process.start()
        theirs.close()
        stack.callback(process.join)
        stack.callback(process.kill)
        connections.append(ours)

    def receive(message):
        first, *_ = (connection.recv_bytes() for connection in connections)
        return message.FromString(first)

    def run(plan):
        for connection in connections:
            connection.send_bytes(plan.SerializeToString())
        return receive(pb.StepResult)

    return run, receive(pb.WarmupReply)


class Ranks:
    """A scheduler and its shards, which the test runs step by step."""

    def __init__(self, run_plan, capacity, demand):
        self.capacity, self._run_plan = capacity, run_plan
        self.scheduler = Scheduler(capacity, demand.step_tokens, demand.batch_size)
        self._results = Results(self.scheduler)

    def add(self, requests, priority=0):
        """Return their sequences, which fill in as steps run."""
        return [each for one in requests for each in self._results.add([one], priority)]

    def run_until(self, condition):
        while not condition():
            self._results.complete(self._run_plan(self.scheduler.plan().plan))

    def run(self, requests, priority=0):
        """Also finishes the requests that were added before."""
        sequences = self.add(requests, priority)
        self.run_until(lambda: all(each.finish for each in self._results.sequences))
        return sequences


@contextmanager
def start_ranks(folder, shards=1, options=None, changes=None, max_pages=None, **settings):
    """`changes` are made to the spec, after it is read."""
    model = replace(read_spec(folder, options), **changes or {})
    config = replace(shard_config(folder, spec=model, **settings), shard_count=shards, threads=1)
    with ExitStack() as stack:
        run, reply = _start(config, pb.WarmupRequest(max_pages=max_pages), stack)
        assert reply.HasField("capacity"), reply
        yield Ranks(run, reply.capacity, config.demand)


def run_on_ranks(folder, requests, shards=1, options=None, changes=None, **settings):
    with start_ranks(folder, shards, options, changes, **settings) as ranks:
        return ranks.run(requests)


def change_layers(spec, kind, change):
    """The `changes` that replace each layer spec or norm of this class with `change(layer)`."""

    def visit(part):
        if isinstance(part, LayerSpec):
            inner = {key: visit(value) for key, value in vars(part).items()}
            part = replace(part, **inner)
        return change(part) if isinstance(part, kind) else part

    def block(residual):
        return Residual(*map(visit, residual))

    return {
        "vocabulary": visit(spec.vocabulary),
        "layers": tuple(tuple(map(block, layer)) for layer in spec.layers),
        "final_norm": visit(spec.final_norm),
    }


def measure_loading(config):
    """The memory that a model keeps, and the most that loading it takes."""
    with FORKS.Pool(1) as pool:
        return pool.apply(_measure_loading, [config])


def _measure_loading(config):
    import_runtime(config.spec)
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 262144)  # as the launcher sets it
    device, group = open_device(config), Group(torch.device("cpu"))
    backend, memory = device.create_kernels(), device.memory
    before, code = memory.used(), process_memory().file_backed
    memory.reset_peak()
    _model = load_model(config.folder, config.spec, backend, group)
    # The libraries' code is paged in as it is first run, whatever the model's size.
    before += process_memory().file_backed - code
    return memory.used() - before, memory.peak() - before


def check_logprobs(folder, oracle, lengths=(1, 33, 150), **arguments):
    """Of prompts that are computed in chunks and side by side, and of what follows each."""
    prompts = [random_prompt(length, oracle.vocab_size) for length in lengths]
    requests = [request(prompt, 4, prompt_logprobs=True) for prompt in prompts]
    for sequence in run_on_ranks(folder, requests, **{"context": 160} | arguments):
        check_sequence(sequence, oracle)


def check_sequence(sequence, oracle):
    """The logprobs of its output, and of its prompt if it asked for those."""
    prompt = sequence.prompt
    ours = [*sequence.prompt_logprobs.logprobs, *sequence.logprobs.logprobs]
    theirs = oracle.logprobs_of([*prompt.tokens, *sequence.output])
    if not prompt.params.prompt_logprobs:
        theirs = theirs[len(prompt.tokens) - 1 :]
    assert ours == pytest.approx(theirs, abs=TOLERANCE), "the logprobs differ"
