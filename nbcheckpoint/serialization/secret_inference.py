"""Inference of likely secrets from the names that they are kept under, and from their formats.

An inferred secret is stored encrypted, so a false positive loses no data. What is stored is
searched in full. Of a large value that is only read, the start and the named columns are searched.
"""

import re
from collections import defaultdict, deque
from collections.abc import Buffer, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, lru_cache, partial
from itertools import islice, pairwise, repeat
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import xxhash

from nbcheckpoint._cpython import has_instance_dict
from nbcheckpoint.errors import USER_CODE_ERRORS
from nbcheckpoint.serialization.reconstruction.definitions import get_cell_contents
from nbcheckpoint.serialization.substring_search import SubstringSearch
from nbcheckpoint.serialization.table_columns import iter_column_strings
lazy from nbcheckpoint.serialization.secret_assignments import iter_assigned_strings

MIN_SECRET_LENGTH = 8

_MAX_SEARCHED_BYTES = 32_000  # of the strings in one variable, or of a pickle without an index
_MAX_CACHED_BUFFER_COUNT = 8192
_MAX_CACHED_EXCERPT_BYTES = 2000  # of one buffer
_MAX_SEARCHED_FIELDS = 1000  # of one variable
_MAX_DICT_ITEMS = 200
_MAX_SEQUENCE_ITEMS = 16
_MIN_TOKEN_LENGTH = 23
_MAX_SECRET_LENGTH = 8000
_MIN_COPIED_SECRET_LENGTH = 16
_MAX_COPIED_SECRET_LENGTH = 200
_MAX_NAME_LENGTH = 60
# An ambiguous name with more distinct values is a column of data.
_MAX_SECRETS_PER_NAME = 8
# An object with no more strings wraps one value, as the nodes of a configuration parser do.
_MAX_WRAPPER_STRINGS = 2

_HISTORY_NAME = "_ih"  # IPython's list of the sources of all cells
_RECORD_KEYS = (("name", "value"), ("key", "value"), ("Name", "Value"), ("Key", "Value"))
_SCALAR_TYPES = frozenset({type(None), bool, int, float})
_COLLECTION_TYPES = (list, tuple, set, frozenset, deque)
_TEXT_TYPES = (str, bytes)

# The regular expression for the rest of a token, by its prefix.
_TOKEN_FORMATS = {
    b"sk-": rb"(?=[\w-]{0,40}[a-zA-Z\d]{16})[\w-]{20,400}",  # OpenAI, Anthropic and others
    b"sk_": rb"(?:live_|test_)?[a-zA-Z\d]{20,200}",  # Stripe, ElevenLabs
    b"gsk_": rb"[a-zA-Z\d]{30,200}",  # Groq
    b"xai-": rb"[a-zA-Z\d]{30,200}",
    b"hf_": rb"[a-zA-Z\d]{30,200}",  # Hugging Face
    b"r8_": rb"[a-zA-Z\d]{30,200}",  # Replicate
    **dict.fromkeys((b"ghp_", b"gho_", b"ghs_", b"ghu_"), rb"[a-zA-Z\d]{30,255}"),  # GitHub
    b"github_pat_": rb"\w{30,255}",
    b"glpat-": rb"[\w-]{20,200}",  # GitLab
    b"xox": rb"[abeprs]-[a-zA-Z\d-]{20,200}",  # Slack
    b"dapi": rb"[\da-f]{32}",  # Databricks
    b"pypi-": rb"AgE[\w-]{30,400}",
    b"npm_": rb"[a-zA-Z\d]{36}",
    b"AKIA": rb"(?=[A-Z]{0,15}\d|[A-Z]{16}(?![A-Z]))[A-Z\d]{16}",  # AWS, but not a protein sequence
    b"AIza": rb"[\w-]{35}",  # Google
    b"ya29.": rb"[\w.-]{30,2000}",
    b"eyJ": rb"[\w-]{8,1000}\.[\w-]{8,6000}\.[\w-]{8,1000}",  # JSON Web Token
}
# Each credential name contains one of these.
_KEYWORDS = (b"key", b"token", b"secret", b"pass", b"pwd", b"auth", b"credential", b"cookie")

# A token does not start inside a word, but may follow an escape or a pickled string's length.
_TOKEN_REGEXES = {
    prefix: rb"(?s)%b(?:(?<![a-z].{%d})|(?<=[\\\x8c].{%d}))%b"
    % (re.escape(prefix), len(prefix), len(prefix) + 1, rest)
    for prefix, rest in _TOKEN_FORMATS.items()
} | {
    # The value of an option in a command, or in the source of a list of arguments.
    **{
        prefix: prefix + rb"""(?: |\\?["'], ?\\?["'])((?=\S{0,40}\d)\w[\w%+/=~!@#^*.-]{7,400})"""
        for prefix in (b"--password", b"--token", b"--api-key", b"--secret")
    },
    b"Bearer ": rb"Bearer ((?=[\w.~+/-]{0,40}\d)[\w.~+/=-]{16,8000})",
    b"PRIVATE KEY-----": rb"PRIVATE KEY-----(?:\s|\\n)*([a-zA-Z\d+/][a-zA-Z\d+/=\s\\]{30,8000})",
}
# What follows a keyword in lowercase text. One of the groups is the value.
_ASSIGNED_VALUE_REGEX = (
    rb"([\w-]{0,30})(?:"
    rb"""\\?["']?\]?(?:: str)? ?[:=] ?"""  # code or JSON
    rb"""(?:\[|\([^,()]{1,60}, ?)?"""  # the start of a list, or the user name in a pair
    rb"""b?\\?["']([ !#-&(-\[\]-~]{8,8000})\\?["']"""
    # A connection string, a URL or a log line. The value is not a call or an attribute in code.
    rb"|(?:=|: )((?:bearer |basic |token )?[\w%+/=~!@#$^*-]{8,8000})(?![\w.(\[!@#$^*-])"
    rb"|\x94\x8c.([ -~]{8,255})\x94"  # pickle
    rb"""|\([^,()]{1,60}, ?["']([ !#-&(-\[\]-~]{8,8000})["']\)"""  # as in `BasicAuth(user, "")`
    rb")"
)
# A short string in a pickle, which may be the name of a field whose value is elsewhere.
_PICKLED_NAME_REGEX = rb"(?s)\x8c.([\w -]{3,60})\x94"

_CREDENTIAL_NAME_REGEX = (
    r"(^|_)([a-z]*passw(or)?d|passphrase|pwd|secret|credential|apikey|authorization|(db|pg|smtp)_pass"
    r"|(api|access|private|auth|account|license|subscription|signing|encryption)_key"
    r"|(api|access|auth|bearer|refresh|session)_?token)s?\d*(_|$)"
    r"|(^|_|basic|digest)auth$"
)
_AMBIGUOUS_NAME_REGEX = r"(^|_)(token|auth|cookie|pass)\d*(_|$)|._key\d*(_|$)|_(token|key)s$"
_OTHER_NAME_REGEX = (
    r"_(name|file|path|dir|ur[il]|type|env|var|field|col|column|hash|pattern)s?$"
    r"|(^|_)(sort|cache|primary|foreign|group|partition|public|gpg|object|s3|page|next|continuation)_"
)
# Not a template, a path, a URL, a number, a short word or an identifier that consists of words.
_PLAUSIBLE_VALUE_REGEX = (
    r"(?![<{\[$%/~.]|.*://|.*\.[a-z]{2,5}$|(?=.*/).{,29}$|[\d.:-]+$)"
    r"(?![a-zA-Z]{,15}$|[a-zA-Z]*(_[a-zA-Z]+)+(_\d+)?$)\S{8,}"
)
_RANDOM_VALUE_REGEX = (
    r"(?!0x|[/~]|.*://|.*\.[a-z]{2,7}$)(?=.*\d)(?=.*[a-zA-Z])(?=.*[a-zA-Z\d]{12})\S{16,}"
)
# A plain `key` is often an identifier or a digest, which has letters of one case.
_MIXED_CASE_VALUE_REGEX = r"(?=.*[a-z])(?=.*[A-Z])" + _RANDOM_VALUE_REGEX

# A name, and a string that is kept under it.
type _NamedString = tuple[str, str]

# By the digest of a buffer. Successive snapshots have mostly the same chunks.
_cached_excerpts: dict[bytes, list[bytes]] = {}


def infer_text_secrets(text: bytes) -> set[str]:
    """Return the likely secrets in `text`, which may be code, JSON, a log or part of a pickle."""
    secrets: set[str] = set()
    for prefix in _select_present(_TOKEN_REGEXES, text):
        secrets.update(_iter_tokens(prefix, text))
    lowercase_text = text.lower()
    named_strings = []
    for keyword in _select_present(_KEYWORDS, lowercase_text):
        for match in _compile_assignment_pattern(keyword).finditer(lowercase_text):
            reversed_start = text[max(match.end(1) - _MAX_NAME_LENGTH, 0) : match.end(1)][::-1]
            # In JSON or in a pickle, an escape or a length may precede the name.
            name = re.split(rb"[nt]\\|(?s:.)\x8c|[^\w-]", reversed_start, maxsplit=1)[0][::-1]
            value = text[slice(*match.span(match.lastindex or 0))]
            named_strings.append((name.decode(), value.decode()))
    return secrets | _select_secrets(named_strings) if named_strings else secrets


def infer_variable_secrets(variables: Mapping[str, Any]) -> set[str]:
    """Return the likely secrets in `variables`, at any key or attribute. No user code is run."""
    named_strings: list[_NamedString] = []
    texts = []
    for name, value in variables.items():
        if _get_plain_type(value) not in _SCALAR_TYPES:
            strings = _list_named_strings(name, value)
            named_strings += strings
            texts.append("\0".join([string for _, string in strings])[:_MAX_SEARCHED_BYTES])
    text = "\0".join(texts).encode(errors="replace")
    return _select_secrets(named_strings) | infer_text_secrets(text)


def infer_assigned_secrets(namespace: Mapping[str, Any]) -> set[str]:
    """Return the strings in `namespace` that a cell has copied from a credential's name."""
    history = namespace.get(_HISTORY_NAME)
    sources = list(filter(_has_keyword, history)) if type(history) is list else []
    return _select_secrets(iter_assigned_strings(sources, namespace)) if sources else set()


@lru_cache(maxsize=4096)
def _has_keyword(source: str) -> bool:
    return bool(_select_present(_KEYWORDS, source.lower().encode(errors="replace")))


def infer_copied_secrets(
    variables: Mapping[str, Any], namespace: Mapping[str, Any], *, includes_fields: bool
) -> set[str]:
    """Return the strings among `variables` that another value in `namespace` has as a secret.

    An example is `key` after `key = config["API_KEY"]`. Only a random string starts the search. One
    that is named `key` needs no other evidence, since its source may be in no variable.

    Args:
        includes_fields: Whether a string in a key, item or attribute of `variables` counts too.
    """
    values = list(variables.values())
    if includes_fields:
        values += [string for value in values for _, string in _list_named_strings("", value)]
    strings = {
        value
        for value in values
        if type(value) is str
        and _MIN_COPIED_SECRET_LENGTH <= len(value) <= _MAX_COPIED_SECRET_LENGTH
        and re.fullmatch(_RANDOM_VALUE_REGEX, value)
    }
    if not strings:
        return strings
    keys = {string for string in strings if string is variables.get("key")}
    return keys | _select_secrets(
        (field_name, string)
        for name, value in dict(namespace).items()
        for field_name, string in _list_named_strings(name, value)
        if string in strings
    )


def infer_result_secrets(function_name: str, result: Any) -> set[str]:
    """Return the likely secrets in the `result` of a function named like `get_access_token`."""
    if not _get_value_regex(function_name):
        return set()
    return _select_secrets(_list_named_strings(function_name, result))


def infer_pickle_secrets(
    buffers: Sequence[Buffer], list_objects: Callable[[], Iterable[Any]]
) -> set[str]:
    """Return the likely secrets in a pickle.

    Args:
        buffers: The pickle's chunks, and its out-of-band buffers that may contain text.
        list_objects: Returns the pickled objects. It is slow, so it is called only if the pickle
            has a credential's name, which it stores once for all the fields with that name.
    """
    excerpts = [excerpt for buffer in buffers for excerpt in _list_excerpts(memoryview(buffer))]
    text = b"\0".join(excerpts)
    secrets = infer_text_secrets(text)
    pickled_names = map(bytes.decode, set(re.findall(_PICKLED_NAME_REGEX, text)))
    if names := set(filter(is_credential_field, pickled_names)):
        secrets |= _select_secrets(_iter_field_strings(list_objects(), names))
    return secrets


def _list_excerpts(view: memoryview) -> list[bytes]:
    """Return the result of `_iter_excerpts`, without searching the same content twice."""
    if view.nbytes <= _MAX_SEARCHED_BYTES:
        return list(_iter_excerpts(view))
    digest = xxhash.xxh3_128_digest(view)
    if (excerpts := _cached_excerpts.get(digest)) is None:
        excerpts = list(_iter_excerpts(view))
        if len(_cached_excerpts) >= _MAX_CACHED_BUFFER_COUNT:
            _cached_excerpts.clear()
        if sum(map(len, excerpts)) <= _MAX_CACHED_EXCERPT_BYTES:
            _cached_excerpts[digest] = excerpts
    return excerpts


def _iter_excerpts(view: memoryview) -> Iterator[bytes]:
    """Yield the parts of `view` in which a secret, or the name of one, may be."""
    if view.nbytes <= _MAX_SEARCHED_BYTES:
        yield view.tobytes()
        return
    search, regexes = _create_marker_search()
    view = view.cast("B")
    spans = [
        match.span()
        for offset, marker in search.iter_matches(view)
        if (match := _compile_pattern(regexes[marker]).match(view, offset))
    ]
    excerpt_start = excerpt_end = 0
    for start, end in sorted(spans):
        if start - 2 * _MAX_NAME_LENGTH > excerpt_end:
            yield view[excerpt_start:excerpt_end].tobytes()
            excerpt_start = start - 2 * _MAX_NAME_LENGTH
        excerpt_end = max(excerpt_end, end)
    yield view[excerpt_start:excerpt_end].tobytes()


@cache
def _create_marker_search() -> tuple[SubstringSearch, dict[bytes, bytes]]:
    """Return a search for each token prefix and keyword, and what must match where one starts."""
    regexes = _TOKEN_REGEXES | {
        prefix: re.escape(prefix) + rest for prefix, rest in _TOKEN_FORMATS.items()
    }
    for keyword in _KEYWORDS:
        regex = rb"(?is)%b(?:%b|[\w -]{0,30}\x94)" % (keyword, _ASSIGNED_VALUE_REGEX)
        regexes |= dict.fromkeys((keyword, keyword.title(), keyword.upper()), regex)
    return SubstringSearch(regexes), regexes


# Compiling the patterns of all markers takes longer than a small save, and few markers occur.
_compile_pattern = cache(re.compile)


def _iter_field_strings(objects: Iterable[Any], names: set[str]) -> Iterator[_NamedString]:
    """Yield the strings that the dicts and pairs among `objects` keep under one of `names`."""
    for obj in objects:
        if type(obj) is tuple and len(obj) == 2 and type(obj[0]) is str:
            obj = dict([obj])
        if issubclass(type(obj), dict):
            for name in dict.keys(obj) & names:
                value = dict.get(obj, name)
                for item in value if type(value) is list else [value]:
                    yield from _list_named_strings(name, item)
            for name, value in _list_record_fields(obj):
                if name in names:
                    yield from _list_named_strings(name, value)


def _list_record_fields(record: dict[Any, Any]) -> list[tuple[str, Any]]:
    """Return the name and the value in a `record` such as `{"name": ..., "value": ...}`."""
    return [
        (name, dict.get(record, value_key))
        for name_key, value_key in _RECORD_KEYS
        if type(name := dict.get(record, name_key)) is str
    ]


def is_credential_field(name: str) -> bool:
    """Return whether `name` denotes secrets, however many values it has."""
    return _get_value_regex(name) is _PLAUSIBLE_VALUE_REGEX


def _select_present(markers: Iterable[bytes], text: bytes) -> list[bytes]:
    """Return the `markers` that occur in `text`. For short bytes, `find` is faster than `in`."""
    return [marker for marker in markers if text.find(marker) >= 0]


def _iter_tokens(prefix: bytes, text: bytes) -> Iterator[str]:
    """Yield the tokens in `text` that have the format of `prefix`."""
    pattern = re.compile(_TOKEN_REGEXES[prefix])
    position = 0
    while match := pattern.search(text, position):
        start, position = match.span(match.lastindex or 0)
        # Arrow stores strings without separators, so the match may extend into the next token.
        next_start = text.find(prefix, start + _MIN_TOKEN_LENGTH, position + len(prefix))
        if next_start > 0 and prefix.endswith((b"-", b"_")):
            yield text[start:next_start].decode()
            text, position = text[next_start:], 0
        else:
            yield text[start:position].decode()


@lru_cache
def _compile_assignment_pattern(keyword: bytes) -> re.Pattern[bytes]:
    return re.compile(keyword + _ASSIGNED_VALUE_REGEX, re.DOTALL)


@lru_cache(maxsize=4096)
def _get_value_regex(name: str) -> str | None:
    """Return what a secret under `name` must match, or None if `name` denotes no secret."""
    lowercase_name = name.lower().encode(errors="replace")
    if len(name) > _MAX_NAME_LENGTH or not any(map(lowercase_name.__contains__, _KEYWORDS)):
        return None
    snake_case_name = re.sub(r"(?<=[a-z])(?=[A-Z])|[-. :]", "_", name).lower()
    if re.search(_OTHER_NAME_REGEX, snake_case_name):
        return None
    if re.search(_CREDENTIAL_NAME_REGEX, snake_case_name):
        return _PLAUSIBLE_VALUE_REGEX
    if re.search(_AMBIGUOUS_NAME_REGEX, snake_case_name):
        return _RANDOM_VALUE_REGEX
    return _MIXED_CASE_VALUE_REGEX if snake_case_name in ("key", "keys") else None


def _select_secrets(named_strings: Iterable[_NamedString]) -> set[str]:
    """Return those of `named_strings` whose name and value both suit a secret."""
    secrets_by_name = defaultdict(set)
    for name, string in named_strings:
        if value_regex := _get_value_regex(name):
            value = re.sub(r"(?i)^(bearer|basic|token|api-?key) ", "", string).strip()
            if re.fullmatch(value_regex, value):
                secrets_by_name[name].add(value)
    return {
        secret
        for name, secrets in secrets_by_name.items()
        if len(secrets) <= _MAX_SECRETS_PER_NAME or is_credential_field(name)
        for secret in secrets
    }


def _list_named_strings(variable_name: str, root: Any) -> list[_NamedString]:
    """Return the strings nearest to `root`, each with the name that it is kept under."""
    named_strings = []
    fields: list[tuple[Any, Any]] = [(variable_name, root)]
    visited_identities = set()
    for key, value in islice(fields, _MAX_SEARCHED_FIELDS):
        cls = _get_plain_type(value)
        if cls in _SCALAR_TYPES:
            continue
        if issubclass(type(value), _TEXT_TYPES):  # Parsers that keep a layout return subclasses.
            if len(text := _get_text(value)) >= MIN_SECRET_LENGTH:
                named_strings.append((_get_text(key), text))
        elif len(fields) < _MAX_SEARCHED_FIELDS and id(value) not in visited_identities:
            visited_identities.add(id(value))
            with suppress(*USER_CODE_ERRORS):  # A proxy or a metaclass may raise.
                fields += _list_fields(_get_text(key), value)
                named_strings += iter_column_strings(value, is_credential_field)
    return named_strings


def _get_plain_type(value: Any) -> type | None:
    """Return the type of `value`, or None if a metaclass may override how that type is compared."""
    cls = type(value)
    return cls if type(cls) is type else None


def _get_text(value: Any) -> str:
    """Return the start of the string or bytes `value`, or an empty string for another type."""
    start = slice(_MAX_SECRET_LENGTH)
    if issubclass(type(value), bytes):
        return bytes.__getitem__(value, start).decode(errors="replace")
    return str.__getitem__(value, start) if issubclass(type(value), str) else ""


def _list_fields(name: str, value: Any) -> list[tuple[Any, Any]]:
    """Return the first items and attributes of `value`, which is kept under `name`, with names."""
    cls = type(value)
    fields: list[tuple[Any, Any]] = []
    if issubclass(cls, dict):
        fields += islice(dict.items(value), _MAX_DICT_ITEMS)
        fields += _list_record_fields(value)
        if is_credential_field(name):  # as in `api_keys["prod"]`
            fields += [("token", item) for _, item in fields]
    elif _get_plain_type(value) in _COLLECTION_TYPES:
        items = list(islice(value, _MAX_SEQUENCE_ITEMS))
        fields += zip(repeat(name), items)
        if cls in (tuple, list) and len(value) in (2, 3):  # A header is a name and a value.
            fields.append((value[0], value[-1]))
        fields += [pair for pair in pairwise(items) if _get_text(pair[0]).startswith("--")]
    elif issubclass(cls, tuple) and type(field_names := vars(cls).get("_fields")) is tuple:
        fields += zip(field_names, tuple.__iter__(value), strict=False)
    elif cls is FunctionType:
        code = value.__code__
        parameter_names = reversed(code.co_varnames[: code.co_argcount])
        fields += zip(parameter_names, reversed(value.__defaults__ or ()), strict=False)
        fields += (value.__kwdefaults__ or {}).items()
        for cell_name, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
            fields += zip(repeat(cell_name), get_cell_contents(cell))
    elif cls is MethodType:
        fields.append((name, value.__self__))
    elif cls is partial:
        fields += (("", value.func), *value.keywords.items())
        if type(value.func) is FunctionType:
            fields += zip(value.func.__code__.co_varnames, value.args, strict=False)
    elif "__slots__" in vars(cls):
        for slot_name, descriptor in vars(cls).items():
            if type(descriptor) is MemberDescriptorType:
                with suppress(AttributeError):  # The slot is empty.
                    fields.append((slot_name, descriptor.__get__(value)))
    if has_instance_dict(cls) and not issubclass(cls, ModuleType | type | FunctionType):
        fields += islice(object.__getattribute__(value, "__dict__").items(), _MAX_DICT_ITEMS)
    if is_credential_field(name) and not issubclass(cls, (dict, *_COLLECTION_TYPES)):
        strings = [item for _, item in fields if _get_text(item)]
        if len(strings) <= _MAX_WRAPPER_STRINGS:
            fields += zip(repeat(name), strings)
    return fields
