"""The words that suggest a secret, for data that a checkpoint can omit without being wrong."""

import re
from functools import lru_cache

_SECRET_WORD_PATTERN = re.compile(
    r"(?i)(secret|token|[a-z]*passw(or)?d|pass(phrase)?|pwd|credential|cred|(api)?key|dsn|jwt"
    r"|o?auth(enticate|orization)?|bearer|cookie|login)s?"
)


@lru_cache(maxsize=4096)
def may_name_secret(name: str) -> bool:
    """Return whether a word of `name`, such as `getToken` or `_auth`, is used for secrets."""
    return any(map(_SECRET_WORD_PATTERN.fullmatch, re.findall(r"[A-Z]*[a-z]*", name)))
