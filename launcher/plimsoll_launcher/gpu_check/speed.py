"""The speed of a whole model, measured through its server."""

import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from statistics import median
from typing import NamedTuple

import pynvml
import torch

from plimsoll_launcher.bench.measure import measure
from plimsoll_launcher.bench.target import Target
from plimsoll_launcher.bench.workloads import RequestOptions, Workload
from plimsoll_launcher.gpu_check.scale import Scale

# The driver averages over a sixth of a second or more.
_SAMPLE_SECONDS = 0.2


class Speeds(NamedTuple):
    """In tokens a second."""

    one_stream: float
    one_sampled_stream: float
    streams: int
    many_streams: float
    busy_percent: float | None  # of the GPU, with that many streams
    prompts: float

    def lines(self) -> Iterator[str]:
        yield f"one stream: {self.one_stream:,.1f} tokens/s"
        yield f"one stream with top-p: {self.one_sampled_stream:,.1f} tokens/s"
        busy = "" if self.busy_percent is None else f", with the GPU {self.busy_percent:.0f}% busy"
        yield f"{self.streams} streams: {self.many_streams:,.0f} tokens/s{busy}"
        yield f"prompts: {self.prompts:,.0f} tokens/s"


def measure_speeds(url: str, scale: Scale) -> Speeds:
    short, long, streams = max(2, scale.context // 128), scale.context // 4, scale.streams
    one = Workload("one stream", 1, 1, (short, short), (4 * short, 4 * short))
    # Outputs differ in length, so that most steps have new prompts among their decodes.
    many = Workload("many streams", streams, 2 * streams, (1, 4 * short), (2 * short, 6 * short))
    prompts = Workload("prompts", 4, 16, (long, long), (1, 1), judged_by="prompt")

    def speed(workload: Workload, temperature: float = 0) -> float:
        options = RequestOptions(temperature=temperature, top_p=0.9, vocab_size=scale.vocab_size)
        (result,) = measure([Target.parse(url)], [workload], options, scale.speed_rounds)
        assert result.medians, result.failures
        assert not result.failures, result.failures
        return result.throughput(result.medians)

    one_stream, sampled = speed(one), speed(one, temperature=0.7)
    with ThreadPoolExecutor(1) as thread:
        busy = _busy_percent(many_streams := thread.submit(speed, many))
    return Speeds(one_stream, sampled, streams, many_streams.result(), busy, speed(prompts))


def _busy_percent(until: Future[float]) -> float | None:
    """The median share of the time in which a kernel is running, if the driver will say."""
    samples = list[int]()
    try:
        while not samples or not until.done():
            time.sleep(_SAMPLE_SECONDS)
            samples.append(torch.cuda.utilization(0))
    except pynvml.NVMLError:
        return None
    return median(samples)
