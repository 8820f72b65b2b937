"""`make gpu-check REHEARSE=1`: every stage at a tiny size, on the CPU, beneath real servers.

Triton's interpreter runs the kernels, and `fake_cuda` stands in for the rest of two GPUs.
"""

import json
import os
from pathlib import Path

from plimsoll_launcher.gpu_check.command import main
from plimsoll_launcher.gpu_check.parts import PARTS
from plimsoll_launcher.gpu_check.scale import Scale
from tests.support.injected import fake_cuda

ROOT = Path(__file__).parents[2]
_SIZES = {
    1: "num_key_value_heads linear_num_key_heads n_groups",
    2: "num_attention_heads num_heads num_experts_per_tok linear_num_value_heads",
    4: "num_experts num_local_experts n_routed_experts mamba_num_heads",
    16: "head_dim linear_key_head_dim linear_value_head_dim mamba_head_dim ssm_state_size "
    "q_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim sliding_window "
    "num_position_embeddings",
    32: "hidden_size out_hidden_size intermediate_size moe_intermediate_size global_head_dim "
    "moe_shared_expert_intermediate_size kv_lora_rank",
}
TINY = Scale(
    layers=3,
    hidden_size=32,
    intermediate_size=64,
    query_heads=2,
    kv_heads=1,
    vocab_size=300,
    context=72,
    step_tokens=8,
    long_context=160,
    expert_layers=2,
    config_sizes={key: size for size, keys in _SIZES.items() for key in keys.split()}
    | {"mrope_section": [1, 1, 0]},
    speed_rounds=1,
    streams=2,
    copied_bytes=2**16,
    matmul_size=32,
    worst_case_seconds=400,
)
DEFAULTS = {
    "FAKE_CUDA": json.dumps({"count": 2}),
    "CUDA_GRAPHS": "1,4",
    "MAX_BATCH_PREFILL_TOKENS": "8",
    "MAX_BATCH_SIZE": "4",
    "MAX_BEST_OF": "1",
    "MAX_CLIENT_BATCH_SIZE": "11",
    "MAX_CONCURRENT_REQUESTS": "6",
    "PAYLOAD_LIMIT": "20000",
}


def rehearse(scale=TINY, parts=PARTS):
    path = [ROOT / "tests/support/injected", ROOT, os.environ.get("PYTHONPATH")]
    os.environ.update(
        DEFAULTS | dict(os.environ),
        CUDA_VISIBLE_DEVICES="",
        INJECTED_MODULE="fake_cuda",
        PYTHONPATH=os.pathsep.join(map(str, filter(None, path))),
    )
    fake_cuda.patch_launcher()
    main(scale, parts, is_rehearsal=True)


if __name__ == "__main__":
    rehearse()
