"""Redaction of credentials in logs, messages and summaries."""

import re
from collections.abc import Mapping

_MASK = "***"
_SECRET_KEY = re.compile(r"secret|passw|pwd|token|credential|\bsas\b|key(\.|$)", re.IGNORECASE)
_PASSWORD_IN_URI = re.compile(r"(://)[^\s/@:]*:(?!\d{1,5}/)\S*@")  # not host:port/a@b
_QUERY_VALUE = re.compile(r"([?&;][\w.-]+=)[^\s&;'\"`]+")
_URI = re.compile(r"\w:/\S+")
# Masking every "1" or "on" would corrupt the text, and the context would reveal the value.
_MIN_SECRET_LENGTH = 6


def is_secret_key(key: str) -> bool:
    """Return whether the configuration key's name suggests a credential."""
    return bool(_SECRET_KEY.search(key))


class SecretRedactor:
    """Masks URI credentials, and the values of keys such as `fs.s3a.secret.key`."""

    def __init__(self) -> None:
        self._secrets: set[str] = set()

    def register_secrets(self, pairs: Mapping[str, str]) -> None:
        """Register the values in `pairs` whose keys suggest a credential."""
        self._secrets |= {
            value
            for key, value in pairs.items()
            if is_secret_key(key) and len(value) >= _MIN_SECRET_LENGTH
        }

    def redact(self, text: str) -> str:
        """Mask the registered values, and the password and query values of every URI."""
        for value in sorted(self._secrets, key=lambda value: (-len(value), value)):
            text = text.replace(value, _MASK)
        text = _PASSWORD_IN_URI.sub(rf"\1{_MASK}@", text)
        return _URI.sub(lambda uri: _QUERY_VALUE.sub(rf"\1{_MASK}", uri[0]), text)
