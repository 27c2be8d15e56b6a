"""A hit sets the cookies that a service set during its run, which are stored encrypted."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

import pytest
from kernel_pair import RerunCase

SESSION_ID = "plain-words-of-a-session"
CLIENTS = {
    "requests": "import requests; client = requests.Session(); client.trust_env = False",
    "httpx": "import httpx; client = httpx.Client(trust_env=False, verify=False)",
}


class CookieHandler(BaseHTTPRequestHandler):
    """Sets a new tracking cookie for each request, and answers with the session's cookie."""

    request_numbers = count()

    def do_GET(self):
        cookies = self.headers.get("Cookie", "").split("; ")
        body = " ".join(cookie for cookie in cookies if cookie.startswith("sid=")).encode()
        self.send_response(200)
        self.send_header("Set-Cookie", f"visit={next(self.request_numbers)}")
        if self.path == "/login":
            self.send_header("Set-Cookie", f"sid={SESSION_ID}")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def url():
    with ThreadingHTTPServer(("127.0.0.1", 0), CookieHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("setup", CLIENTS.values(), ids=CLIENTS)
def test_hit_logs_in(kernels, url, setup):
    body = f"headers = dict(client.get('{url}/login').headers)"
    kernels.assert_hits(RerunCase(setup, body, f"client.get('{url}').text"))
    assert SESSION_ID in kernels.second_value
    files = [path for path in kernels.directory.rglob("*") if path.is_file()]
    assert not [path for path in files if SESSION_ID.encode() in path.read_bytes()]


def test_loop_resumes_and_hits_and_keeps_a_newer_login(kernels, url):
    cell = (
        "%%checkpoint pages --every 1\n"
        "for index in range(3):\n"
        "    work(index)\n"
        "    if index == 2 and sys.should_fail: raise ValueError\n"
        f"    client.get('{url}')\n"
    )
    directory = kernels.create_directory()
    runs = [(kernels.first, ["0", "1", "2"]), (kernels.second, ["2"]), (kernels.first, [])]
    for number, (kernel, expected_work) in enumerate(runs):
        kernels.reset(kernel, directory)
        kernel.run(f"{CLIENTS['requests']}\nimport sys; vars(sys)['should_fail'] = {not number}")
        kernel.run(f"_ = client.cookies.set('sid', '{number}')")
        assert kernel.try_run(cell).work == expected_work
        assert kernel.evaluate("[client.cookies['sid'], len(client.cookies)]") == [str(number), 2]


def test_hit_sets_and_deletes_the_cookies_of_an_aiohttp_session(kernels, url):
    setup = (
        "import aiohttp\n"
        "client = aiohttp.ClientSession(cookies={'old': 'a'}, cookie_jar=aiohttp.CookieJar(unsafe=True))\n"
        "async def get(path):\n"
        f"    async with client.get('{url}' + path) as response: return await response.text()\n"
    )
    cell = "%%checkpoint login\nwork()\nclient.cookie_jar.clear()\nawait get('/login')"
    directory = kernels.create_directory()
    for kernel, expected_work in [(kernels.first, ["ran"]), (kernels.second, [])]:
        kernels.reset(kernel, directory)
        kernel.run(setup)
        assert kernel.run(cell).work == expected_work
        kernel.run("text = await get('/'); jar = client.cookie_jar; await client.close()")
        expected = [f"sid={SESSION_ID}", 2, 2]
        assert kernel.evaluate("[text, len(jar), len(jar.host_only_cookies)]") == expected
    files = [path for path in kernels.directory.rglob("*") if path.is_file()]
    assert not [path for path in files if SESSION_ID.encode() in path.read_bytes()]
