"""`plimsoll serve`: the order in which everything starts and stops."""

import json
import logging
import os
import signal
import sys
import tempfile
import time
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import NoReturn

from plimsoll_launcher import sizing
from plimsoll_launcher.fetched import Described, FetchConfig, Fetched
from plimsoll_launcher.placement import Placement, place
from plimsoll_launcher.settings import Settings
from plimsoll_launcher.supervisor import Child, StopRequestedError, Supervisor
from plimsoll_proto.control import Listening, Ready
from plimsoll_proto.errors import StartError
from plimsoll_proto.host import Host, MemoryLimit, process_memory
from plimsoll_proto.links import ShardLinks
from plimsoll_router.config import GrpcConfig, ModelConfig, RouterConfig, TraceConfig
from plimsoll_router.listening import host_and_port
from plimsoll_shard.config import ShardConfig
from plimsoll_shard.models.partition import share

log = logging.getLogger(__name__)

_STOP_SECONDS = 3
# A Unix socket's path must be shorter than 108 bytes.
_LONGEST_TEMPORARY_FOLDER = 64


def serve(settings: Settings) -> int:
    """Run until told to stop or until something fails. Return the exit status."""
    placement = place(settings, os.environ)
    supervisor = Supervisor(settings.logs)
    parent = None if len(tempfile.gettempdir()) <= _LONGEST_TEMPORARY_FOLDER else "/tmp"
    with tempfile.TemporaryDirectory(prefix="plimsoll-", dir=parent) as private_folder:
        launch = _Launch(placement, supervisor, Path(private_folder))
        try:
            launch.run()
        except StopRequestedError as stop:
            log.info(f"Stopping on {stop.signal.name}")
            if stop.signal == signal.SIGTERM:
                seconds = settings.graceful_termination_timeout + _STOP_SECONDS
                supervisor.stop(launch.router, signal.SIGTERM, seconds)
            return 0
        except StartError as error:
            failure = error
        finally:
            supervisor.stop(launch.router, signal.SIGINT, _STOP_SECONDS)
    log.error(failure)  # once all the others have fallen silent, so that it is the last line
    return 1


class _Launch:
    def __init__(self, placement: Placement, supervisor: Supervisor, private_folder: Path) -> None:
        self._began = time.monotonic()
        self._placement = placement
        self._settings = settings = placement.settings
        self._supervisor = supervisor
        self._private_folder = private_folder
        assert settings.hostname is not None
        config = RouterConfig(
            host=settings.hostname,
            port=settings.port,
            caps=settings.caps,
            client_timeout=settings.client_timeout,
            drain_seconds=settings.graceful_termination_timeout,
            drain_delay=settings.drain_delay or 0,
            traces=TraceConfig(settings.otlp_endpoint, settings.otlp_service_name),
            grpc=GrpcConfig(
                port=settings.grpc_port,
                max_new_tokens=settings.max_new_tokens,
                includes_stop_sequences=settings.default_include_stop_seqs,
                tls_certificate=settings.tls_cert_path,
                tls_key=settings.tls_key_path,
                tls_client_authority=settings.tls_client_ca_cert_path,
            ),
            logs=settings.logs,
            allowed_origins=settings.cors_allow_origin,
            compute_type=settings.compute_type or placement.compute_type,
            api_key=settings.api_key,
        )
        # Python's own allocator keeps a whole MiB for one surviving object, so what a wave of
        # small calls has freed could not be used for a wave of large ones.
        self.router = supervisor.spawn("router", "plimsoll_router", config, PYTHONMALLOC="malloc")

    def run(self) -> NoReturn:
        supervisor = self._supervisor
        url = supervisor.receive(self.router, Listening).address
        log.info(f"Listening on {url}. /health is 503 until the model is ready.")
        shard_config, model_config = self._fetch()
        for attempt in count():
            shards = self._start_shards(shard_config, attempt)
            addresses = [supervisor.receive(shard, Listening).address for shard in shards]
            self.router.send(replace(model_config, shards=ShardLinks(addresses)))
            message: object = supervisor.receive(self.router)
            if isinstance(message, Ready):
                self._announce(url, message)
                break
            supervisor.dismiss(shards)
        # Nothing more is sent, so only a failure or a signal ends this wait.
        raise AssertionError(supervisor.receive(self.router))

    def _fetch(self) -> tuple[ShardConfig, ModelConfig]:
        settings, supervisor = self._settings, self._supervisor
        config = FetchConfig.of(settings, self._private_folder)
        fetcher = supervisor.spawn("download", "plimsoll_launcher.fetch", config)
        fetcher.may_exit = True
        described = supervisor.receive(fetcher, Described)
        model = described.architecture
        demand = sizing.resolve_demand(settings, model)
        dtype = self._placement.choose_dtype(model)
        self._placement.refuse_if_hopeless(model, self._limit())
        fetcher.send(None)
        text = supervisor.receive(fetcher, Fetched).text
        supervisor.dismiss([fetcher])
        shard = ShardConfig(
            rank=0,
            shard_count=self._placement.shard_count,
            socket=Path(),
            rendezvous="",
            folder=settings.weights_cache_override or described.folder,
            architecture=model,
            dtype=dtype,
            kernels=settings.kernels,
            threads=1,
            demand=demand,
            host_limit=self._limit(),
        )
        return shard, ModelConfig(
            name=settings.served_model_name or settings.model_id,
            sha=described.sha,
            dtype=dtype,
            device=self._placement.device,
            vocab_size=model.vocab_size,
            text=text,
            longest_context=demand.longest_context,
            max_input_tokens=settings.longest_input,
            step_tokens=demand.step_tokens,
            batch_size=demand.batch_size,
            draft_tokens=demand.draft_tokens,
            caches_prefixes=settings.prefix_caching,
            shards=ShardLinks([]),
        )

    def _limit(self) -> MemoryLimit:
        pids = os.getpid(), self.router.process.pid
        ours = sum(process_memory(pid).get("RssAnon", 0) for pid in pids)
        requested = None if self._placement.gpus else self._settings.memory_limit
        return Host().memory_limit(requested, ours)

    def _start_shards(self, config: ShardConfig, attempt: int) -> list[Child]:
        settings, cores = self._settings, range(Host().cpu_count())
        sockets = settings.shard_uds_path or self._private_folder / f"shard-{attempt}"
        rendezvous = f"file://{self._private_folder}/rendezvous-{attempt}"
        if settings.master_addr or settings.master_port:
            host, port = settings.master_addr or "localhost", settings.master_port or 29500
            rendezvous = f"tcp://{host_and_port(host, port)}"
        return [
            self._supervisor.spawn(
                f"shard {rank}",
                "plimsoll_shard",
                replace(
                    config,
                    rank=rank,
                    socket=Path(f"{sockets}-{rank}"),
                    rendezvous=rendezvous,
                    gpu=self._placement.gpu_config(rank),
                    threads=max(1, len(share(cores, config.shard_count, rank))),
                ),
            )
            for rank in range(config.shard_count)
        ]

    def _announce(self, url: str, ready: Ready) -> None:
        cap = self._settings.max_batch_total_tokens
        if cap is not None and cap > ready.pool_tokens:
            log.warning(
                f"--max-batch-total-tokens is {cap}, but there is room for {ready.pool_tokens}."
            )
        log.info(f"Ready after {time.monotonic() - self._began:.1f} s on {url}")
        if not self._settings.json_output:
            url = url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
            body = {"inputs": "A Plimsoll line is", "parameters": {"max_new_tokens": 20}}
            key = ' -H "Authorization: Bearer $API_KEY"' if self._settings.api_key else ""
            print(
                f"\nTry it:\n\n  curl -N {url}/generate_stream{key} "
                f"-H 'Content-Type: application/json' -d '{json.dumps(body)}'\n"
            )
            sys.stdout.flush()
