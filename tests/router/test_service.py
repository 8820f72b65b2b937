import asyncio
from types import SimpleNamespace

import httpx

from plimsoll_launcher.settings.parsing import read_settings
from plimsoll_router.frontend.api.app import create_app
from plimsoll_router.frontend.requests.service import Phase, Service


def test_liveness_fails_only_once_the_model_has():
    caps = read_settings({}, {}).settings.caps
    service = Service(SimpleNamespace(caps=caps, allowed_origins=[], api_keys=["Sesame"]))

    async def passes(path, phase):
        service.phase = phase
        async with httpx.AsyncClient(transport=httpx.ASGITransport(create_app(service))) as client:
            return (await client.get(f"http://router{path}")).status_code == 200

    assert [p for p in Phase if not asyncio.run(passes("/health/live", p))] == [Phase.FAILED]
    assert [p for p in Phase if asyncio.run(passes("/health", p))] == [Phase.READY]
