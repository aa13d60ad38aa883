"""Takes out of a text what must not reach a file or the console: a record is uploaded, attached and shared."""

from __future__ import annotations

import contextlib
import io
import re
import tokenize
from typing import Any

MASK = "***"
# A password may itself have a slash or an at sign, so it reaches to the last at sign.
_PASSWORD = re.compile(r"(://[^\s:/]*:)(\S+)@")
# Over HTTP a name without a password is a token. Elsewhere it is an account or a container.
_TOKEN = re.compile(r"(https?://)[^\s:/]+@")
# A signed URL has its signature in the query.
_QUERY = re.compile(r"(://[^\s?]*\?)[^\s'\";,)]+")
_MOST_SOURCE_CHARS = 200
# A number with more digits than this may be an account or a key.
_MOST_DIGITS = 5


def without_credentials(text: str) -> str:
    """Masks the passwords, tokens and queries of the URLs in the text."""
    if "://" not in text:
        return text
    text = _PASSWORD.sub(rf"\1{MASK}@", text)
    text = _TOKEN.sub(rf"\1{MASK}@", text)
    return _QUERY.sub(rf"\1{MASK}", text)


def password_in(url: str) -> str | None:
    found = _PASSWORD.search(url)
    return found[2] if found else None


def all_without_credentials(value: Any) -> Any:
    """Masks the credentials in each text of a value that is to be written as JSON."""
    if isinstance(value, str):
        return without_credentials(value)
    if isinstance(value, dict):
        return {key: all_without_credentials(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [all_without_credentials(each) for each in value]
    return value


def statement(line: str) -> str:
    """A line of source without its comment. With several statements, strings and long numbers are masked."""
    line = line.strip()
    tokens: list[tokenize.TokenInfo] = []
    # The line may be a part of a longer statement. The tokens before the error are still right.
    with contextlib.suppress(tokenize.TokenError, SyntaxError):
        tokens.extend(tokenize.generate_tokens(io.StringIO(line[: 2 * _MOST_SOURCE_CHARS]).readline))
    has_several = any(token.exact_type == tokenize.SEMI for token in tokens)
    for token in reversed(tokens):
        _, start = token.start
        _, end = token.end
        if token.type == tokenize.COMMENT:
            line = line[:start].rstrip()
        elif has_several and _may_be_secret(token):
            line = f'{line[:start]}"{MASK}"{line[end:]}'
    return without_credentials(line)[:_MOST_SOURCE_CHARS]


def _may_be_secret(token: tokenize.TokenInfo) -> bool:
    return token.type == tokenize.STRING or (token.type == tokenize.NUMBER and len(token.string) > _MOST_DIGITS)
