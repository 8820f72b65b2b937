"""Real ranks in processes of their own, forked from one that has already imported torch."""

import ctypes
import tempfile
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch

from plimsoll_proto import shard_pb2 as pb
from plimsoll_router.engine.scheduling.scheduler import Scheduler
from plimsoll_shard.devices.device import open_device
from plimsoll_shard.distributed.group import Group
from plimsoll_shard.models.loading import import_runtime, load_model
from plimsoll_shard.models.reading import read_spec
from plimsoll_shard.shard import Shard
from tests.support.forking import FORKS
from tests.support.local_shard import request, shard_config
from tests.support.oracle import TOLERANCE, random_prompt
from tests.support.step_outputs import run_to_end

_M_MMAP_THRESHOLD = -3


def _serve(config, connection):
    shard = Shard(config, open_device(config))
    connection.send_bytes(shard.warm_up(pb.WarmupRequest()).SerializeToString())
    while True:
        plan = pb.StepPlan.FromString(connection.recv_bytes())
        connection.send_bytes(shard.runner.run(plan).SerializeToString())


def _start(config, stack):
    """Return a function that runs a plan, and the reply to warmup."""
    if config.shard_count == 1:
        shard = Shard(config, open_device(config))
        return shard.runner.run, shard.warm_up(pb.WarmupRequest())
    rendezvous, connections = f"file://{stack.enter_context(tempfile.TemporaryDirectory())}/r", []
    for rank in range(config.shard_count):
        ours, theirs = FORKS.Pipe()
        own = replace(config, rank=rank, rendezvous=rendezvous)
        process = FORKS.Process(target=_serve, args=(own, theirs))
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


def run_on_ranks(folder, requests, shards=1, options=None, changes=None, **settings):
    """`changes` are made to the spec, after it is read."""
    model = replace(read_spec(folder, options), **changes or {})
    config = shard_config(folder, spec=model, **settings)
    with ExitStack() as stack:
        run, reply = _start(replace(config, shard_count=shards, threads=1), stack)
        assert reply.HasField("capacity"), reply
        scheduler = Scheduler(reply.capacity, config.demand.step_tokens, config.demand.batch_size)
        return run_to_end(scheduler, requests, run)


def measure_loading(config):
    """The memory that a model keeps, and the most that loading it takes."""
    with FORKS.Pool(1) as pool:
        return pool.apply(_measure_loading, [config])


def _measure_loading(config):
    import_runtime(config.spec)
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 262144)  # as the launcher sets it
    device, group = open_device(config), Group(torch.device("cpu"))
    backend, memory = device.create_kernels(), device.memory
    before = memory.used()
    memory.reset_peak()
    _model = load_model(config.folder, config.spec, backend, group)
    return memory.used() - before, memory.peak() - before


def check_logprobs(folder, oracle, lengths=(1, 33, 150), **arguments):
    """Of prompts that are computed in chunks and side by side, and of what follows each."""
    prompts = [random_prompt(length, oracle.model.config.vocab_size) for length in lengths]
    requests = [request(prompt, 4, prompt_logprobs=True) for prompt in prompts]
    sequences = run_on_ranks(folder, requests, **{"context": 160} | arguments)
    for prompt, sequence in zip(prompts, sequences, strict=True):
        ours = [*sequence.prompt_logprobs.logprobs, *sequence.logprobs.logprobs]
        theirs = oracle.logprobs_of([*prompt, *sequence.output])
        assert ours == pytest.approx(theirs, abs=TOLERANCE), "the logprobs differ"
