"""Secrets are never written to the store, and API clients are keyed by their settings."""

import base64
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from kernel_pair import RerunCase, make_cell
from live_files import read_files

SECRET = "sk-4f9a1c77b2e0"
IN_VARIABLE = f"api_key = '{SECRET}'"
IN_ENVIRONMENT = f"import os; os.environ['HF_TOKEN'] = '{SECRET}'"

PLACEHOLDER_CASES = {
    "in values": RerunCase(
        IN_VARIABLE, "y = {'auth': f'Bearer {api_key}', 'raw': api_key.encode()}", "y"
    ),
    "in outputs": RerunCase(IN_VARIABLE, "print(api_key)\ndisplay([api_key])\ny = 1", "y"),
    "as the result": RerunCase(IN_VARIABLE, "api_key", "_"),
    "from the environment": RerunCase(IN_ENVIRONMENT, "y = [os.environ['HF_TOKEN']]", "y"),
    "into the environment": RerunCase(
        IN_VARIABLE + "; import os", "os.environ['X'] = api_key", "os.environ['X']"
    ),
    "in the cell's code": RerunCase(
        "", f"{IN_VARIABLE}\ndef f(): return '{SECRET}'", "(api_key, f())"
    ),
    "in a URL": RerunCase(
        f"config = {{'db': 'postgresql://me:{SECRET}@localhost/db'}}", "y = dict(config)", "y"
    ),
    "in a changed input": RerunCase(
        IN_VARIABLE + "; headers = {}", "headers['key'] = api_key", "headers"
    ),
    "encoded in a request": RerunCase(
        "import requests; password = 'sk-4f9a1c77b2e0/&'",
        "y = requests.Request('GET', 'http://localhost', params={'p': password}, auth=('me', password)).prepare()",
        "(y.url, y.headers)",
    ),
    "truncated in an output": RerunCase(
        f"api_key = '{SECRET * 5}'", "print(api_key[:40] + '...')", "1"
    ),
    "at the end of a preview": RerunCase(IN_VARIABLE, "y = 'x' * 70 + api_key", "y"),
}
UNSERIALIZABLE_CASES = {
    "in a text array": "import numpy as np; y = np.array([api_key] * 9000)",
    "in a small text array": "import numpy as np; y = np.array([api_key])",
    "in a frame": "import pandas as pd; y = pd.DataFrame({'key': [api_key] * 90_000})",
}


def assert_not_stored(directory):
    for path, data in read_files(directory / ".nbcheckpoint").items():
        assert SECRET[:9].encode() not in data, path
        assert base64.b64encode(f"me:{SECRET}".encode())[:20] not in data, path
        assert SECRET.encode("utf-32-le") not in data, path


@pytest.mark.parametrize("case", PLACEHOLDER_CASES.values(), ids=PLACEHOLDER_CASES)
def test_secret_is_restored_from_the_kernel_and_not_stored(kernels, case):
    kernels.assert_hits(case)
    assert_not_stored(kernels.directory)


@pytest.mark.parametrize("body", UNSERIALIZABLE_CASES.values(), ids=UNSERIALIZABLE_CASES)
def test_cell_with_an_irreplaceable_secret_runs_again(kernels, body):
    kernels.assert_misses(RerunCase(IN_VARIABLE, body, "y[:1]", reason="secret"), same_value=True)
    assert_not_stored(kernels.directory)


def test_secret_read_from_a_file_is_not_stored(kernels):
    case = RerunCase(
        "",
        "api_key = open('key').read()",
        "api_key",
        file_setup=f"Path('key').write_text('{SECRET}')",
    )
    kernels.assert_misses(case, same_value=True)
    assert_not_stored(kernels.directory)


def test_getpass_result_is_not_stored(nb, server_url):
    for answer, expected_work in ((SECRET, ["ran"]), ("another-password", [])):
        nb.start()
        nb.run("from getpass import getpass; from urllib.request import urlopen")
        nb.try_run("typed = getpass()", answer=answer)
        cell = make_cell(f"y = [typed, urlopen('{server_url}').status]")
        assert (nb.run(cell).work, nb.evaluate("y")) == (expected_work, [answer, 200])
    assert_not_stored(nb.directory)


@pytest.fixture(scope="module")
def server_url():
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def send_reply(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            body = f'{{"id": "{self.path.split("/")[1]}"}}'.encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_POST = send_reply

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{httpd.server_port}"
        httpd.shutdown()


# Each case is code that creates `client` from `url` and `key`, and a request expression.
CLIENTS = {
    "requests": (
        "import requests; client = requests.Session(); client.headers.update({'Authorization': key, 'Where': url})",
        "client.get(client.headers['Where']).json()",
    ),
    "httpx": (
        "import httpx; client = httpx.Client(base_url=url, headers={'X-Api-Key': key})",
        "client.get('a').json()",
    ),
    "openai": (
        "import openai; client = openai.OpenAI(base_url=url, api_key=key)",
        "client.models.retrieve('m').id",
    ),
    "boto3": (
        "import boto3; client = boto3.client('s3', endpoint_url=url, region_name='us-east-1', "
        "aws_access_key_id='dummy', aws_secret_access_key=key)",
        "client.get_object(Bucket='b', Key='k')['Body'].read()",
    ),
}


@pytest.mark.parametrize(("create_client", "request_expression"), CLIENTS.values(), ids=CLIENTS)
def test_client_is_keyed_by_its_settings(kernels, server_url, create_client, request_expression):
    def make_setup(path, key):
        return f"url, key = '{server_url}/{path}', '{key}'\n{create_client}"

    body = f"y = {request_expression}\nagent = [client]"
    # The first client has an open connection, and the second has a different key.
    case = RerunCase(
        f"{make_setup('one', SECRET)}\n{request_expression}",
        body,
        "(y, agent[0] is client)",
        make_setup("one", "renewed-key"),
    )
    case.reason = "used the network"
    kernels.assert_hits(case)
    case.new_setup, case.reason = make_setup("two", SECRET), "`client`"
    kernels.assert_misses(case)
    assert_not_stored(kernels.directory)


def test_rotating_a_key_in_the_environment_keeps_the_hit(kernels, server_url):
    body = f"from urllib.request import urlopen\ny = [urlopen('{server_url}').status, os.environ['HF_TOKEN']]"
    kernels.assert_hits(
        RerunCase(IN_ENVIRONMENT, body, "y", IN_ENVIRONMENT.replace("4f9a", "0000"))
    )


def test_hit_reports_that_the_run_used_a_subprocess(kernels):
    kernels.assert_hits(RerunCase("", "y = !echo 1", "y", reason="used a subprocess"))
