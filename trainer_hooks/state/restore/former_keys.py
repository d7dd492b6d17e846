"""Release 0.1.0 kept `torch.compile`'s prefix in the keys of a module that Fabric had wrapped."""

from collections.abc import Mapping

from trainer_hooks.state.encoding.values import Node


def with_current_keys(node: Node, renamed: Mapping[str, str]) -> Node:
    """Returns a module's or an optimizer's node. Its tensors still say where they are stored."""
    if not renamed or not isinstance(node, dict):
        return node
    node = dict(node)
    for table in node.keys() & {"items", "ties", "state"}:
        node[table] = {renamed.get(key, key): value for key, value in node[table].items()}
    if "ties" in node:
        node["ties"] = {key: renamed.get(first, first) for key, first in node["ties"].items()}
    if "groups" in node:
        node["groups"] = [[renamed.get(key, key) for key in group] for group in node["groups"]]
    return node
