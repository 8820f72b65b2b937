import asyncio
import threading
import weakref
from types import SimpleNamespace

from plimsoll_launcher.reading import read_settings
from plimsoll_router.service import Service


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
