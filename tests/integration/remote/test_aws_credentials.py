"""S3 and DynamoDB find credentials in the files of the AWS tools."""

import hashlib
import json
import shlex
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from servers import PASSWORD, USER

from nbcheckpoint.errors import RemoteError
from tests.integration.remote.machines import open_backend

KEYS = f"aws_access_key_id = {USER}\naws_secret_access_key = {PASSWORD}\n"
WRONG_KEYS = KEYS.replace(PASSWORD, "wrong")


def write_aws_file(name, content):
    path = Path.home() / ".aws" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)
    return path


def check_round_trip(url):
    backend = open_backend(url)
    backend.put_object("a/b", b"1")
    assert backend.list_objects("a") == {"b": 1}
    return backend


@pytest.fixture
def endpoint(get_server):
    return f"http://127.0.0.1:{get_server('s3').port}"


@pytest.fixture
def url(get_server, endpoint):
    return f"s3://checkpoints/{get_server('s3').make_prefix()}?endpoint={endpoint}"


def test_default_profile_is_used_and_is_not_an_input_of_a_cell(create_machine, url, monkeypatch):
    path = write_aws_file("credentials", f"[default]\n{KEYS}")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(path))
    first, second = create_machine(url), create_machine(url)
    first.nb.run("%%checkpoint x --every 1\nfor a in range(2):\n    wait_until_uploaded()")
    assert first.nb.evaluate("wait_until_uploaded()")
    assert second.load_values("x") == {"a": 1}
    assert b"hunter2" not in first.read_stored_bytes()
    assert b".aws" not in second.read_stored_bytes()


def test_profile_is_selected_by_variable_or_option(url, monkeypatch):
    write_aws_file("credentials", f"[default]\n{WRONG_KEYS}[lab]\n{KEYS}")
    with pytest.raises(Exception, match="SignatureDoesNotMatch"):
        check_round_trip(url)
    monkeypatch.setenv("AWS_PROFILE", "lab")
    check_round_trip(url)
    monkeypatch.setenv("AWS_PROFILE", "default")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", USER)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    check_round_trip(f"{url}&profile=lab")


def test_keys_in_variables_override_the_files(url, monkeypatch):
    write_aws_file("credentials", f"[default]\n{WRONG_KEYS}")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", USER)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", PASSWORD)
    check_round_trip(url)


def test_profile_sets_the_region_and_the_endpoint(url, endpoint):
    write_aws_file("config", f"[default]\n{KEYS}region = eu-west-1\nendpoint_url = {endpoint}\n")
    url = url.partition("?")[0]
    config = open_backend(url)._client.config
    assert (config["region"], config["endpoint"]) == ("eu-west-1", endpoint)
    assert check_round_trip(f"{url}?region=us-east-1")._client.config["region"] == "us-east-1"


def test_credential_process_is_used(url):
    credentials = {"Version": 1, "AccessKeyId": USER, "SecretAccessKey": PASSWORD}
    path = write_aws_file("output.json", json.dumps(credentials))
    write_aws_file("config", f"[default]\ncredential_process = cat {shlex.quote(str(path))}\n")
    check_round_trip(url)


def test_sso_token_is_exchanged_for_credentials(url, monkeypatch):
    tokens = []

    class PortalHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            tokens.append(self.headers["x-amz-sso_bearer_token"])
            credentials = {"accessKeyId": USER, "secretAccessKey": PASSWORD, "sessionToken": ""}
            self.send_response(200)
            self.end_headers()
            body = {"roleCredentials": credentials | {"expiration": 4 * 10**12}}
            self.wfile.write(json.dumps(body).encode())

    token = {"accessToken": "dummy token", "expiresAt": "2099-01-01T00:00:00Z"}
    token_path = write_aws_file(
        f"sso/cache/{hashlib.sha1(b'lab').hexdigest()}.json", json.dumps(token)
    )
    # botocore computes this directory when it is imported.
    monkeypatch.setattr(
        "botocore.tokens.SSOTokenProvider._SSO_TOKEN_CACHE_DIR", str(token_path.parent)
    )
    with HTTPServer(("127.0.0.1", 0), PortalHandler) as portal:
        portal_url = f"http://127.0.0.1:{portal.server_port}"
        monkeypatch.setenv("AWS_ENDPOINT_URL", portal_url)
        monkeypatch.setenv("AWS_ENDPOINT_URL_SSO", portal_url)
        write_aws_file(
            "config",
            "[default]\nsso_session = lab\nsso_account_id = 123456789012\nsso_role_name = Reader\n"
            f"[sso-session lab]\nsso_region = us-east-1\nsso_start_url = {portal_url}\n",
        )
        threading.Thread(target=portal.handle_request, daemon=True).start()
        check_round_trip(url)
    assert tokens == ["dummy token"]


def test_missing_credentials_error_names_the_remedy(url):
    with pytest.raises(RemoteError, match=r"no AWS credentials were found.*aws sso login"):
        open_backend(url)


def test_dynamodb_uses_a_profile(get_server):
    server = get_server("dynamodb")
    write_aws_file("config", f"[profile lab]\n{KEYS}region = eu-west-1\n")
    address = f"checkpoints/{server.make_prefix()}?endpoint=http://127.0.0.1:{server.port}"
    check_round_trip(f"dynamodb://{address}&profile=lab")
