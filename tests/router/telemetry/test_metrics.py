import re
import time
from collections import defaultdict

import pytest
from prometheus_client.parser import text_string_to_metric_families

from plimsoll_router.messages import SchedulerStats, StepStats
from plimsoll_router.telemetry.callers import MAX_LABELLED_CALLERS, CallerMetrics
from plimsoll_router.telemetry.scheduler import load_series, scheduler_series
from plimsoll_router.telemetry.series import Histogram, histograms
from plimsoll_router.telemetry.steps import StepMetrics
from tests.support.capacities import full, pool_of, window
from tests.support.checkpoints import VOCAB_SIZE, save_tiny
from tests.support.oracle import random_prompt
from tests.support.server import ForkedServer, Server, greedy, wait_until

PREFILL, DECODE = {"method": "prefill"}, {"method": "decode"}
# Every series that TGI's Grafana dashboard selects, with the labels that it selects by.
DASHBOARD = [
    *((f"tgi_request_{name}", {}) for name in ("count", "success", "failure")),
    *((f"tgi_batch_{name}", {}) for name in ("current_size", "current_max_tokens", "concat")),
    ("tgi_queue_size", {}),
    ("tgi_request_generated_tokens_sum", {}),
    ("tgi_request_generated_tokens_count", {}),
    *(
        (f"tgi_request_{name}_bucket", {})
        for name in ("duration", "queue_duration", "mean_time_per_token_duration")
    ),
    *(
        (f"tgi_request_{name}_bucket", {})
        for name in ("input_length", "generated_tokens", "skipped_tokens")
    ),
    ("tgi_batch_inference_duration_bucket", PREFILL),
    *(
        (f"tgi_batch_{stage}_duration_bucket", DECODE)
        for stage in ("inference", "forward", "decode", "filter", "concat")
    ),
]


class Scrape:
    def __init__(self, text):
        self.samples = defaultdict(list)
        # Unlike Prometheus, this parser adds `_total` to a counter that lacks it.
        untyped = re.sub(r"(# TYPE tgi_\w+) counter", r"\1 untyped", text)
        for family in text_string_to_metric_families(untyped):
            for sample in family.samples:
                self.samples[sample.name].append(sample)

    def select(self, name, **labels):
        return [s for s in self.samples[name] if labels.items() <= s.labels.items()]

    def __call__(self, name, **labels):
        return sum(sample.value for sample in self.select(name, **labels))


def scrape(server):
    return Scrape(server.http.get("/metrics").text)


def test_tgis_dashboard_finds_its_series_in_tgis_buckets(tiny_server):
    now = scrape(tiny_server)
    assert [name for name, labels in DASHBOARD if not now.select(name, **labels)] == []

    def edges(name):
        *finite, last = [sample.labels["le"] for sample in now.select(f"{name}_bucket")]
        assert last == "+Inf"
        return finite

    seconds = edges("tgi_request_duration")
    assert list(map(float, seconds)) == pytest.approx([1e-4 * 1.5**k for k in range(1, 36)])
    assert edges("tgi_batch_next_size") == [str(size) for size in range(1, 1025)]
    for name, limit in ("input_length", 2047), ("generated_tokens", 2048), ("max_new_tokens", 2048):
        expected = [limit * count / 100 for count in range(1, 101)]
        assert list(map(float, edges(f"tgi_request_{name}"))) == pytest.approx(expected)
    shape = {"block_size": "32", "num_gpu_blocks": str(16_384 // 32)}
    assert now("vllm:cache_config_info", **shape) == now("plimsoll_ready") == 1


def test_every_series_has_a_type_and_tgis_counters_keep_their_names(tiny_server):
    page = tiny_server.http.get("/metrics").text
    types = dict(re.findall(r"# TYPE (\S+) (\w+)", page))
    assert set(types.values()) == {"counter", "gauge", "histogram"}
    for name in "request_count", "request_failure", "batch_inference_count", "batch_concat":
        assert types[f"tgi_{name}"] == "counter"
        assert re.search(rf"^tgi_{name}[ {{]", page, re.MULTILINE)


def test_eight_choices_of_a_cold_prompt_count_as_one_prompt_and_no_cache_hit(tiny_server):
    body = greedy(random_prompt(200, VOCAB_SIZE, seed=88), 3, n=8)
    for cached in 0, 192:
        before = scrape(tiny_server)
        usage = tiny_server.post("/v1/completions", **body)["usage"]
        after = scrape(tiny_server)
        assert usage["prompt_tokens_details"]["cached_tokens"] == cached
        expected = [usage["prompt_tokens"], cached, usage["completion_tokens"]]
        for prefix in "plimsoll", "plimsoll_caller":
            names = [f"{prefix}_{kind}_tokens_total" for kind in ("prompt", "cached", "generated")]
            assert [after(name) - before(name) for name in names] == expected


def test_callers_beyond_the_limit_share_one_label():
    metrics = CallerMetrics()
    for index in range(MAX_LABELLED_CALLERS + 50):
        metrics.usage_of(f"100%{index}").prompt_tokens += 2
    now = Scrape(b"".join(metrics.series()).decode())
    assert len(now.select("plimsoll_caller_prompt_tokens_total")) == MAX_LABELLED_CALLERS + 1
    assert now("plimsoll_caller_prompt_tokens_total", caller="other") == 100
    assert now("plimsoll_prompt_tokens_total") == 2 * (MAX_LABELLED_CALLERS + 50)


def test_requests_are_counted_and_timed_once_each(tiny_server):
    tiny_server.wait_until_idle()
    before, began = scrape(tiny_server), time.monotonic()
    tiny_server.stream("/v1/completions", **greedy([5] * 40, 30, n=2, stream=True))
    chat = {"messages": [{"role": "user", "content": "Ahoy"}], "ignore_eos": True}
    usage = tiny_server.post("/v1/chat/completions", max_tokens=7, **chat)["usage"]
    assert tiny_server.http.post("/v1/chat/completions", json=chat | {"n": 0}).status_code == 400
    tiny_server.post("/tokenize", inputs="generates nothing")
    seconds = time.monotonic() - began
    tiny_server.wait_until_idle()
    after = scrape(tiny_server)

    def added(name, **labels):
        return after(name, **labels) - before(name, **labels)

    assert (added("tgi_request_count"), added("tgi_request_success")) == (3, 2)
    assert added("tgi_request_failure", err="validation") == added("tgi_request_failure") == 1
    assert added("tgi_request_input_length_sum") == 2 * 40 + usage["prompt_tokens"]
    assert added("tgi_request_generated_tokens_sum") == 67
    assert added("tgi_request_generated_tokens_bucket", le="20.48") == 1
    assert added("plimsoll_generated_tokens_total") == 67
    assert added("tgi_request_skipped_tokens_bucket", le="0") == 67
    assert added("plimsoll_time_between_tokens_seconds_count") == 67 - 3
    assert added("tgi_batch_next_size_sum") == 3

    steps = added("tgi_batch_inference_count")
    assert added("tgi_batch_inference_success") == steps >= 37
    for stage in "inference", "forward", "filter":
        assert added(f"tgi_batch_{stage}_duration_count") == steps
    stages = [added(f"tgi_request_{s}_duration_sum") for s in ("validation", "queue", "inference")]
    assert min(stages) > 0
    assert sum(stages) == pytest.approx(added("tgi_request_duration_sum"))
    assert added("tgi_batch_inference_duration_sum") <= sum(stages) <= seconds

    labels = {"gen_ai_provider_name": "plimsoll", "gen_ai_request_model": "tiny"}
    for name in "time_to_first_token", "time_per_output_token":
        for operation in "chat", "text_completion":
            labels["gen_ai_operation_name"] = operation
            assert added(f"gen_ai_server_{name}_seconds_count", **labels) == 1

    def vllm(name, **labels):
        return added(f"vllm:{name}", model_name="tiny", engine="0", **labels)

    assert vllm("request_success_total", finished_reason="length") == 3
    assert vllm("prompt_tokens_total") == 40 + usage["prompt_tokens"]
    assert vllm("generation_tokens_total") == vllm("request_generation_tokens_sum") == 67
    assert vllm("request_generation_tokens_bucket", le="10.0") == 1
    assert vllm("request_max_num_generation_tokens_sum") == 30 + 7
    assert vllm("inter_token_latency_seconds_count") == 67 - 3
    assert vllm("iteration_tokens_total_count") == steps
    assert vllm("time_to_first_token_seconds_count") == 2
    times = [vllm(f"request_{s}_time_seconds_sum") for s in ("queue", "prefill", "decode")]
    assert sum(times) == pytest.approx(sum(stages[1:]))
    assert vllm("e2e_request_latency_seconds_sum") == pytest.approx(sum(stages))

    whole = "gen_ai_server_request_duration_seconds_count"
    assert added(whole) == 3
    assert added(whole, gen_ai_operation_name="chat", error_type="validation") == 1


def test_headroom_is_the_limit_less_what_the_processes_hold(tiny_model):
    # Not on a shared server: `private` counts the same pages again for every grammar worker.
    with Server(tiny_model, max_batch_total_tokens=16_384) as server:
        (grammars,) = server.children("plimsoll_router.grammar.worker")
        server.post("/v1/completions", prompt="x", guided_regex="aft")
        wait_until(lambda: len(grammars.children()) == 1)  # the trial's worker has gone
        each = [process.memory_info() for process in (server.process, *server.children())]
        now = scrape(server)  # the first, so its reading is fresh
    held = now("plimsoll_memory_limit_bytes") - now("plimsoll_memory_headroom_bytes")
    private = sum(info.rss - info.shared for info in each)
    assert private + max(info.shared for info in each) < held < sum(info.rss for info in each)


@pytest.mark.parametrize("groups", [[full()], [full(2), window(128, 5)]], ids=["full", "mixed"])
def test_a_block_in_the_metrics_is_32_tokens_in_all_layers(groups):
    pages = sum(group.pages_per_block for group in groups)
    capacity = pool_of(100 * pages, 1000, groups)
    stats = SchedulerStats(used_pages=25 * pages, swapped_pages=pages, swapped_out_pages=3 * pages)
    series = *load_series(stats, capacity, "tiny"), *scheduler_series(stats, capacity)
    now = Scrape(b"".join(series).decode())
    assert now("vllm:cache_config_info", block_size="32", num_gpu_blocks="100") == 1
    assert now("vllm:kv_cache_usage_perc") == 0.25
    assert (now("tgi_batch_current_max_tokens"), now("tgi_batch_max_total_tokens")) == (800, 3200)
    assert (now("plimsoll_swapped_blocks"), now("plimsoll_swapped_out_blocks_total")) == (1, 3)


def test_a_model_with_windows_says_how_many_of_the_longest_sequences_fit(tmp_path):
    save_tiny(tmp_path, "gemma3_text", sliding_window=64, sliding_window_pattern=2)
    flags = {"max_total_tokens": 512, "max_batch_prefill_tokens": 64, "max_batch_size": 8}
    with ForkedServer(tmp_path, max_batch_total_tokens=2048, **flags) as server:
        assert server.info["max_batch_total_tokens"] == 2048
        assert scrape(server)("tgi_batch_max_total_tokens") == 2048
        # Of 128 pages, each takes 16 for its full layer and 3 for its window.
        assert "Sequences of 512 tokens that fit in the pool at once: 6." in server.log


def test_a_step_with_drafts_counts_the_tokens_beyond_the_first():
    metrics, step = StepMetrics(), StepStats(False, 0, 2, 0, 0, 0, 0, False, None)
    metrics.set_draft_tokens(3)
    metrics.observe_tokens(step, earlier=[1, 2, 2, None], seconds=0)
    now = Scrape(b"".join(metrics.series()).decode())
    counts = [sample.value for sample in now.select("tgi_request_skipped_tokens_bucket")]
    assert counts == [1, 1, 2, 2, 2]


def test_any_model_name_can_be_a_label():
    name = '100% "odd" \\ %s NaN\n船'
    histogram = Histogram("wait", "Help", [1, 2], model=name)
    for value in 1, 1.5, 9:
        histogram.observe(value)
    now = Scrape(b"".join(histograms(histogram)).decode())
    assert [sample.value for sample in now.select("wait_bucket", model=name)] == [1, 2, 3]
    assert (now("wait_count"), now("wait_sum")) == (3, 11.5)
