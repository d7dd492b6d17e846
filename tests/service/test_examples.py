"""The example config, the alert rules and the dashboard."""

import re
import shutil
from pathlib import Path

import pytest
import yaml

from ftd.daemon.config import ClusterConfig, Config, load_config
from tests.service import monitoring
from tests.service.support import CHECKOUT, require, run

EXAMPLE = CHECKOUT / "packaging/ftd.toml"


@pytest.fixture
def promtool():
    unpacked = shutil.which(CHECKOUT / ".tools/promtool/usr/bin/promtool")
    return require(shutil.which("promtool") or unpacked, "promtool: run scripts/install-promtool")


def test_the_example_config_sets_nothing_and_its_comments_are_true(tmp_path):
    assert load_config(str(EXAMPLE)) == Config()

    def uncommented(lines):
        (tmp_path / "ftd.toml").write_text(re.sub(lines, "", EXAMPLE.read_text(), flags=re.M))
        return load_config(str(tmp_path / "ftd.toml"))

    cluster = ClusterConfig(key_file=str(tmp_path / "cluster.key"))
    assert uncommented(r"^#(?=\S)(?!.*# example)") == Config(cluster=cluster)
    with_examples = uncommented(r"^#(?=\S)")
    assert with_examples.cluster.seeds and with_examples.incidents.command


def test_each_alert_fires_for_its_fault_and_not_for_a_near_miss(promtool, tmp_path):
    # All as text: 0x6 is seven zeros, not a number in hex.
    cases = yaml.load(Path(__file__).with_name("alert_cases.yml").read_text(), yaml.BaseLoader)
    assert cases.keys() == {rule["alert"] for rule in monitoring.alert_rules()}

    def scenario(alert, series, expected):
        query = f'count(ALERTS{{alertname="{alert}", alertstate="firing"}}) or vector(0)'
        when = cases[alert]["after"]
        return {
            "name": alert,
            "interval": "1m",
            "input_series": [{"series": name, "values": values} for name, values in series.items()],
            "promql_expr_test": [
                {"expr": query, "eval_time": when, "exp_samples": [{"value": expected}]}
            ],
        }

    tests = [scenario(alert, case["fires"], 1) for alert, case in cases.items()]
    tests += [scenario(alert, case["quiet"], 0) for alert, case in cases.items()]
    file = tmp_path / "tests.yml"
    file.write_text(yaml.dump({"rule_files": [str(monitoring.ALERTS)], "tests": tests}))
    run(promtool, "check", "rules", monitoring.ALERTS)
    run(promtool, "test", "rules", file)


def test_the_dashboards_queries_are_promql(promtool, tmp_path):
    queries = enumerate(monitoring.dashboard_queries())
    rules = [{"record": f"query_{number}", "expr": query} for number, (query, _) in queries]
    file = tmp_path / "rules.yml"
    file.write_text(yaml.dump({"groups": [{"name": "dashboard", "rules": rules}]}))
    assert f"SUCCESS: {len(rules)} rules" in run(promtool, "check", "rules", file).stdout


def test_names_are_found_wherever_a_query_has_them():
    query = 'sum by (a, b) (rate(x_total{c!="y z"}[5m])) > bool 2 unless w or vector(0)'
    assert monitoring.names_in(query, "{{d}} {{ $labels.e }} {{ $value }}") == (
        {"x_total", "w"},
        set("abcde"),
    )
    unknown = monitoring.unknown_names({"ftd_host_health": {"node"}})
    assert {"ftd_job_step", "ftd_host_health{host}"} <= unknown and "ftd_host_health" not in unknown
