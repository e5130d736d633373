"""Many patterns tried in one pass. Python's `re` takes ten times as long, both to compile them and for each name."""

from collections.abc import Mapping
from typing import Generic, TypeVar

import re2

K = TypeVar("K")


class Patterns(Generic[K]):
    """In RE2's syntax, which cannot look ahead or behind. White space in them is ignored."""

    def __init__(self, patterns: Mapping[K, str]) -> None:
        options = re2.Options()
        options.encoding = re2.Options.Encoding.LATIN1
        self._keys, self._set = list(patterns), re2.Set.SearchSet(options)
        for pattern in patterns.values():
            self._set.Add("".join(pattern.split()))
        self._set.Compile()

    def matching(self, text: str) -> list[K]:
        """The keys of those that are found anywhere in the text, in their order."""
        found = self._set.Match(text.encode(errors="replace"))
        return [self._keys[index] for index in sorted(found)] if found else []
