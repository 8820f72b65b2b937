"""The alert rules on made-up series, and the values that change them."""

import re
from pathlib import Path

import pytest
import yaml

from tests.deploy.chart import ALERTS, only, render
from tests.deploy.programs import DEPLOY, RefusedError, run

pytestmark = pytest.mark.deploy
ALERT_TESTS = Path(__file__).with_name("alert_tests.yaml")


def rule_file(**alerts):
    values = {"serviceMonitor": {"enabled": True}, "alerts": {"enabled": True} | alerts}
    return only(render(values), "PrometheusRule")["spec"]


def rules(**alerts):
    (group,) = rule_file(**alerts)["groups"]
    return {rule["alert"]: rule for rule in group["rules"]}


def test_every_alert_fires_when_it_should():
    assert "SUCCESS" in run("promtool", "test", "rules", ALERT_TESTS)
    assert set(re.findall(r'alertname="(\w+)"', ALERT_TESTS.read_text())) == set(ALERTS)


def test_a_threshold_replaces_the_default_and_nothing_else(tmp_path):
    thresholds = {
        "PlimsollPodRestarting": (5, {">= 3": ">= 5", "> 3": "> 5"}),
        "PlimsollRequestsFailing": (0, {"> 0.01": "> 0"}),
        "PlimsollOverloaded": (0.5, {"> 0.01": "> 0.5"}),
        "PlimsollQueueSlow": (0.25, {"> 10": "> 0.25"}),
        "PlimsollQueueStalled": (120, {"> 30": "> 120"}),
        "PlimsollRequestsAbandoned": (0.5, {"> 0.05": "> 0.5"}),
        "PlimsollWrongKeys": (2_000_000, {"> 20": "> 2000000"}),
        "PlimsollRecomputing": (1, {"> 0.2": "> 1"}),
        "PlimsollMemoryMarginSpent": (0.1, {"< 0.25": "< 0.1"}),
    }
    expected = rules()
    for name, (_, changes) in thresholds.items():
        for old, new in changes.items():
            assert old in expected[name]["expr"]
            expected[name]["expr"] = expected[name]["expr"].replace(old, new)
    custom = {name: {"threshold": number} for name, (number, _) in thresholds.items()}
    assert rules(customRules=custom) == expected
    (tmp_path / "rules").write_text(yaml.safe_dump(rule_file(customRules=custom)))
    assert "SUCCESS" in run("promtool", "check", "rules", tmp_path / "rules")


def test_alerts_take_durations_and_labels_and_can_be_turned_off():
    found = rules(
        customRules={"PlimsollQueueSlow": {"for": "1h30m", "severity": "page"}},
        disabled={"PlimsollRecomputing": True, "PlimsollOverloaded": False},
        additionalRuleLabels={"team": "platform"},
    )
    expected = rules()
    del expected["PlimsollRecomputing"]
    for rule in expected.values():
        rule["labels"]["team"] = "platform"
    expected["PlimsollQueueSlow"]["for"] = "1h30m"
    expected["PlimsollQueueSlow"]["labels"]["severity"] = "page"
    assert found == expected


@pytest.mark.parametrize(
    ("alerts", "message"),
    [
        ({"customRules": {"QueueSlow": {"for": "1m"}}}, "not an alert.*PlimsollQueueSlow"),
        ({"disabled": {"plimsollOverloaded": True}}, "not an alert.*PlimsollOverloaded"),
        ({"customRules": {"PlimsollUnavailable": {"threshold": 1}}}, "that alert has none"),
        ({"customRules": {"PlimsollOverloaded": {"threshold": 5}}}, "a share from 0 to 1"),
        ({"customRules": {"PlimsollQueueSlow": {"threshold": "10s"}}}, "threshold.*want number"),
        ({"customRules": {"PlimsollQueueSlow": {"for": "5 min"}}}, "PlimsollQueueSlow.for"),
        ({"customRules": {"PlimsollQueueSlow": {"treshold": 1}}}, "treshold"),
        ({"additionalRuleLabels": {"on-call": "a"}}, "on-call"),
    ],
)
def test_a_change_that_cannot_work_is_refused(alerts, message):
    with pytest.raises(RefusedError, match=message):
        rules(**alerts)


def test_the_manual_has_every_alert():
    manual = (DEPLOY.parent / "docs/deployment.md").read_text()
    assert set(re.findall(r"^\| `(Plimsoll\w+)`", manual, re.MULTILINE)) == set(ALERTS)
