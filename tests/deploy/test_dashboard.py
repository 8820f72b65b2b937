"""The dashboard's layout, and its totals through what happens to pods."""

import itertools

import pytest
import yaml

from tests.deploy.programs import run
from tests.deploy.prometheus import DASHBOARD, queries

pytestmark = pytest.mark.deploy
# By caller: its counter in each pod, minute by minute, and its tokens from minute 10.5 to 20.5.
HISTORIES = {
    "steady": (["1000+7x20"], 70),
    "idle": (["1000x20"], 0),
    "first-seen-with-tokens": (["_x15 40 45x4"], 45),
    "replaced-pod": (["1000+1x13 stale", "_x15 0+5x5"], 3 + 25),
    "pod-gone-before": (["1000+1x5 stale", "0+1x20"], 10),
    "missed-scrapes": (["1000 1000 stale _x9 1030x3 stale 1050x3"], 50),
    "restarted-as-the-range-began": (["1000x10 2+1x9"], 11),
    # The estimate: 8 tokens in the 9 minutes between its samples, stretched to 10 minutes.
    "restarted": (["1000+1x14 0+1x5"], 9),
}


@pytest.mark.parametrize("kind", ["prompt", "cached", "generated"])
def test_a_callers_total_survives_changes_of_pods(kind, tmp_path):
    variables = {"namespace": "a", "job": "b", "pod": ".*", "__range": "600s"}
    (query,) = queries(f"{kind.title()} tokens, by caller", variables)
    name = f"plimsoll_caller_{kind}_tokens_total"
    series = [
        {"series": f'{name}{{namespace="a", job="b", pod="{pod}", caller="{caller}"}}', "values": v}
        for caller, (pods, _) in HISTORIES.items()
        for pod, v in enumerate(pods)
    ]
    totals = [{"labels": f'{{caller="{c}"}}', "value": n} for c, (_, n) in HISTORIES.items()]
    check = {"expr": query, "eval_time": "20m30s", "exp_samples": totals}
    test = {"interval": "1m", "input_series": series, "promql_expr_test": [check]}
    (tmp_path / "test").write_text(yaml.safe_dump({"tests": [test]}))
    assert "SUCCESS" in run("promtool", "test", "rules", tmp_path / "test")


def test_panels_have_their_own_ids_and_places():
    panels = DASHBOARD["panels"]
    assert len({panel["id"] for panel in panels}) == len(panels)
    cells = [
        cell
        for at in (panel["gridPos"] for panel in panels)
        for cell in itertools.product(
            range(at["x"], at["x"] + at["w"]), range(at["y"], at["y"] + at["h"])
        )
    ]
    assert len(set(cells)) == len(cells)
