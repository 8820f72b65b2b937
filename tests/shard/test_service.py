import sys
import threading
from queue import SimpleQueue

import pytest

from plimsoll_proto import shard_pb2 as pb
from plimsoll_shard.devices.device import open_device
from plimsoll_shard.service import PlanGapError, Service
from plimsoll_shard.shard import Shard
from tests.support.local_shard import shard_config


@pytest.mark.parametrize("numbers", [[0, 1, 1], [2, 2], range(1, 20)], ids=str)
def test_a_lost_or_repeated_plan_is_fatal(tiny_model, monkeypatch, numbers):
    monkeypatch.setattr("gc.freeze", lambda: None)
    config = shard_config(tiny_model)
    service = Service(Shard(config, open_device(config)), sends_results=False, on_failure=None)
    service._warmup_requests.put(pb.WarmupRequest())
    for number in numbers:
        service._plans.put(
            (pb.StepPlan(number=number, spans=[0, 0, 1], token_ids=[5]), SimpleQueue())
        )
    with pytest.raises(PlanGapError):
        service.work()


@pytest.mark.parametrize("sends_results", [True, False])
def test_an_error_of_the_device_is_fatal_on_any_rank(sends_results):
    service = Service(None, sends_results, on_failure=sys.exit)
    plans = iter([pb.StepPlan()])
    threading.Thread(target=lambda: service._plans.get()[1].put(lambda: 1 / 0)).start()
    with pytest.raises(SystemExit, match="division by zero"):
        next(service.Decode(plans, None))
