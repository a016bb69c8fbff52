"""The update rules: their interface, their registry, and one file for each.

Shapes: n tokens, c chunks of C tokens, f the MLP's intermediate size, d the hidden size.
No function changes a tensor that it is given, so a snapshot may share the old one.
"""

from ttt.rules.base import Chunk, Rule, State
from ttt.rules.registry import PAPER_RULE, STOCK_RULE, load_plugin, real_name, register_rule, rule_class, rule_names

__all__ = [
    "PAPER_RULE",
    "STOCK_RULE",
    "Chunk",
    "Rule",
    "State",
    "load_plugin",
    "real_name",
    "register_rule",
    "rule_class",
    "rule_names",
]
