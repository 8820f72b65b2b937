import asyncio
import threading
import weakref
from types import SimpleNamespace

import httpx

from plimsoll_launcher.reading import read_settings
from plimsoll_router.frontend.api.app import create_app
from plimsoll_router.frontend.requests.service import Phase, Service


def test_a_call_cancelled_while_it_waits_for_a_thread_lets_go_of_its_body():
    async def run():
        service = Service(SimpleNamespace(caps=read_settings({}, {}).settings.caps))
        may_finish, body = threading.Event(), {"a large body"}
        is_held = weakref.ref(body)
        busy = asyncio.create_task(service.prepare(10**6, may_finish.wait))
        waiting = asyncio.create_task(service.prepare(10**6, body.copy))
        del body
        assert await service.prepare(10, lambda: "small") == "small"
        assert is_held() is not None
        waiting.cancel()
        await asyncio.wait([waiting])
        try:
            assert is_held() is None
        finally:
            may_finish.set()
        await busy

    asyncio.run(run())


def test_the_event_loop_gets_a_turn_between_large_bodies():
    async def run():
        service = Service(SimpleNamespace(caps=read_settings({}, {}).settings.caps))
        first, second = threading.Event(), threading.Event()
        both = asyncio.gather(*(service.prepare(10**6, each.set) for each in (first, second)))
        await asyncio.sleep(0)
        first.wait()
        assert not second.wait(0.1)
        await both
        assert second.is_set()

    asyncio.run(run())


def test_liveness_fails_only_once_the_model_has():
    caps = read_settings({}, {}).settings.caps
    service = Service(SimpleNamespace(caps=caps, allowed_origins=[], api_keys=["Sesame"]))

    async def passes(path, phase):
        service.phase = phase
        async with httpx.AsyncClient(transport=httpx.ASGITransport(create_app(service))) as client:
            return (await client.get(f"http://router{path}")).status_code == 200

    assert [p for p in Phase if not asyncio.run(passes("/health/live", p))] == [Phase.FAILED]
    assert [p for p in Phase if asyncio.run(passes("/health", p))] == [Phase.READY]
