"""Every setting, once: its flag, variables, default, help and line in the manual come from here.

A flag's environment variable is its name in upper snake case, as in TGI.
"""

import logging
import re
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, FilePath, model_validator

from plimsoll_proto.addresses import LOOPBACK, is_loopback
from plimsoll_proto.logs import LogConfig
from plimsoll_proto.sizes import parse_size
from plimsoll_router.config import Caps
from plimsoll_shard.spec.model import ModelOptions

_LEVELS = {
    "trace": logging.DEBUG,
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warn": logging.WARNING,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "off": logging.CRITICAL,
}


class Topic(Enum):
    MODEL = "Model"
    NETWORK = "Network"
    MEMORY = "Memory and batching"
    REQUESTS = "Limits on requests"
    PROCESSES = "Processes and logs"
    NODES = "Several nodes"
    IGNORED = "Accepted with a warning, and without effect"
    REFUSED = "Refused, because they are not built"


@dataclass(frozen=True)
class Spelling:
    """Where a setting is read from. Unless given, its flag and variable follow from its name."""

    topic: Topic
    variables: tuple[str, ...] | None = None
    # vllm-tgis-adapter reads each of vLLM's flags from a variable. Those names are too common to
    # take from any environment, so they count only where TGIS's MODEL_NAME is set.
    with_model_name: tuple[str, ...] = ()
    has_flag: bool = True
    short_flag: str | None = None
    # A switch takes no value on the command line. In TGI, one boolean does.
    takes_value: bool = False
    # What `--help` calls the flag's value. Counts, paths and choices are known by their types.
    metavar: str | None = None


def _size(value: Any) -> Any:
    return parse_size(value) if isinstance(value, str) else value


def _memory(value: Any) -> Any:
    """vLLM's --swap-space counts GiB, so a small bare number is not taken as bytes."""
    if isinstance(value, str) and re.fullmatch(r"[\d.]+", value) and 0 < float(value) < 4096:
        raise ValueError(f"needs a unit, as in {value}GiB")
    return _size(value)


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _comma_separated(value: str | list[str]) -> list[str]:
    items = (value if isinstance(value, str) else ",".join(value)).split(",")
    return [item.strip().rstrip("/") for item in items if item.strip()]


def _origins(value: str | list[str]) -> list[str]:
    """In lower case, as browsers send them."""
    return [origin.lower() for origin in _comma_separated(value)]


def _batch_sizes(value: str) -> tuple[int, ...]:
    sizes = _comma_separated(value.strip("[]"))
    if not all(size.isdecimal() for size in sizes):
        raise ValueError("it must be batch sizes with commas between, as in 1,2,4,8, or 0 for none")
    return tuple(sorted(set(map(int, sizes)) - {0}))


Bytes = Annotated[int, BeforeValidator(_size)]
Memory = Annotated[int, BeforeValidator(_memory)]
Lower = BeforeValidator(_lower)
Port = Annotated[int, Field(ge=0, le=65535)]
Count = Annotated[int, Field(ge=1, lt=2**31)]
Cap = Annotated[int, Field(ge=0, lt=2**31)]
Fraction = Annotated[float, Field(gt=0, le=1)]
Patience = Annotated[float, Field(ge=2, le=86_400)]
Context = Annotated[int, Field(ge=2)]
Kernels = Literal["auto", "avx512_bf16", "avx512", "avx2", "portable", "reference"]


def _setting(topic: Topic, default: Any, help_: str, **spelling: Any) -> Any:
    field: Any = Field(default, description=help_)
    field.metadata.append(Spelling(topic, **spelling))
    return field


def _ignored(why: str, **spelling: Any) -> Any:
    return _setting(Topic.IGNORED, None, why, **spelling)


def _refused(what: str, **spelling: Any) -> Any:
    return _setting(Topic.REFUSED, None, what, **spelling)


_MODEL, _NETWORK, _MEMORY = Topic.MODEL, Topic.NETWORK, Topic.MEMORY
_REQUESTS, _PROCESSES, _NODES = Topic.REQUESTS, Topic.PROCESSES, Topic.NODES
_SHORTEST_SECRET = 16
_GPU_STEP_TOKENS = 2048
_CHUNKED = "Prompts are always computed in chunks, beside running decodes."
_NO_WATERMARK = "Requests for a watermark are refused."
_OWN_KERNELS = "Plimsoll has its own kernels."


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, protected_namespaces=(), allow_inf_nan=False)

    model_id: str = _setting(
        _MODEL,
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "A model on the Hugging Face Hub, or a folder.",
        variables=("MODEL_ID", "HF_MODEL_ID", "MODEL_NAME"),
        metavar="MODEL",
    )
    revision: str | None = _setting(
        _MODEL,
        None,
        "The model's branch, tag or commit on the Hub.",
        variables=("REVISION", "HF_MODEL_REVISION"),
        metavar="REVISION",
    )
    served_model_name: str | None = _setting(
        _MODEL, None, "The model's name in responses. Default: its id.", metavar="NAME"
    )
    dtype: Annotated[Literal["auto", "bfloat16", "float16", "float32"], Lower] = _setting(
        _MODEL,
        "auto",
        "The type of the weights and KV cache: bfloat16, float16, float32, or auto for the "
        "checkpoint's, unless the device lacks it or the model overflows it.",
        variables=("DTYPE", "DTYPE_STR"),
    )
    quantize: Annotated[Literal["gptq", "marlin", "awq", "int8", "eetq"], Lower] | None = _setting(
        _MODEL,
        None,
        "int8 (or eetq) quantizes at load. gptq (or marlin) and awq name a checkpoint's format, "
        "which is otherwise detected.",
        variables=("QUANTIZE", "HF_MODEL_QUANTIZE"),
        with_model_name=("QUANTIZATION",),
    )
    rope_scaling: Annotated[Literal["linear", "yarn"], Lower] | None = _setting(
        _MODEL, None, "Stretch the context with linear or yarn scaling, in place of the model's."
    )
    rope_factor: Annotated[float, Field(ge=1)] | None = _setting(
        _MODEL,
        None,
        "How many times to stretch the context. Without --rope-scaling, the scaling is linear.",
        metavar="FACTOR",
    )
    speculate: Annotated[int, Field(ge=0, le=32)] = _setting(
        _MODEL, 0, "Draft up to this many tokens from earlier text, and verify them in one step."
    )
    device: Annotated[Literal["auto", "cpu", "cuda"], Lower] = _setting(
        _MODEL, "auto", "cuda, cpu, or auto for the visible GPUs if there are any."
    )
    num_shard: Count = _setting(
        _MODEL,
        1,
        "How many tensor-parallel shards to run in all. Default: one for each GPU, or each node.",
        variables=("NUM_SHARD", "SM_NUM_GPUS", "NUM_GPUS"),
        with_model_name=("TENSOR_PARALLEL_SIZE",),
    )
    sharded: bool | None = _setting(
        _MODEL,
        None,
        "true insists on at least two shards, and false means one by default.",
        takes_value=True,
    )
    kernels: Annotated[Kernels, Lower] = _setting(
        _MODEL,
        "auto",
        "Force avx512_bf16, avx512, avx2 or portable kernels, or plain torch with reference.",
        variables=("PLIMSOLL_KERNELS",),
    )
    trust_remote_code: bool = _setting(
        _MODEL,
        False,
        "Let the model's own code run.",
        variables=("TRUST_REMOTE_CODE", "HF_MODEL_TRUST_REMOTE_CODE"),
    )
    allow_pickled_weights: bool = _setting(
        _MODEL, False, "Load pytorch_model.bin, as tensors only, where there are no safetensors."
    )
    tokenizer_config_path: FilePath | None = _setting(
        _MODEL, None, "Another tokenizer_config.json, for its chat template and special tokens."
    )
    generation_config: str = _setting(
        _MODEL,
        "auto",
        "Where sampling defaults come from: auto for the model's generation_config.json, "
        "none (or vllm) for no defaults, or another such file or its folder.",
        metavar="auto|none|PATH",
    )
    huggingface_hub_cache: Path | None = _setting(
        _MODEL,
        None,
        "The download cache. Default: under HF_HOME.",
        with_model_name=("TRANSFORMERS_CACHE",),
    )
    weights_cache_override: Path | None = _setting(
        _MODEL, None, "A folder with the safetensors files, which are then not downloaded."
    )
    hub_token: str | None = _setting(
        _MODEL,
        None,
        "For gated and private models.",
        variables=("HF_API_TOKEN", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"),
        has_flag=False,
    )

    hostname: str | None = _setting(
        _NETWORK,
        None,
        "The IP address to listen on, or a name of this machine. The variable usually holds the "
        "machine's own name, so any name there but localhost is ignored. "
        "Default: 127.0.0.1, or 0.0.0.0 under Kubernetes.",
        with_model_name=("HOST",),
        metavar="ADDRESS",
    )
    port: Port = _setting(
        _NETWORK, 3000, "The HTTP port; 0 takes a free one.", short_flag="-p", metavar="PORT"
    )
    grpc_port: Port | None = _setting(
        _NETWORK,
        None,
        "The gRPC port. Default: 8033, or a free one if that is taken.",
        metavar="PORT",
    )
    grpc_health_port: Port | None = _setting(
        _NETWORK,
        None,
        "Also serve gRPC health here, for the kubelet: no TLS, and no request limits.",
        metavar="PORT",
    )
    tls_cert_path: FilePath | None = _setting(
        _NETWORK, None, "A PEM certificate chain, for TLS on the gRPC port."
    )
    tls_key_path: FilePath | None = _setting(_NETWORK, None, "The private key of that certificate.")
    tls_client_ca_cert_path: FilePath | None = _setting(
        _NETWORK, None, "Require gRPC clients to have a certificate from this authority."
    )
    api_key: list[str] = _setting(
        _NETWORK,
        [],
        "Require this bearer token, but for health, metrics and API descriptions. Repeat the flag "
        "for several keys. Those of the variables are valid too. An empty key stops the start.",
        variables=("API_KEY", "VLLM_API_KEY"),
        metavar="KEY",
    )
    allow_anonymous: bool = _setting(
        _NETWORK, False, "Leave HTTP open without a key although gRPC demands client certificates."
    )
    cors_allow_origin: Annotated[list[str], BeforeValidator(_origins)] = _setting(
        _NETWORK,
        [],
        "An origin whose web pages may call, or *. Repeat it, or use commas.",
        metavar="ORIGIN",
    )
    compute_type: str | None = _setting(
        _NETWORK, None, "The value of the x-compute-type header.", has_flag=False
    )

    memory_limit: Annotated[Memory, Field(gt=0)] | None = _setting(
        _MEMORY,
        None,
        "The most memory to use on each GPU, or without GPUs on each machine, such as 1.5GiB.",
        metavar="SIZE",
    )
    cuda_memory_fraction: Fraction | None = _setting(
        _MEMORY,
        None,
        "Leave the rest of each GPU's memory free. It is never needed to fit.",
        variables=("CUDA_MEMORY_FRACTION", "CUDA_PROCESS_MEMORY_FRACTION"),
        with_model_name=("GPU_MEMORY_UTILIZATION",),
        metavar="FRACTION",
    )
    tgi_wiggle_room: Fraction | None = _setting(
        _MEMORY, None, "Multiplies that fraction.", has_flag=False
    )
    cuda_graphs: Annotated[tuple[int, ...], BeforeValidator(_batch_sizes)] | None = _setting(
        _MEMORY,
        None,
        "The decode batch sizes to capture as graphs, as in 1,2,4,8, or 0 for none.",
        metavar="N,N,...",
    )
    swap_space: Memory = _setting(
        _MEMORY, 0, "Host memory for the KV blocks of preempted sequences.", metavar="SIZE"
    )
    max_total_tokens: Context | None = _setting(
        _MEMORY,
        None,
        "The limit on prompt plus output. Default: the model's, or what fits.",
        variables=("MAX_TOTAL_TOKENS", "MAX_SEQUENCE_LENGTH"),
        with_model_name=("MAX_MODEL_LEN",),
    )
    max_input_tokens: Count | None = _setting(
        _MEMORY, None, "The limit on a prompt. Default: one less than the total."
    )
    max_input_length: Count | None = _setting(_MEMORY, None, "The old name of --max-input-tokens.")
    max_batch_total_tokens: Context | None = _setting(
        _MEMORY, None, "A cap on the KV pool. Default: what warmup finds room for."
    )
    max_batch_prefill_tokens: Count = _setting(
        _MEMORY,
        512,
        "The tokens in one step. Longer prompts are computed in chunks. "
        f"On GPUs it is {_GPU_STEP_TOKENS} unless set.",
    )
    max_batch_size: Count = _setting(
        _MEMORY, 256, "The most sequences that run at once.", with_model_name=("MAX_NUM_SEQS",)
    )
    prefix_caching: bool = _setting(
        _MEMORY,
        True,
        "Reuse the KV blocks of prompts that begin alike.",
        variables=("PREFIX_CACHING", "USE_PREFIX_CACHING"),
        with_model_name=("ENABLE_PREFIX_CACHING",),
    )

    max_concurrent_requests: Count = _setting(
        _REQUESTS, 1024, "Requests queued or running. Any more get status 429."
    )
    max_client_batch_size: Count = _setting(_REQUESTS, 512, "The most prompts in one request.")
    max_best_of: Count = _setting(_REQUESTS, 16, "The limit on best_of and n.")
    max_stop_sequences: Cap = _setting(_REQUESTS, 16, "The most stop strings in one request.")
    max_top_n_tokens: Cap = _setting(_REQUESTS, 20, "The most alternatives reported for a token.")
    payload_limit: Annotated[Bytes, Field(gt=0, lt=2**31)] = _setting(
        _REQUESTS, 2_000_000, "The largest HTTP body or gRPC message, in bytes.", metavar="SIZE"
    )
    client_timeout: Annotated[float, Field(gt=0)] = _setting(
        _REQUESTS,
        60,
        "Seconds that a client may take to send a request, or leave a response unread. It does not "
        "apply to a connection that is idle between requests.",
        metavar="SECONDS",
    )
    disable_grammar_support: bool = _setting(
        _REQUESTS, False, "Refuse structured output and tools, and save their memory."
    )
    max_new_tokens: Count = _setting(
        _REQUESTS, 1024, "Over gRPC, the limit on max_new_tokens, and its default."
    )
    default_include_stop_seqs: bool = _setting(
        _REQUESTS, True, "Over gRPC, whether a stop sequence stays in the text by default."
    )

    graceful_termination_timeout: Annotated[float, Field(ge=0)] = _setting(
        _PROCESSES,
        90,
        "Seconds that running requests get to finish after SIGTERM.",
        short_flag="-g",
        metavar="SECONDS",
    )
    drain_delay: Annotated[float, Field(ge=0)] | None = _setting(
        _PROCESSES,
        None,
        "Seconds after SIGTERM in which new requests are still accepted, since load balancers "
        "notice late. They are part of --graceful-termination-timeout. "
        "Default: 5 under Kubernetes, else 0.",
        metavar="SECONDS",
    )
    shard_uds_path: Path | None = _setting(
        _PROCESSES, None, "The shards' sockets are this plus -RANK. Default: in a private folder."
    )
    step_timeout: Patience | None = _setting(
        _PROCESSES,
        None,
        "Seconds without progress after which a process is stuck, and the server stops. "
        "Default: 60, or on CPUs twice as long as warmup took, if that is more.",
        metavar="SECONDS",
    )
    startup_timeout: Patience = _setting(
        _PROCESSES,
        3600,
        "Seconds without progress after which the start fails, while nodes meet, the model "
        "downloads, and shards load and warm up.",
        metavar="SECONDS",
    )
    otlp_endpoint: str | None = _setting(
        _PROCESSES,
        None,
        "Send traces to this OTLP collector, such as http://collector:4317.",
        metavar="URL",
    )
    otlp_service_name: str | None = _setting(
        _PROCESSES,
        None,
        "The service's name in traces. Default: OTEL_SERVICE_NAME, or TGI's.",
        metavar="NAME",
    )
    json_output: bool = _setting(_PROCESSES, False, "Write the log as JSON lines.")
    log_level: str = _setting(
        _PROCESSES, "info", "debug, info, warn, error, or a filter as in TGI.", metavar="LEVEL"
    )

    num_nodes: Count = _setting(
        _NODES,
        1,
        "How many machines hold the shards. Each runs the same command.",
        variables=("NUM_NODES", "LWS_GROUP_SIZE"),
    )
    node_index: Cap = _setting(
        _NODES,
        0,
        "Which of the machines this is. Node 0 leads, and takes the requests.",
        variables=("NODE_INDEX", "LWS_WORKER_INDEX"),
    )
    master_addr: str | None = _setting(
        _NODES,
        None,
        "The leader's name or address. The shards of one node meet only on loopback.",
        variables=("MASTER_ADDR", "LWS_LEADER_ADDRESS"),
        metavar="ADDRESS",
    )
    master_port: Annotated[Port, Field(gt=0)] | None = _setting(
        _NODES, None, "The port to meet at. Default, with an address: 29500.", metavar="PORT"
    )
    group_secret: str | None = _setting(
        _NODES,
        None,
        f"Needed with several nodes: the same {_SHORTEST_SECRET} or more characters on each.",
        has_flag=False,
    )

    waiting_served_ratio: str | None = _ignored(_CHUNKED)
    max_waiting_tokens: str | None = _ignored(_CHUNKED)
    prefill_chunking: str | None = _ignored(_CHUNKED, has_flag=False)
    prometheus_port: str | None = _ignored("Metrics are on the HTTP port, as in TGI.")
    enable_prefill_logprobs: bool | None = _ignored("Prompt logprobs are always available.")
    validation_workers: str | None = _ignored("There are two, so that their memory is bounded.")
    watermark_gamma: str | None = _ignored(_NO_WATERMARK)
    watermark_delta: str | None = _ignored(_NO_WATERMARK)
    disable_custom_kernels: bool | None = _ignored("--kernels reference does that.")
    attention: str | None = _ignored(
        _OWN_KERNELS,
        variables=("ATTENTION", "USE_FLASH_ATTENTION", "FLASH_ATTENTION", "PAGED_ATTENTION"),
        has_flag=False,
    )
    env: bool | None = _ignored(
        "The log and /info describe the server.", variables=(), short_flag="-e"
    )
    usage_stats: str | None = _ignored("Plimsoll reports nothing to anyone.")
    messages_api_enabled: str | None = _ignored("The chat API is always on.", has_flag=False)
    max_image_fetch_size: str | None = _ignored("Images are refused.", has_flag=False)
    hf_hub_enable_hf_transfer: str | None = _ignored(
        "huggingface_hub chooses how to download.", has_flag=False
    )
    deployment_framework: str | None = _ignored("Plimsoll has one engine.", has_flag=False)
    tgis_batching: str | None = _ignored(
        "Warmup measures what fits, and batches have no padding.",
        variables=(
            "BATCH_SAFETY_MARGIN",
            "MAX_BATCH_WEIGHT",
            "MAX_PREFILL_WEIGHT",
            "MAX_PREFILL_PADDING",
        ),
        has_flag=False,
    )
    speculator_name: str | None = _ignored(
        "A draft model changes only the speed. See --speculate.", has_flag=False
    )
    adapter_cache: str | None = _ignored(
        "Requests that name an adapter or a prefix are refused.",
        variables=("ADAPTER_CACHE", "PREFIX_STORE_PATH"),
        has_flag=False,
    )

    kv_cache_dtype: str | None = _refused("An 8-bit KV cache.")
    lora_adapters: str | None = _refused("LoRA adapters.", with_model_name=("LORA_MODULES",))
    output_special_tokens: bool | None = _refused(
        "Special tokens in the text of gRPC responses.", has_flag=False
    )
    other_tokenizer: str | None = _refused(
        "A tokenizer or chat template from elsewhere, except through --tokenizer-config-path.",
        variables=(),
        with_model_name=("TOKENIZER", "TOKENIZER_REVISION", "CHAT_TEMPLATE"),
        has_flag=False,
    )
    config_overrides: str | None = _refused(
        "Overrides of single keys of config.json or generation_config.json.",
        variables=(),
        with_model_name=("HF_OVERRIDES", "ROPE_THETA", "OVERRIDE_GENERATION_CONFIG"),
        has_flag=False,
    )
    https: str | None = _refused(
        "TLS on the HTTP port. --tls-cert-path covers gRPC.",
        variables=(),
        with_model_name=("SSL_CERTFILE", "SSL_KEYFILE", "SSL_CA_CERTS"),
        has_flag=False,
    )
    ngrok: bool | None = _refused("Tunnels.")
    ngrok_authtoken: str | None = _refused("Tunnels.")
    ngrok_edge: str | None = _refused("Tunnels.")

    @model_validator(mode="after")
    def _check_settings_agree(self) -> Self:
        if self.max_input_tokens and self.max_input_length:
            raise ValueError(
                "--max-input-length is the old name of --max-input-tokens: give only one"
            )
        for smaller, larger, gap in (
            ("max_input_tokens", "max_total_tokens", 1),
            ("max_input_length", "max_total_tokens", 1),
            ("max_input_tokens", "max_batch_total_tokens", 1),
            ("max_input_length", "max_batch_total_tokens", 1),
            ("max_total_tokens", "max_batch_total_tokens", 0),
        ):
            low, high = getattr(self, smaller), getattr(self, larger)
            if low and high and low + gap > high:
                relation = "less than" if gap else "at most"
                raise ValueError(
                    f"{flag(smaller)} ({low}) must be {relation} {flag(larger)} ({high})"
                )
        has_tls = self.tls_cert_path, self.tls_key_path
        if any([*has_tls, self.tls_client_ca_cert_path]) and not all(has_tls):
            raise ValueError("TLS needs both --tls-cert-path and --tls-key-path")
        return self

    @model_validator(mode="after")
    def _check_http_is_closed(self) -> Self:
        is_open = not (self.api_key or is_loopback(self.hostname or LOOPBACK))
        if self.tls_client_ca_cert_path and is_open and not self.allow_anonymous:
            raise ValueError(
                "Client certificates protect only gRPC, and the model would be open over HTTP. "
                "Set --api-key, or --allow-anonymous if something else guards the HTTP port"
            )
        return self

    @model_validator(mode="after")
    def _check_nodes(self) -> Self:
        if self.node_index >= self.num_nodes:
            raise ValueError(
                f"--node-index ({self.node_index}) must be less than --num-nodes ({self.num_nodes})"
            )
        if self.num_nodes > 1 and not self.master_addr:
            raise ValueError("Several nodes need --master-addr, the leader's name or address")
        if self.num_nodes > 1 and len(self.group_secret or "") < _SHORTEST_SECRET:
            raise ValueError(
                f"Several nodes need GROUP_SECRET: the same {_SHORTEST_SECRET} or more characters "
                "on each, such as those of `openssl rand -hex 16`"
            )
        return self

    def with_gpu_defaults(self) -> Self:
        if "max_batch_prefill_tokens" in self.model_fields_set:
            return self
        return self.model_copy(update={"max_batch_prefill_tokens": _GPU_STEP_TOKENS})

    @property
    def gpu_share(self) -> float:
        return (self.cuda_memory_fraction or 1) * (self.tgi_wiggle_room or 1)

    @property
    def longest_input(self) -> int | None:
        return self.max_input_tokens or self.max_input_length

    @property
    def caps(self) -> Caps:
        return Caps(**{name: getattr(self, name) for name in Caps.__annotations__})

    @property
    def model_options(self) -> ModelOptions:
        return ModelOptions(
            quantize=self.quantize,
            rope_scaling=self.rope_scaling,
            rope_factor=self.rope_factor,
            allows_pickles=self.allow_pickled_weights,
            trusts_remote_code=self.trust_remote_code,
        )

    @property
    def logs(self) -> LogConfig:
        # TGI takes a filter such as "info,text_generation_router=debug".
        parts = [part.strip().rpartition("=") for part in self.log_level.lower().split(",")]
        ours = [
            name for target, _, name in parts if not target or target.startswith("text_generation")
        ]
        level = min((_LEVELS[name] for name in ours if name in _LEVELS), default=logging.INFO)
        return LogConfig(level, self.json_output)


def spelling(name: str) -> Spelling:
    return next(item for item in Settings.model_fields[name].metadata if isinstance(item, Spelling))


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variables(name: str) -> tuple[str, ...]:
    """In order of precedence."""
    given = spelling(name).variables
    return (name.upper(),) if given is None else given


def describe(name: str, quote: str = "") -> str:
    """What a setting means, and its default unless the description gives that in words."""
    field = Settings.model_fields[name]
    description, default = str(field.description), field.default
    if default is None or default is False or default == [] or "Default:" in description:
        return description
    return f"{description} Default: {quote}{'true' if default is True else default}{quote}."


def metavar(name: str) -> str | None:
    """What the flag takes, for `--help`."""
    if is_switch(name):
        return None
    return spelling(name).metavar or _metavar_of_type(Settings.model_fields[name].annotation)


def _metavar_of_type(kind: Any) -> str | None:
    if get_origin(kind) is Literal:
        return "|".join(get_args(kind))
    if get_args(kind):  # Annotated[X, ...] or X | None
        return _metavar_of_type(get_args(kind)[0])
    return {int: "N", Path: "PATH", bool: "true|false"}.get(kind)


def is_repeatable(name: str) -> bool:
    """Whether each repeat of its flag adds a value. Of any other flag, the last one counts."""
    return isinstance(Settings.model_fields[name].default, list)


def is_switch(name: str) -> bool:
    is_boolean = Settings.model_fields[name].annotation in (bool, bool | None)
    return is_boolean and not spelling(name).takes_value
