"""Parses the `REMOTE` setting, and keeps its credentials out of messages and file names."""

import os
import re
import textwrap
from dataclasses import dataclass, field
from urllib.parse import quote, unquote, urlencode

from nbcheckpoint.errors import RemoteError
from nbcheckpoint.storage.filesystem import make_safe_name

_DEFAULT_KEY_PREFIX = "nbcheckpoint"
_MAX_ERROR_LENGTH = 300

# Unlike `urlsplit`, this finds the end of a password that contains an unescaped `/`, `#` or `@`.
_URL_PATTERN = re.compile(
    r"""(?P<scheme>[\w+.-]+)://
    (?:(?P<user>[^:/?]*)(?::(?P<password>.*?))?@)??
    (?P<host>(?:\[[^]]*\]|[^:@/?]|:\d+(?=[,/?]|$))*)
    (?P<path>/(?(password)[^?@]*|(?:(?<!\d/)[^?]*|[^?@]*)))?
    (?:\?(?P<query>\w+=.*))?""",
    re.VERBOSE | re.DOTALL,
)
_SECRET_OPTION_PATTERN = re.compile("password|secret|key|token|sas|sig", re.IGNORECASE)


@dataclass(frozen=True, repr=False)
class RemoteURL:
    """The unescaped components of a remote's URL. `str` and `repr` omit credentials and options."""

    scheme: str
    host: str = ""
    path: str = ""
    user: str = ""
    password: str = ""
    options: dict[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        return self.path if self.scheme == "file" else f"{self.scheme}://{self.host}{self.path}"

    @property
    def identifier(self) -> str:
        """A file name that identifies this remote and does not depend on the credentials."""
        public_options = sorted(
            f"{name}={value}"
            for name, value in self.options.items()
            if not _SECRET_OPTION_PATTERN.search(name)
        )
        return make_safe_name(self.scheme, repr(self), *public_options)

    @property
    def key_prefix(self) -> str:
        """The `prefix` option, which separates remotes that share a database."""
        return self.options.get("prefix", _DEFAULT_KEY_PREFIX)

    @property
    def client_options(self) -> dict[str, str]:
        """The options to pass to a database's client library: all except `prefix`."""
        return {name: value for name, value in self.options.items() if name != "prefix"}

    def format_with_credentials(self, options: dict[str, str] | None = None) -> str:
        """Return the escaped URL, including the password, with `options` as its query."""
        userinfo = quote(self.user, safe="")
        if self.password:
            userinfo += f":{quote(self.password, safe='')}"
        authority = f"{userinfo}@{self.host}" if userinfo else self.host
        query = f"?{urlencode(options)}" if options else ""
        return f"{self.scheme}://{authority}{quote(self.path)}{query}"

    def format_redacted_error(self, error: BaseException) -> str:
        """Return the message of a client library's `error` on one line, without credentials."""
        secret_options = [
            value for name, value in self.options.items() if _SECRET_OPTION_PATTERN.search(name)
        ]
        message = str(error).partition("\n\n")[0]
        for secret in sorted(filter(None, [self.password, *secret_options]), key=len, reverse=True):
            message = message.replace(secret, "***").replace(quote(secret, safe=""), "***")
        # The URL of an endpoint or a proxy may contain a password, and its query a signature.
        message = re.sub(r"(https?://)(?:\S*@)?([^\s?]*)\S*", r"\1\2", message)
        # For an HTTP error, keep only the status and the response body, without XML tags.
        message = re.sub(r"<[^<>]*>", " ", message.rpartition("status code: ")[2])
        message = textwrap.shorten(message, _MAX_ERROR_LENGTH, placeholder="...").rstrip(".")
        return message or type(error).__name__


def parse_url(setting: str) -> RemoteURL:
    """Split `setting`, an absolute path or a URL with any scheme, into its components.

    Raises:
        RemoteError: `setting` is malformed. The message never quotes it, because a password
            cannot be located in a malformed URL.
    """
    if os.path.isabs(setting) and not re.search(r"password\s*=", setting):
        return RemoteURL("file", path=setting)
    match = _URL_PATTERN.fullmatch(setting)
    if not match:
        raise RemoteError(
            "it is neither a directory nor a URL such as postgresql://user:password@host/database"
        )
    scheme = match["scheme"].lower().partition("+")[0]  # SQLAlchemy appends `+driver`.
    user, password, path = (unquote(match[group] or "") for group in ("user", "password", "path"))
    if scheme == "file":
        return RemoteURL(scheme, path=_get_local_path(match["host"], path))
    # `parse_qs` would decode the `+` in a base64 key as a space.
    pairs = (pair.partition("=") for pair in (match["query"] or "").split("&") if pair)
    options = {name: unquote(value) for name, _, value in pairs}
    return RemoteURL(scheme, match["host"], path.rstrip("/"), user, password, options)


def _get_local_path(host: str, url_path: str) -> str:
    """Return the file system path for the `host` and `url_path` of a `file://` URL."""
    if host not in ("", "localhost"):
        raise RemoteError("a file:// URL cannot name a host; specify the directory's path instead")
    has_drive_letter = re.match("/[A-Za-z]:", url_path)
    return url_path[1:] if has_drive_letter else url_path
