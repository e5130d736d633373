"""Which of aten's operators are known to do no dense arithmetic. A zero needs that proof."""

import re
import tomllib
from functools import cache

from torchflops.analysis.data import DATA


@cache
def operator_classes() -> dict[str, frozenset[str]]:
    lists = tomllib.loads((DATA / "operators.toml").read_text("utf-8"))
    return {kind: frozenset(names.split()) for kind, names in lists.items()}


def listed_name(operator: str) -> str:
    name = operator.removeprefix("aten::")
    return name if name.endswith("__") else name.removesuffix("_")


def may_do_arithmetic(operator: str) -> bool:
    return operator.startswith("aten::") and listed_name(operator) not in operator_classes()["without_arithmetic"]


def is_unknown_library_operator(operator: str) -> bool:
    """Another library's operator may do anything, unless it is listed."""
    return not _harmless_operators().match(operator)


@cache
def _harmless_operators() -> re.Pattern[str]:
    return re.compile("|".join(each.replace("*", r"\w*") + "$" for each in operator_classes()["harmless_elsewhere"]))
