"""Shards over HTTP: retries, resuming, redirects, proxies and credentials."""

import base64
import gzip
import logging
import random
import shutil
import socket
import ssl
import subprocess
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace

import pytest
import requests
import torch

from ddp_tutorial import UsageError, fit, launch, process_group, stream_shards
from ddp_tutorial.data.shards import http_file
from ddp_tutorial.data.shards.http_session import origin
from ddp_tutorial.data.shards.index import index_shards
from support import require
from support.shards import (
    Handler,
    serving,
    streamed_labels,
    tar_of_labels,
    write_file,
)

LABELS = list(range(100))
SECRET = "hunter2"
TOKEN = {"Authorization": f"Bearer {SECRET}"}
CREDENTIALS = {**TOKEN, "X-Api-Key": SECRET, "Cookie": f"session={SECRET}"}


@pytest.fixture(autouse=True)
def sleeps(monkeypatch):
    """Record the waits between attempts instead of sleeping."""
    recorded = []
    monkeypatch.setattr(http_file, "time", SimpleNamespace(sleep=recorded.append))
    return recorded


@pytest.fixture(autouse=True)
def shard():
    write_file("s/a.tar", tar_of_labels(LABELS))
    index_shards("s")


@pytest.fixture(autouse=True)
def no_secret_is_logged(caplog):
    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.DEBUG, logger="urllib3")  # Kubeflow's client raises its level.
    yield
    assert SECRET not in "".join(record.getMessage() for record in caplog.get_records("call"))


@pytest.fixture
def proxy(monkeypatch):
    with serving(Handler.forward) as server:
        monkeypatch.setenv("http_proxy", server.url)
        yield server


@pytest.fixture(params=["direct", "through a proxy"])
def with_and_without_proxy(request):
    proxy = None if request.param == "direct" else request.getfixturevalue("proxy")
    yield
    assert proxy is None or proxy.requests


@pytest.fixture
def closed_port_url():
    with socket.socket() as reserved:  # Bound but not listening, so connections are refused.
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


def error_message(shards, **options):
    """Return the error, and check that neither it nor our frames' variables hold the secret."""
    with pytest.raises(UsageError) as caught:
        streamed_labels(shards, **options)
    assert SECRET not in "".join(traceback.format_exception(caught.value))
    report = traceback.TracebackException.from_exception(caught.value, capture_locals=True)
    our_frames = [frame for frame in report.stack if "/ddp_tutorial/" in frame.filename]
    assert our_frames and SECRET not in str([frame.locals for frame in our_frames])
    return str(caught.value)


def basic_auth(login):
    return "Basic " + base64.b64encode(login.encode()).decode()


def require_credentials(request):
    accepted = (TOKEN["Authorization"], basic_auth(f"me:{SECRET}/@"))
    if request.headers["Authorization"] in accepted or request.path.endswith(f"?sig={SECRET}"):
        request.send_file()
    else:
        request.reply(401)


@pytest.mark.parametrize("name, compress", [("a.tar", bytes), ("a.tgz", gzip.compress)])
def test_an_interrupted_transfer_resumes_at_the_next_byte(name, compress):
    write_file(f"t/{name}", compress(tar_of_labels(LABELS)))
    index_shards("t")
    size = Path("t", name).stat().st_size
    chunk = size // 20

    def respond(request):
        request.send_file(max_bytes=chunk if request.file.name == name else 15)

    with serving(respond) as server:
        index_shards(f"{server.url}/t/", Path("mine.json"))
        ranges = [request.headers["Range"] for request in server.requests_for(name)]
        assert streamed_labels(f"{server.url}/t/") == LABELS
    assert ranges == [None, *(f"bytes={start}-" for start in range(chunk, size, chunk))]


def test_an_interrupted_chunked_transfer_resumes_without_a_known_size():
    def respond(request):
        if request.attempt > 1:
            return request.send_file()
        data = request.file.read_bytes()
        body = b"%x\r\n" % len(data) + data[:5000]
        request.reply(200, body, Content_Length=None, Transfer_Encoding="chunked")

    with serving(respond) as server:
        (counted,), _ = index_shards(f"{server.url}/s/a.tar", Path("mine.json"))
    assert counted.samples == 100
    assert [request.headers["Range"] for request in server.requests] == [None, "bytes=5000-"]


@pytest.mark.parametrize("seed", range(4))
def test_any_mix_of_failures_gives_the_same_samples(seed):
    rng = random.Random(seed)

    def respond(request):
        headers = rng.choice([{}, {"Content_Length": None}]) if request.file.stem == "a" else {}
        phase = request.attempt % 4
        if phase == 1:
            request.reply(rng.choice([408, 429, 500, 503]))
        elif phase == 2:
            pass  # Close the connection without a response.
        else:
            request.send_file(max_bytes=rng.randint(1, 30_000), ranges=phase == 0, **headers)

    with serving(respond) as server:
        assert streamed_labels(f"{server.url}/s/") == LABELS


def test_five_attempts_without_progress_are_an_error(sleeps):
    with serving(lambda request: request.send_file(max_bytes=5000, ranges=False)) as server:
        message = error_message(f"{server.url}/s/?k={SECRET}")
    assert "after 5000 of 112640 bytes) after 5 attempts" in message
    assert sleeps == [0, 1, 2, 4]


def test_a_connection_error_names_its_cause(closed_port_url, monkeypatch):
    url = f"{closed_port_url}/s/?k={SECRET}"
    assert "refused) after 5 attempts" in error_message(url)
    monkeypatch.setenv("http_proxy", closed_port_url.replace("//", f"//me:{SECRET}@"))
    assert "(proxy error: " in error_message(url)


def test_a_malformed_response_is_not_quoted():
    with serving(lambda request: request.wfile.write(f"{request.path}\r\n".encode())) as server:
        assert "after 5 attempts" in error_message(f"{server.url}/s/?k={SECRET}")


@pytest.mark.parametrize(
    "retry_after, seconds",
    [
        ("7", 7),
        ("Thu, 01 Jan 1970 00:00:39 GMT", 9),
        ("Thu, 01 Jan 1970 00:00:09 GMT", 0),
        ("soon", 0),
    ],
)
def test_retry_after_is_obeyed_for_index_and_shard(sleeps, monkeypatch, retry_after, seconds):
    monkeypatch.setattr("urllib3.util.retry.time", SimpleNamespace(time=lambda: 30))

    def respond(request):
        if request.attempt == 1:
            request.reply(429, Retry_After=retry_after)
        else:
            request.send_file()

    with serving(respond) as server:
        assert streamed_labels(f"{server.url}/s/") == LABELS
    assert sleeps == [seconds, seconds]


@pytest.mark.parametrize(
    "headers, seconds",
    [
        ({"RateLimit": '"resolvers";r=0;t=300'}, 301),
        ({"RateLimit": '"day";r=9;t=5000, "minute"; t=20; r=0, "second";r=0;t=1'}, 21),
        ({"RateLimit": '"resolvers";r=0;t=55', "Retry_After": "7"}, 7),
        ({"RateLimit": '"resolvers";r=0;t=soon'}, 0),
    ],
)
def test_a_used_up_rate_limit_is_waited_for(sleeps, headers, seconds):
    def respond(request):
        if request.attempt == 1:
            request.reply(429, **headers)
        else:
            request.send_file()

    with serving(respond) as server:
        assert streamed_labels(f"{server.url}/s/") == LABELS
    assert sleeps == [seconds, seconds]


def test_repeated_waits_end_before_the_other_ranks_time_out(sleeps):
    with serving(lambda request: request.reply(429, RateLimit='"api";r=0;t=200')) as server:
        assert "longer than the limit of 480 s" in error_message(f"{server.url}/s/")
    assert sleeps == [201, 201]


def test_a_retry_after_over_the_limit_is_an_immediate_error(sleeps):
    with serving(lambda request: request.reply(503, Retry_After="86400")) as server:
        assert "longer than the limit of 480 s" in error_message(f"{server.url}/s/")
    assert not sleeps


@pytest.mark.parametrize("change", ["ETag", "Last_Modified", "longer", "shorter", "content"])
def test_a_file_that_changes_between_attempts_is_an_error(change):
    new_labels = {"longer": range(200), "shorter": range(5)}.get(change, range(100, 200))

    def respond(request):
        if request.file.name == "a.tar" and request.attempt == 2:
            write_file("s/a.tar", tar_of_labels(new_labels))
        headers = {change: f"v{request.attempt}"} if change in ("ETag", "Last_Modified") else {}
        request.send_file(max_bytes=50_000, ranges=change != "content", **headers)

    with serving(respond) as server:
        assert "a.tar changed while it was being read" in error_message(f"{server.url}/s/")


@pytest.mark.parametrize("headers", [{}, {"Content_Length": None}])
def test_an_index_made_over_http_keeps_old_entries_and_detects_a_new_size(cli, headers):
    write_file("s/b.tar", tar_of_labels([100]))
    with serving(lambda request: request.send_file(**headers)) as server:
        for name in "ab":
            assert cli("index", f"{server.url}/s/{name}.tar", "-o", "mine.json")[0] == 0
        assert streamed_labels(f"{server.url}/s/{{a,b}}.tar", index="mine.json") == [*LABELS, 100]
        write_file("s/b.tar", tar_of_labels([7]) + bytes(512))
        message = error_message(f"{server.url}/s/b.tar", index="mine.json")
    assert "b.tar has 10752 bytes but the index says 10240" in message


def test_content_encoding_is_neither_requested_nor_decoded():
    write_file("t/a.tgz", gzip.compress(tar_of_labels(LABELS)))
    index_shards("t")
    with serving(lambda request: request.send_file(100, Content_Encoding="gzip")) as server:
        assert streamed_labels(f"{server.url}/t/a.tgz", index="t/index.json") == LABELS
    assert server.header_values("Accept-Encoding") == {"identity"}


@pytest.mark.parametrize("status, advice", [(401, "token"), (403, "token"), (404, "at that URL")])
def test_a_client_error_is_not_retried_and_says_what_to_do(sleeps, status, advice):
    with serving(lambda request: request.reply(status)) as server:
        url = server.url.replace("//", f"//me:{SECRET}@") + f"/s/a.tar?sig={SECRET}"
        message = error_message(url, index="s/index.json", headers=TOKEN)
        assert f"{server.url}/s/a.tar (HTTP Error {status}" in message and advice in message
        assert len(server.requests) == 1
        for without_index in (url, f"{server.url}/s/"):
            assert ("token" in error_message(without_index)) == (status != 404)
    assert not sleeps


def test_every_way_to_pass_credentials(cli, monkeypatch):
    with serving(require_credentials) as server:
        folder = f"{server.url}/s/"
        assert "DDP_TUTORIAL_HEADERS" in error_message(folder)
        for shards, headers in [
            (folder, TOKEN),
            (folder, {"authorization": f"Bearer {SECRET}\n"}),  # As read from a file.
            (folder.replace("//", f"//me:{SECRET}%2F%40@"), None),
            (folder.replace("//", "//me:wrong@"), {"authorization": f"Bearer {SECRET}"}),
            (f"{folder}?sig={SECRET}", None),
            (f"{folder}a.tar?sig={SECRET}", None),
        ]:
            assert streamed_labels(shards, headers=headers) == LABELS
            stream = stream_shards(shards, headers=headers, global_batch_size=4, decode=repr)
            assert SECRET not in f"{vars(stream)} {next(iter(stream))}"
        monkeypatch.setenv("DDP_TUTORIAL_HEADERS", f"X-Team: a:b\nAuthorization: Bearer {SECRET}")
        assert cli("index", folder, "-o", "mine.json")[0] == 0
        assert server.requests[-1].headers["X-Team"] == "a:b"
    assert Path("mine.json").read_text() == Path("s/index.json").read_text()


def test_workers_do_not_share_a_connection_with_their_parent():
    def respond(request):
        request.close_connection = False  # Invite the client to reuse the connection.
        request.protocol_version = "HTTP/1.1"
        require_credentials(request)

    with serving(respond) as server:
        assert streamed_labels(f"{server.url}/s/", headers=TOKEN, num_workers=2) == LABELS
    assert len({request.client_address for request in server.requests}) == len(server.requests) >= 3


def test_a_signature_for_one_shard_leaves_the_public_index_readable():
    def respond(request):
        is_signed = "?" in request.path
        if is_signed == (request.file.name == "a.tar"):
            request.send_file()
        else:
            request.reply(400)

    with serving(respond) as server:
        assert streamed_labels(f"{server.url}/s/a.tar?sig=1") == LABELS


@pytest.mark.parametrize("absolute", [False, True])
def test_headers_follow_a_redirect_on_the_same_origin(with_and_without_proxy, absolute):
    def respond(request):
        if request.path.startswith("/old/"):
            prefix = request.server.url if absolute else ""
            request.reply(307, Location=prefix + request.path.replace("/old/", "/s/"))
        else:
            request.send_file(max_bytes=60_000)

    with serving(respond) as server:
        assert streamed_labels(f"{server.url}/old/", headers=CREDENTIALS) == LABELS
    for name, value in CREDENTIALS.items():
        assert server.header_values(name) == {value}


def test_a_login_in_the_url_follows_only_same_origin_redirects(with_and_without_proxy):
    def respond(request):
        if request.path.startswith("/old/"):
            request.reply(301, Location=request.server.url + request.path.replace("/old/", "/s/"))
        else:
            request.reply(302, Location=mirror.url + request.path)

    with serving() as mirror, serving(respond) as server:
        assert streamed_labels(server.url.replace("//", f"//me:{SECRET}@") + "/old/") == LABELS
    assert server.header_values("Authorization") == {basic_auth(f"me:{SECRET}")}
    assert mirror.header_values("Authorization") == {None}


def test_no_user_header_reaches_another_origin_but_range_does(with_and_without_proxy):
    def respond_as_mirror(request):
        if request.path.startswith("/old/"):
            request.reply(307, Location=request.path.replace("/old/", "/s/"))
        else:
            request.send_file(max_bytes=60_000)

    with (
        serving(respond_as_mirror) as mirror,
        serving(lambda request: request.reply(302, Location=mirror.url + request.path)) as server,
    ):
        assert streamed_labels(f"{server.url}/old/", headers=CREDENTIALS) == LABELS
    assert server.header_values("X-Api-Key") == {SECRET}
    assert SECRET not in "".join(str(request.headers) for request in mirror.requests)
    assert "bytes=60000-" in mirror.header_values("Range")


@pytest.mark.parametrize("hops", ["AB", "AAB", "AAABB", "ABA", "AABAA"])
def test_headers_are_sent_until_a_redirect_chain_first_leaves_the_origin(hops):
    received = [None] * len(hops)

    def respond(request):
        hop = int(request.path.partition("?hop=")[2])
        received[hop] = {name: request.headers[name] for name in CREDENTIALS}
        if hop + 1 < len(hops):
            request.reply(302, Location=f"{servers[hops[hop + 1]].url}/s/a.tar?hop={hop + 1}")
        else:
            request.send_file()

    with serving(respond) as first, serving(respond) as second:
        servers = {"A": first, "B": second}
        url = f"{first.url}/s/a.tar?hop=0"
        assert streamed_labels(url, index="s/index.json", headers=CREDENTIALS) == LABELS
    on_first_origin = hops.index("B")
    assert received[:on_first_origin] == [CREDENTIALS] * on_first_origin
    assert SECRET not in str(received[on_first_origin:])


def test_an_origin_is_a_scheme_a_host_and_a_port():
    assert origin("http://host/a") == origin("HTTP://Host:80/b")
    assert origin("https://host/a") == origin("https://host:443/b")
    others = ["http://host", "https://host", "https://host:80", "http://host:81", "http://a.host"]
    assert len({origin(url) for url in others}) == len(others)


@pytest.mark.parametrize("target", ["/s/index.json", "file:///s/a.tar", "http://127.0.0.1:port/"])
def test_a_looping_or_invalid_redirect_is_not_retried(sleeps, target):
    with serving(lambda request: request.reply(302, Location=f"{target}?k={SECRET}")) as server:
        assert "where it redirects to" in error_message(f"{server.url}/s/")
    assert not sleeps


def test_a_redirect_to_a_host_in_no_proxy_bypasses_the_proxy(proxy, monkeypatch):
    monkeypatch.setenv("http_proxy", proxy.url.replace("//", f"//me:{SECRET}@"))
    monkeypatch.setenv("no_proxy", "localhost")

    def respond(request):
        request.reply(302, Location=f"http://localhost:{mirror.server_port}{request.path}")

    with serving() as mirror, serving(respond) as server:
        assert streamed_labels(f"{server.url}/s/") == LABELS
    assert len(proxy.requests) == len(server.requests)
    assert proxy.header_values("Proxy-Authorization") == {basic_auth(f"me:{SECRET}")}
    assert mirror.header_values("Proxy-Authorization") == {None}


@pytest.mark.parametrize("headers", [TOKEN, {}])
def test_netrc_is_not_used(monkeypatch, tmp_path, headers):
    write_file("netrc", "machine 127.0.0.1 login me password other\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))

    def respond(request):
        if request.path.startswith("/old/"):
            request.reply(307, Location=request.path.replace("/old/", "/s/"))
        else:
            request.reply(302, Location=mirror.url + request.path)

    with serving() as mirror, serving(respond) as server:
        assert streamed_labels(f"{server.url}/old/", headers=headers) == LABELS
    assert server.header_values("Authorization") == {headers.get("Authorization")}
    assert mirror.header_values("Authorization") == {None}


def test_https_verifies_the_certificate_and_trusts_ssl_cert_file(monkeypatch, tmp_path):
    require(shutil.which("openssl"), "openssl")
    command = (
        "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem "
        "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(command.split(), check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("cert.pem", "key.pem")
    for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)
    with serving(lambda request: request.send_file(max_bytes=60_000), context) as server:
        assert "CERTIFICATE_VERIFY_FAILED" in error_message(f"{server.url}/s/?k={SECRET}")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
        assert streamed_labels(f"{server.url}/s/") == LABELS


def test_the_logs_of_other_requests_are_left_alone(caplog):
    with serving() as server:
        streamed_labels(f"{server.url}/s/?k={SECRET}")
        requests.get(f"{server.url}/s/index.json?not=ours", timeout=60)
    assert "not=ours" in caplog.text


def test_errors_about_malformed_input_do_not_show_the_secret(monkeypatch):
    with serving() as server:
        folder = f"{server.url}/s/"
        for headers in ({"A": f"{SECRET}\nB: c"}, {f"Bearer {SECRET}": ""}, SECRET, {"A": None}):
            assert "one line of ASCII" in error_message(folder, headers=headers)
        for unescaped in "/?#":
            url = folder.replace("//", f"//127.0.0.1:{SECRET}{unescaped}x@")
            assert "%2F" in error_message(url)
        assert "unbalanced" in error_message(f"{folder}{{0..1.tar?k={SECRET}")
        assert "limit" in error_message(f"{folder}{{0..9999999}}.tar?k={SECRET}")
        assert "no index" in error_message(f"{folder}a.tar", index=f"{folder}my é.json?k= {SECRET}")
        assert "missing" in error_message(f"pipe:echo -H 'Authorization: Bearer {SECRET}'")
        assert "missing" in error_message(f"s3://key:{SECRET}@bucket/a.tar")
        monkeypatch.setenv("DDP_TUTORIAL_HEADERS", SECRET)
        assert "one line of ASCII" in error_message(folder)


def test_fit_stores_no_secret():
    def train(url):
        with process_group(device="cpu"):
            stream = stream_shards(
                url,
                headers=TOKEN,
                global_batch_size=50,
                decode=lambda sample: (torch.ones(1), int(sample["cls"])),
            )
            model = torch.nn.Linear(1, 100)
            optimizer = torch.optim.SGD(model.parameters())
            fit(model, stream, optimizer, epochs=1, global_batch_size=50, out="run")

    with serving(require_credentials) as server:
        launch(train, f"{server.url}/s/a.tar?sig={SECRET}", nprocs=1)
    stored = {path.name: path.read_bytes() for path in Path("run").iterdir()}
    assert "snapshot.pt" in stored and SECRET.encode() not in b"".join(stored.values())


def test_without_requests_a_url_is_an_error_that_says_what_to_install(closed_port_url, monkeypatch):
    monkeypatch.setitem(sys.modules, "requests", None)
    monkeypatch.delitem(sys.modules, http_file.__name__)
    assert "pip install requests" in error_message(f"{closed_port_url}/s/?k={SECRET}")


@pytest.mark.slow
def test_local_shards_work_without_requests():
    code = """
import sys
sys.modules["requests"] = sys.modules["urllib3"] = None
from ddp_tutorial import stream_shards, write_shards
print(len(list(stream_shards("s", global_batch_size=50, decode=len))))
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout == "2\n", result.stderr
