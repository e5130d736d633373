"""Mends the invalid JSON that stock torch exports. Kineto pastes names, metadata and numbers in unescaped."""

import json
import re
from collections.abc import Iterator

_STRING = rb'"(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+"'
_AFTER_NAME = rb',\s+"(?:pid|ph)": '
_BROKEN_NAME = re.compile(rb'("name": )(?!%s(?:%s|,?\s*[\r\n]))"(.*)"(?=%s)' % (_STRING, _AFTER_NAME, _AFTER_NAME))
# Metadata and thread names have a line each; an event's own keys share theirs.
_BROKEN_LINE = re.compile(rb'(\n *"(?!ph")[^"\n]*": )(?!%s,?\r?\n)"(.*)"(?=,?\r?\n)' % _STRING)
# A keyword argument's text ends where the next key or the end of the object follows.
_VALUE_END = rb'\s*(?:,\s*"[^"\n]*":|\s*[}\r\n]|,\s*[\r\n])'
_BROKEN_VALUE = re.compile(rb'(": )(?!%s%s)"(.*?)"(?=%s)' % (_STRING, _VALUE_END, _VALUE_END))
_NOT_FINITE = re.compile(
    rb'((?:[^"iInN-]++|"(?:[^"\\]++|\\.)*+"|-(?![iInN])|null)*+)(?:(-?)(inf(?:inity)?|nan)|(.|\Z))', re.I | re.S
)


def repairs(document: bytes) -> Iterator[bytes]:
    """The document after each further repair. The least invasive come first."""
    document = document.decode(errors="replace").encode()
    document = _BROKEN_NAME.sub(_quoted, document)
    yield (document := _BROKEN_LINE.sub(_quoted_unless_valid, document))
    yield _NOT_FINITE.sub(_number_as_text, document)
    yield _NOT_FINITE.sub(_number_as_text, _BROKEN_VALUE.sub(_quoted, document))


def _quoted(match: re.Match[bytes]) -> bytes:
    return match[1] + json.dumps(match[2].decode()).encode()


def _quoted_unless_valid(match: re.Match[bytes]) -> bytes:
    try:
        json.loads(b"{%s}" % match[0])
    except ValueError:
        return _quoted(match)
    return match[0]


def _number_as_text(match: re.Match[bytes]) -> bytes:
    return b'%s"%s%s"' % (match[1], match[2], match[3]) if match[3] else match[0]
