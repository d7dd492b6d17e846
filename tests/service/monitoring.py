"""What the shipped alert rules and dashboard ask of Prometheus."""

import json
import re

import yaml

from tests.service.support import CHECKOUT

ALERTS = CHECKOUT / "packaging/alerts.yml"
DASHBOARD = CHECKOUT / "packaging/dashboard.json"
# Prometheus adds these as it scrapes.
OWN_METRICS, OWN_LABELS = {"up"}, {"job", "instance"}


def alert_rules():
    groups = yaml.safe_load(ALERTS.read_text())["groups"]
    return [rule for group in groups for rule in group["rules"]]


def dashboard_queries():
    """Each panel's and variable's query, with the text that shows its labels."""
    dashboard = json.loads(DASHBOARD.read_text())
    for panel in dashboard["panels"]:
        for target in panel.get("targets", ()):
            yield target["expr"], target.get("legendFormat", "")
    for variable in dashboard["templating"]["list"]:
        if variable["type"] == "query":
            metric, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
            yield metric, "{{" + label + "}}"


def names_in(query, text):
    """The metrics and the labels that a query and the text beside it rely on."""
    query = re.sub(r'"[^"]*"|\[\w+\]', "", query)
    label_lists = r"\{[^}]*\}|\bby \([^)]*\)"
    labels = set(re.findall(r"\w+", " ".join(re.findall(label_lists, query)))) - {"by"}
    labels.update(re.findall(r"\{\{(?: \$labels\.)?(\w+)", text))
    words = re.findall(r"\b[a-z_]\w*\b(?! *\()", re.sub(label_lists, "", query))
    return set(words) - {"and", "or", "unless", "bool"}, labels


def unknown_names(exported):
    """What they use, and is not among `exported`: the labels of each metric."""
    rules = [(rule["expr"], str(rule["annotations"])) for rule in alert_rules()]
    unknown = set()
    for query, text in [*rules, *dashboard_queries()]:
        metrics, labels = names_in(query, text)
        assert metrics, query
        unknown |= metrics - OWN_METRICS - exported.keys()
        for metric in metrics & exported.keys():
            unknown |= {f"{metric}{{{label}}}" for label in labels - OWN_LABELS - exported[metric]}
    return unknown
