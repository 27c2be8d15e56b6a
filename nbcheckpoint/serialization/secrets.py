"""Detection of secrets, their replacement by placeholders, and their restoration from live values.

The source of a secret is where it is kept: a variable name, `$NAME` for an environment variable,
or the empty string if that is unknown. Sources are stored in placeholders.

A secret with a source is never stored. An inferred secret (see `secret_inference`) may be data, or
have no live value to be restored from, so its placeholder has its ciphertext in place of a source.
"""

import hashlib
import json
import re
from base64 import b64decode, b64encode
from collections.abc import Buffer, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import quote_plus

from nbcheckpoint._cpython import get_environment_snapshot
from nbcheckpoint.errors import MissingKeyError, MissingSecretError
from nbcheckpoint.serialization.bulk_lists import select_strings
from nbcheckpoint.serialization.scopes import Namespace
from nbcheckpoint.serialization.secret_inference import (
    MIN_SECRET_LENGTH,
    infer_assigned_secrets,
    infer_copied_secrets,
    infer_pickle_secrets,
    infer_text_secrets,
    infer_variable_secrets,
)
from nbcheckpoint.serialization.substring_search import SubstringSearch, contains_substring
lazy from nbcheckpoint.storage import encryption

# What `getpass` has returned in this process.
prompted_secrets: set[str] = set()

_MAX_SECRET_LENGTH = 20_000
# A table or a preview may truncate a secret. A prefix of this length is still redacted.
_REDACTED_PREFIX_LENGTH = 12
_SCAN_CHUNK_BYTES = 1 << 20
_MIN_BLOB_LENGTH = 10_000  # of a string without spaces that is an encoded image or file
_MAX_UNINDEXED_SECRETS = 32
_CIPHERTEXT_PREFIX = "encrypted:"

# The groups are the source, the digest and the encoding.
_PLACEHOLDER_PATTERN = re.compile(r"\[secret (\S*) ([0-9a-f]*)(?: (url|basic[0-9a-f]*))?\]")
_BASIC_AUTH_PATTERN = re.compile(rb"Basic ([A-Za-z0-9+/]{12,400}=*)")
_URL_PASSWORD_REGEX = r"://[\w.%+~@-]{0,100}:([\w.%+~!$&*=^#?@,;()-]{1,200})@(?=[\w\[])"
_URL_PASSWORD_PATTERN = re.compile(_URL_PASSWORD_REGEX, re.ASCII)
_URL_PASSWORD_BYTES_PATTERN = re.compile(_URL_PASSWORD_REGEX.encode())
# The variables of IPython's input and output history are never the source of a secret.
_HISTORY_NAME_PATTERN = re.compile(r"_i*\d*|__+")

# Each name pattern below requires one of these, so most names need no regular expression.
_CREDENTIAL_KEYWORDS = ("pass", "secret", "credential", "key", "bearer", "authorization", "token")
_CREDENTIAL_NAME_PATTERN = re.compile(
    r"(^|_)([a-z]*password|passwd|passphrase|secret|credentials?|apikey|bearer|authorization"
    r"|(api|access|secret|private|auth|license|subscription|signing|encryption|openai|anthropic)"
    r"_key(_id)?|(db|pg|smtp|mail|ftp)_pass|[a-z0-9]+_?token)(_\d+)?$"
)
_TEXT_TOKEN_NAME_PATTERN = re.compile(
    r"(^|_)([be]o[st]|pad|unk|sep|cls|mask|start|end|stop|special|next|last|first|prev|previous"
    r"|current|page|continuation|image|text|word|target|top|predicted)_token$"
)
# These names are also used for words, columns and paths, so the value must look random too.
_AMBIGUOUS_NAME_PATTERN = re.compile(
    r"^token$|_pass$|^(?!(.*_)?(sort|cache|primary|group|gpg|public)_).+_key$"
)
_RANDOM_VALUE_PATTERN = re.compile(
    r"(?=.*\d)(?=.*[a-zA-Z])(?!.*\.\w{1,8}$)(?!(.*[_/].*){4})[\w+=.-]{12,}"
)


class EncodedText(NamedTuple):
    """A `text` that contains a secret, and the `codec` in which a buffer has it."""

    text: str
    codec: str


class _Index[Value](NamedTuple):
    """A `search` for the keys of `values`. It is valid while the registry has `version`."""

    version: tuple[int, int]
    search: SubstringSearch
    values: dict[bytes, Value]


class SecretRegistry:
    """The secrets that a namespace and the environment contain, and those found since.

    Attributes:
        sources: The source of each secret.
        external_secrets: The secrets from the environment and from `getpass`, longest first.
            Fingerprints omit them, because rotating a key does not change a service's responses.
        replaceable_secrets: The secrets that are restored from their source, whatever its value.
        inferred_secrets: The strings to encrypt, unless they also have a source.
    """

    def __init__(self, namespace: Namespace) -> None:
        self._namespace = namespace
        environment_secrets = _find_environment_secrets()
        self.sources: dict[str, str] = dict.fromkeys(prompted_secrets, "")
        self.add_variables(namespace, "")
        self.sources |= environment_secrets
        self.external_secrets = sorted(
            prompted_secrets.union(environment_secrets), key=len, reverse=True
        )
        self.replaceable_secrets: set[str] = set()
        self.inferred_secrets: set[str] = set()
        self._initial_secrets = set(self.sources)
        self._ciphertexts: dict[str, str] = {}
        self._basic_auth_encodings: set[str] = set()  # one for each user name found in a header
        self._buffer_indexes: dict[bool, _Index[EncodedText]] = {}  # by `include_utf32`
        self._prefix_index: _Index[set[str]] | None = None

    def add_variables(self, variables: Namespace, prefix: str) -> None:
        """Add the secrets in `variables`. The source of each is `prefix` and its name."""
        self.sources |= _find_variable_secrets(variables, prefix)

    def infer_from_variables(self, variables: Mapping[str, Any]) -> None:
        """Add the likely secrets in `variables` and in the environment to `inferred_secrets`."""
        self.inferred_secrets |= infer_variable_secrets(variables)
        self.inferred_secrets |= _infer_environment_secrets()

    def infer_from_assignments(self) -> None:
        """Add the result of `infer_assigned_secrets` for the namespace to `inferred_secrets`."""
        self.inferred_secrets |= infer_assigned_secrets(self._namespace)

    def infer_from_inputs(self, inputs: Mapping[str, Any], *, includes_fields: bool) -> None:
        """Add the likely secrets in `inputs`, including copies; see `infer_copied_secrets`."""
        self.infer_from_variables(inputs)
        self.infer_from_assignments()
        self.inferred_secrets |= infer_copied_secrets(
            inputs, self._namespace, includes_fields=includes_fields
        )

    def infer_from_text(self, text: str | bytes) -> None:
        """Add the likely secrets in `text` to `inferred_secrets`."""
        data = text.encode(errors="replace") if isinstance(text, str) else text
        self.inferred_secrets |= infer_text_secrets(data)

    def infer_from_pickle(
        self, buffers: Sequence[Buffer], list_objects: Callable[[], Iterable[Any]]
    ) -> None:
        """Add the result of `infer_pickle_secrets` to `inferred_secrets`."""
        self.inferred_secrets |= infer_pickle_secrets(buffers, list_objects)

    def infer_from_json(self, data: Any) -> None:
        """Add the likely secrets in the user's JSON value `data` to `inferred_secrets`."""
        self.infer_from_text(json.dumps(map_strings(data, _omit_blob)))

    def add_url_passwords(self, texts: Iterable[str]) -> None:
        """Add the password of each URL in `texts`."""
        for text in texts:
            for password in find_url_passwords(text):
                self.sources.setdefault(password, "")

    def update_after_run(self, texts: Iterable[str]) -> None:
        """Add the secrets that a run has created, and the URL passwords in `texts`.

        A secret that already has a source keeps it.
        """
        previous_sources = {secret: source for secret, source in self.sources.items() if source}
        self.sources |= (
            dict.fromkeys(prompted_secrets, "")
            | _find_variable_secrets(self._namespace, "")
            | _find_environment_secrets()
            | previous_sources
        )
        self.add_url_passwords(texts)

    def list_new_sources(self, literals: list[str]) -> list[str]:
        """Return the sources of the secrets that the run created and that a hit would lack.

        Args:
            literals: The strings in the code, from which a hit can restore a secret.
        """
        return sorted(
            self.sources[secret]
            for secret in self.sources.keys() - self._initial_secrets
            if self.sources[secret] and not any(secret in literal for literal in literals)
        )

    def mask_atoms(self, atoms: list[Any], masked_secrets: set[str]) -> list[Any]:
        """Return `atoms` with each external secret replaced by its source, for a fingerprint.

        The secrets that were replaced are added to `masked_secrets`.
        """
        if not self.external_secrets:
            return atoms
        text = "\0".join(select_strings(atoms))
        for secret in self.external_secrets:
            if secret in text:
                masked_secrets.add(secret)
                mask = f"\0secret {self.sources[secret]}\0"
                atoms = [
                    atom.replace(secret, mask) if type(atom) is str else atom for atom in atoms
                ]
        return atoms

    def scan_buffer(self, data: Buffer, *, include_utf32: bool) -> bool:
        """Return whether `data` contains a secret, after adding the URL passwords in it.

        Args:
            include_utf32: Also search in UTF-32, which is the encoding of NumPy's strings.
        """
        codecs = _list_codecs(include_utf32)
        has_secret = False
        for chunk in _iter_scan_chunks(data):
            if contains_substring(chunk, b"://") and b"@" in bytes(chunk):
                matches = _URL_PASSWORD_BYTES_PATTERN.finditer(chunk)
                self.add_url_passwords(match[0].decode() + "host" for match in matches)
            if self.sources and contains_substring(chunk, b"Basic "):
                self._add_basic_auth_encodings(bytes(chunk))
            has_secret = has_secret or any(
                contains_substring(chunk, encoded.encode(codec, "surrogatepass"))
                for encoded in self._get_encoded_secrets(self.sources)
                for codec in codecs
            )
        return has_secret

    def find_inferred_secrets(
        self, data: Buffer, *, include_utf32: bool
    ) -> dict[EncodedText, list[int]]:
        """Return the offsets in `data` of each encoded form of an inferred secret that it has.

        Args:
            include_utf32: Also search in UTF-32, which is the encoding of NumPy's strings.
        """
        if not self.inferred_secrets:
            return {}
        index = self._buffer_indexes.get(include_utf32)
        if not index or index.version != self._version:
            texts = {
                text.encode(codec, "surrogatepass"): EncodedText(text, codec)
                for text in self._get_encoded_secrets(self.inferred_secrets)
                for codec in _list_codecs(include_utf32)
            }
            index = _Index(self._version, SubstringSearch(texts), texts)
            self._buffer_indexes[include_utf32] = index
        offsets: dict[EncodedText, list[int]] = {}
        for offset, needle in sorted(index.search.iter_matches(data)):
            offsets.setdefault(index.values[needle], []).append(offset)
        return offsets

    def encrypt_text(self, text: str) -> str:
        """Return a placeholder from which `reveal_secrets` recovers `text` with the user's key."""
        if text not in self._ciphertexts:
            self._ciphertexts[text] = encryption.encrypt_text(text)
        digest = compute_secret_digest(text)
        return f"[secret {_CIPHERTEXT_PREFIX}{self._ciphertexts[text]} {digest}]"

    def hide_secrets(self, text: str) -> str:
        """Return `text` with each secret replaced by a placeholder for `reveal_secrets`."""
        self.add_url_passwords([text])
        encoded_secrets = self._get_encoded_secrets([*self._select_inferred(text), *self.sources])
        present = sorted(filter(text.__contains__, encoded_secrets), key=len, reverse=True)
        if not present:
            return text
        pattern = "|".join(map(re.escape, present))
        return re.sub(
            pattern, lambda match: self._make_placeholder(*encoded_secrets[match[0]]), text
        )

    def redact_secrets(self, text: str) -> str:
        """Return `text` with secrets hidden, and with truncated secrets removed or encrypted."""
        text = self.hide_secrets(text)
        for secret in self.sources:
            prefix = secret[:_REDACTED_PREFIX_LENGTH]
            if prefix != secret and prefix in text:
                text = re.sub(re.escape(prefix) + r"[\w-]*", "[a secret]", text)
        prefixes = {secret[:_REDACTED_PREFIX_LENGTH] for secret in self._select_inferred(text)}
        if present := sorted(filter(text.__contains__, prefixes)):
            alternatives = "|".join(map(re.escape, present))
            pattern = rf"{_PLACEHOLDER_PATTERN.pattern}|(?:{alternatives})[\w-]*"
            text = re.sub(pattern, self._encrypt_match, text)
        return text

    def reveal_secrets(self, text: str, candidates: Iterable[str] = ()) -> str:
        """Return `text` with each placeholder replaced by the live secret.

        Args:
            candidates: Other strings that may be a secret, or a URL that contains one.

        Raises:
            MissingSecretError: No live secret matches a placeholder.
        """
        return _PLACEHOLDER_PATTERN.sub(
            lambda match: _encode_secret(
                self._find_live_secret(match[1], match[2], candidates), match[3]
            ),
            text,
        )

    def hide_in_json(self, data: Any, *, redact: bool = False) -> Any:
        """Return a copy of the JSON value `data` with secrets hidden, or `data` if it has none.

        Args:
            redact: Use `redact_secrets`, for text that is only displayed.
        """
        text = json.dumps(data)
        self.add_url_passwords([text])
        if not self.sources and not self.inferred_secrets:
            return data
        if "Basic " in text:
            self._add_basic_auth_encodings(text.encode())
        length = _REDACTED_PREFIX_LENGTH if redact else None
        encoded_secrets = self._get_encoded_secrets([*self._select_inferred(text), *self.sources])
        prefixes = (encoded[:length] for encoded in encoded_secrets)
        if not any(json.dumps(prefix)[1:-1] in text for prefix in prefixes):
            return data
        return map_strings(data, self.redact_secrets if redact else self.hide_secrets)

    @property
    def _version(self) -> tuple[int, int]:
        """A value that changes with the encoded forms of `inferred_secrets`, which only grows."""
        return len(self.inferred_secrets), len(self._basic_auth_encodings)

    def _select_inferred(self, text: str) -> set[str]:
        """Return the inferred secrets whose start may be in `text`, which may also be JSON."""
        if len(self.inferred_secrets) <= _MAX_UNINDEXED_SECRETS:
            return self.inferred_secrets
        index = self._prefix_index
        if not index or index.version != self._version:
            secrets: dict[bytes, set[str]] = {}
            for encoded, (secret, _) in self._get_encoded_secrets(self.inferred_secrets).items():
                prefix = encoded[:_REDACTED_PREFIX_LENGTH]
                for form in (prefix, json.dumps(prefix)[1:-1]):
                    secrets.setdefault(form.encode(errors="replace"), set()).add(secret)
            index = self._prefix_index = _Index(self._version, SubstringSearch(secrets), secrets)
        needles = {needle for _, needle in index.search.iter_matches(text.encode(errors="replace"))}
        return set[str]().union(*map(index.values.__getitem__, needles))

    def _encrypt_match(self, match: re.Match[str]) -> str:
        return match[0] if has_placeholder(match[0]) else self.encrypt_text(match[0])

    def _find_live_secret(self, source: str, digest: str, candidates: Iterable[str]) -> str:
        """Return the secret that has `digest`, or the one from `source` if `digest` is empty."""
        if (plaintext := _decrypt_source(source)) is not None:
            return plaintext
        if digest:
            secrets = [*self.sources, *self.inferred_secrets]
            for candidate in candidates:
                assigned_values = re.split(r"[= ]", candidate, maxsplit=1)[1:]  # as in `%env A=b`
                secrets += (candidate, *assigned_values, *find_url_passwords(candidate))
            matches = (secret for secret in secrets if compute_secret_digest(secret) == digest)
        else:
            matches = (secret for secret in self.sources if self.sources[secret] == source)
        live_secret = next(matches, None)
        if live_secret is None and source.startswith(_CIPHERTEXT_PREFIX):
            raise MissingKeyError("it holds a secret that was encrypted with another user's key")
        if live_secret is None:
            location = f" (`{source.lstrip('$')}`)" if source else ""
            raise MissingSecretError(f"it needs a secret{location}, and secrets are never stored")
        return live_secret

    def _add_basic_auth_encodings(self, data: bytes) -> None:
        """Record the user name of each HTTP Basic header in `data` whose password is a secret."""
        for match in _BASIC_AUTH_PATTERN.finditer(data):
            # The match may extend into the bytes that follow the header.
            for length in range(12, len(match[1]) + 1, 4):
                with suppress(ValueError):
                    user, _, password = b64decode(match[1][:length]).partition(b":")
                    if password.decode() in self.sources:
                        self._basic_auth_encodings.add(f"basic{user.hex()}")

    def _get_encoded_secrets(self, secrets: Iterable[str]) -> dict[str, tuple[str, str]]:
        """Map each string in which one of `secrets` may appear to that secret and its encoding."""
        encodings = (*self._basic_auth_encodings, "url", "")
        return {
            _encode_secret(secret, encoding): (secret, encoding)
            for secret in secrets
            for encoding in encodings
        }

    def _make_placeholder(self, secret: str, encoding: str) -> str:
        if secret not in self.sources:
            return self.encrypt_text(_encode_secret(secret, encoding))
        source = "_".join(self.sources[secret].split())
        is_replaceable = source and secret in self.replaceable_secrets
        digest = "" if is_replaceable else compute_secret_digest(secret)
        suffix = f" {encoding}" if encoding else ""
        return f"[secret {source} {digest}{suffix}]"


def is_credential(name: str, value: str) -> bool:
    """Return whether the string `value` is a secret, judging by it and by its variable's `name`."""
    if len(value) < MIN_SECRET_LENGTH:
        return False
    lowercase_name = name.lower()
    if not any(keyword in lowercase_name for keyword in _CREDENTIAL_KEYWORDS):
        return False
    if is_credential_name(name):
        return True
    return bool(
        _AMBIGUOUS_NAME_PATTERN.search(lowercase_name)
        and (name.isupper() or not name.endswith("_key"))
        and _RANDOM_VALUE_PATTERN.fullmatch(value)
    )


@lru_cache(maxsize=4096)
def is_credential_name(name: str) -> bool:
    """Return whether `name` denotes a secret, whatever its value."""
    snake_case_name = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower()
    return bool(
        _CREDENTIAL_NAME_PATTERN.search(snake_case_name)
        and not _TEXT_TOKEN_NAME_PATTERN.search(snake_case_name)
    )


def has_random_word(text: str) -> bool:
    """Return whether a part of `text` looks like a generated key, whatever it is called."""
    return any(map(_RANDOM_VALUE_PATTERN.fullmatch, re.findall(r"[\w+=./-]+", text)))


def find_url_passwords(text: str) -> list[str]:
    """Return the password of each URL in `text`.

    A short password includes its delimiters, so that a word such as `pass` is not hidden elsewhere.
    """
    if "@" not in text:
        return []
    return [
        password if len(password) >= MIN_SECRET_LENGTH else f":{password}@"
        for password in _URL_PASSWORD_PATTERN.findall(text)
    ]


def decrypt_secrets(text: str) -> str:
    """Return `text` with only those placeholders replaced that the user's key can decrypt."""
    return _PLACEHOLDER_PATTERN.sub(lambda match: _decrypt_source(match[1]) or match[0], text)


def has_placeholder(text: str) -> bool:
    """Return whether `text` may contain the placeholder of a secret."""
    return "[secret " in text


def map_strings(data: Any, transform: Callable[[str], str]) -> Any:
    """Return a copy of the JSON value `data` with `transform` applied to each string and key."""
    if isinstance(data, dict):
        return {transform(key): map_strings(value, transform) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [map_strings(item, transform) for item in data]
    return transform(data) if isinstance(data, str) else data


def compute_secret_digest(secret: str) -> str:
    """Return a digest that identifies `secret` and may be stored."""
    return hashlib.sha256(b"nbcheckpoint" + secret.encode(errors="surrogatepass")).hexdigest()[:16]


def _encode_secret(secret: str, encoding: str | None) -> str:
    """Return `secret` in `encoding`: none, "url", or "basic" and a user name in hexadecimal."""
    if not encoding:
        return secret
    if encoding == "url":
        return quote_plus(secret, errors="surrogatepass")
    user = bytes.fromhex(encoding.removeprefix("basic"))
    return b64encode(user + b":" + secret.encode(errors="surrogatepass")).decode()


def _decrypt_source(source: str) -> str | None:
    """Return the plaintext of a placeholder's `source`, if it is a ciphertext of this user's."""
    if not source.startswith(_CIPHERTEXT_PREFIX):
        return None
    return encryption.decrypt_text(source.removeprefix(_CIPHERTEXT_PREFIX))


def _omit_blob(text: str) -> str:
    """Return `text`, or an empty string if it is an encoded image or file."""
    return "" if len(text) >= _MIN_BLOB_LENGTH and " " not in text else text


def _list_codecs(include_utf32: bool) -> list[str]:
    return ["utf-8", "utf-32-le"] if include_utf32 else ["utf-8"]


def _iter_scan_chunks(data: Buffer) -> Iterator[memoryview]:
    """Yield `data` in chunks that overlap by the length of the longest secret."""
    view = memoryview(data)
    for start in range(0, len(view), _SCAN_CHUNK_BYTES):
        yield view[start : start + _SCAN_CHUNK_BYTES + _MAX_SECRET_LENGTH]


def _find_variable_secrets(variables: Namespace, prefix: str) -> dict[str, str]:
    """Return the source of each secret in `variables`, which is `prefix` and a variable's name."""
    sources = {}
    for name, value in variables.copy().items():
        if type(value) is str and type(name) is str and len(value) < _MAX_SECRET_LENGTH:
            for secret in _extract_secrets(name, value, value in prompted_secrets):
                sources[secret] = prefix + name
    return sources


@lru_cache(maxsize=4096)
def _extract_secrets(name: str, value: str, was_prompted: bool) -> list[str]:
    if _HISTORY_NAME_PATTERN.fullmatch(name):
        return []
    return [value] if was_prompted or is_credential(name, value) else find_url_passwords(value)


class _EnvironmentScan(NamedTuple):
    """The `sources` of the secrets in `environment`, valid until `getpass` returns a new one."""

    environment: dict[str, str]
    prompted_count: int
    sources: dict[str, str]


_last_scan = _EnvironmentScan({}, 0, {})


def _find_environment_secrets() -> dict[str, str]:
    """Return the source of each secret in `os.environ`. The caller must not modify the result."""
    global _last_scan
    environment = get_environment_snapshot()
    prompted_count = len(prompted_secrets)
    if _last_scan.environment is not environment or _last_scan.prompted_count != prompted_count:
        sources = _find_variable_secrets(environment, "$")
        _last_scan = _EnvironmentScan(environment, prompted_count, sources)
    return _last_scan.sources


def _infer_environment_secrets() -> set[str]:
    """Return the likely secrets in `os.environ`. The caller must not modify the result."""
    return _infer_item_secrets(tuple(get_environment_snapshot().items()))


@lru_cache(maxsize=1)
def _infer_item_secrets(items: tuple[tuple[str, str], ...]) -> set[str]:
    return infer_variable_secrets({name: value for name, value in items if name != "PWD"})
