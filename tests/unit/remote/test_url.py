import pytest

from nbcheckpoint.errors import RemoteError
from nbcheckpoint.remote.backends.registry import resolve_remote_url
from nbcheckpoint.remote.url import parse_url


@pytest.mark.parametrize(
    ("setting", "expected_repr", "user", "password"),
    [
        ("s3://bucket/my prójects/", "s3://bucket/my prójects", "", ""),
        ("S3://bucket/me@example.org/a", "s3://bucket/me@example.org/a", "", ""),
        ("s3://ID:se/cr+et@bucket", "s3://bucket", "ID", "se/cr+et"),
        ("postgres://me:p%40ss@db:5432/lab", "postgresql://db:5432/lab", "me", "p@ss"),
        ("postgresql+psycopg://me:a@b/c#d?e@db/lab", "postgresql://db/lab", "me", "a@b/c#d?e"),
        ("postgresql://me:123/abc@db/lab", "postgresql://db/lab", "me", "123/abc"),
        ("postgresql://me@corp:pw@[::1]:1/lab", "postgresql://[::1]:1/lab", "me@corp", "pw"),
        ("postgresql://db:5432/lab?user=me@corp&password=x", "postgresql://db:5432/lab", "", ""),
        ("postgresql:///lab", "postgresql:///lab", "", ""),
        ("rediss://:pw@cache", "rediss://cache", "", "pw"),
        ("file:///mnt/my%20drive", "/mnt/my drive", "", ""),
    ],
)
def test_escaped_and_unescaped_urls_are_parsed(setting, expected_repr, user, password):
    url = resolve_remote_url(setting)
    assert (repr(url), url.user, url.password) == (expected_repr, user, password)


def test_credentials_are_escaped_for_the_client_library():
    url = parse_url("redis://me:a@b/c@cache/0?prefix=p&db=1")
    assert url.format_with_credentials(url.client_options) == "redis://me:a%40b%2Fc@cache/0?db=1"
    assert parse_url("redis://cache").format_with_credentials() == "redis://cache"


def test_password_in_an_endpoint_is_redacted():
    error = OSError("no answer from http://me:hunter2@127.0.0.1:1/bucket?sig=hunter2 in 5 s")
    message = parse_url("s3://bucket").format_redacted_error(error)
    assert message == "no answer from http://127.0.0.1:1/bucket in 5 s"


def test_password_and_secret_options_are_redacted():
    url = parse_url("s3://me:p@ss@bucket?token=t0ken")
    assert url.format_redacted_error(OSError("p@ss, p%40ss, t0ken")) == "***, ***, ***"


def test_identifier_does_not_depend_on_credentials():
    urls = ["redis://:a@cache?password=a", "redis://:b@cache?password=b", "redis://cache?prefix=b"]
    first, second, third = (parse_url(url).identifier for url in urls)
    assert first == second != third


def test_subdirectory_extends_the_path_or_the_database_prefix():
    assert repr(resolve_remote_url("s3://bucket/a", "b")) == "s3://bucket/a/b"
    url = resolve_remote_url("postgres://db/lab", "b")
    assert (url.path, url.key_prefix) == ("/lab", "nbcheckpoint/b")


def test_unsupported_scheme_error_lists_all_supported_schemes():
    with pytest.raises(RemoteError, match=r"redsi:// is not supported; .* s3://, .* and file://$"):
        resolve_remote_url("redsi://cache")
