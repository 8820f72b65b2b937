from plimsoll_router.frontend.requests.service import Phase, Service
from tests.router.transport.harness import call_app, config_with


def test_liveness_fails_only_once_the_model_has():
    service = Service(config_with(api_key=["Sesame"]))

    def passes(path, phase):
        service.phase = phase
        return call_app(service, "GET", path).status_code == 200

    assert [p for p in Phase if not passes("/health/live", p)] == [Phase.FAILED]
    assert [p for p in Phase if passes("/health", p)] == [Phase.READY]
