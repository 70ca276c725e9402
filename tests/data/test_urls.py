"""Inputs and outputs that are URLs, against a real web server and a real S3 server."""

import gzip
import hashlib
import os
import random
import shutil
import socket
import ssl
import subprocess
import threading
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import s3fs

from pwflow.data import object_store
from pwflow.model.paths import key_of_url, show_url
from tests.testbed import gcs
from tests.testbed.needs import need
from tests.testbed.s3 import s3_server
from tests.testbed.web import Relay, web_server

DATA = random.Random(1).randbytes(3_000_000)


@pytest.fixture
def web(tmp_path):
    with web_server(tmp_path / "site") as url, closing(Relay(url)) as relay:
        relay.folder = tmp_path / "site"
        yield relay


@pytest.fixture
def bucket(project, tmp_path):
    with s3_server(tmp_path / "s3") as s3, closing(Relay(s3.env["FSSPEC_S3_ENDPOINT_URL"])) as relay:
        login = {name: s3.env["FSSPEC_S3_" + name.upper()] for name in ("endpoint_url", "key", "secret")}
        relay.client = s3fs.S3FileSystem(**login, client_kwargs={"region_name": "us-east-1"}, use_listings_cache=False)
        relay.folder, relay.secret = s3.bucket, login["secret"]
        project.env |= s3.env | {"FSSPEC_S3_ENDPOINT_URL": relay.url, "AWS_MAX_ATTEMPTS": "1"}
        yield relay


def gets(relay):
    return [request for request in relay.requests if request.startswith("GET")]


def test_an_input_is_fetched_once_and_again_when_it_changes(project, web):
    (web.folder / "a b.txt").write_text("one\n")
    project.workflow(f"""
        task("default", ["x", "y"])
        file("x", "{web.url}/a b.txt", "cat {{input}} > x")

        @file("y", {{"text": "{web.url}/a b.txt"}})
        def y(t):
            open("y", "w").write(open(t.input.text).read())
    """)
    assert project.run("-n").reasons.keys() == {"x", "y"} and not gets(web)
    run = project.run()
    assert run.ran == ["x", "y"] and f"fetching {web.url}/a b.txt" in run.err
    assert project.run().ran == [] and project.run("-B").ran == ["x", "y"] and len(gets(web)) == 1
    assert f"{web.url}/a b.txt  4B; a source\n" in project.run("--how", "x").out
    shutil.rmtree(project / ".pwflow")
    assert project.run().ran == [] and len(gets(web)) == 1
    (web.folder / "a b.txt").write_text("another\n")
    assert project.run("-n").reasons["x"] == f"its input {web.url}/a b.txt changed"
    assert project.run().ran == ["x", "y"] and project.read("y") == "another\n"


def test_a_missing_file_is_not_a_server_that_is_down(project, web):
    project.workflow(f"""rule("{{n}}.out", "{web.url}/{{n}}.txt", "cp {{input}} {{output}}")""")
    assert f"{web.url}/a.txt, which does not exist" in project.run("a.out", status=2).err
    (web.folder / "a.txt").write_text("one")
    project.run("a.out")
    web.close()
    for flags in ([], ["-n"]):
        assert f"cannot look at {web.url}/a.txt: Connection refused" in project.run("a.out", *flags, status=2).err
    assert project.files() == ["a.out"]


def test_a_broken_download_is_resumed_and_never_used_half_done(project, web):
    (web.folder / "big").write_bytes(DATA)
    project.workflow(f"""file("out", "{web.url}/big", "cp {{input}} out")""")
    web.cut_answers_at = 1_000_000
    web.on_cut = lambda: setattr(web, "cut_answers_at", 1000)
    run = project.run(status=2)
    assert f"cannot fetch {web.url}/big" in run.err and not run.started
    web.cut_answers_at, web.on_cut = 700_000, lambda: None
    project.run()
    assert (project / "out").read_bytes() == DATA and web.answered_bytes < len(DATA) * 1.3


def test_a_file_that_changes_during_its_download_is_not_mixed(project, web):
    (big := web.folder / "big").write_bytes(DATA)
    os.utime(big, (1e9, 1e9))

    def replace():
        web.cut_answers_at = None
        big.write_bytes(DATA[::-1])

    project.workflow(f"""file("out", "{web.url}/big", "cp {{input}} out")""")
    web.cut_answers_at, web.on_cut = 1_000_000, replace
    project.run()
    assert (project / "out").read_bytes() == DATA[::-1] and project.run().ran == []


def test_with_a_digest_it_is_checked_and_works_offline(project, web):
    (web.folder / "a").write_bytes(b"wrong")
    right = hashlib.sha256(b"right").hexdigest()
    project.workflow(f"""file("out", url("{web.url}/a", sha256="{right}"), "cp {{input}} out")""")
    assert f"not {right}" in project.run(status=2).err and project.files() == []
    (web.folder / "a").write_bytes(b"right")
    project.run()
    web.close()
    assert project.run().ran == [] and project.run("-B").ran == ["out"] and project.read("out") == "right"


def test_credentials_reach_no_log(project, tmp_path):
    with web_server(tmp_path / "site", "--user", "me", "--pass", "hunter2") as url:
        (tmp_path / "site/a").write_text("one")
        address = url.replace("//", "//me:hunter2@") + "/a?token=sesame"
        project.workflow(f"""
            file("out", param("address", ""), "cp {{input}} out")
            file("plain", "{url}/a", "cp {{input}} plain")
        """)
        project.env["HOME"], given = str(project.scratch), "address=" + address
        said = project.run(given).err + project.run("-nB", given).out
        assert "401" in project.run("plain", given, status=2).err
        (project.scratch / ".netrc").write_text("machine 127.0.0.1 login me password hunter2\n")
        (project.scratch / ".netrc").chmod(0o600)
        project.run("plain", given)
    said += project.run(given, status=2).err
    said += "".join(f"{path} {path.read_text()}" for path in project.path.rglob("*") if path.is_file())
    assert project.read("out") == "one" and "hunter2" not in said and "sesame" not in said


@pytest.fixture
def odd_web():
    """A server that refuses HEAD and ignores ranges. `answers` has the status, headers and body for each address."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.logins[self.path] = self.headers["Authorization"]
            status, headers, body = server.answers[self.path]
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            with suppress(ConnectionError):
                self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.answers, server.logins = f"http://127.0.0.1:{server.server_port}", {}, {}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_an_etag_comes_before_size_and_date_and_those_before_content(project, odd_web):
    dated = {"Content-Length": 3, "Last-Modified": "Sun, 09 Sep 2001 01:46:40 GMT"}
    project.workflow(f"""
        task("default", ["bare.out", "dated.out", "tagged.out"])
        rule("{{n}}.out", "{odd_web.url}/{{n}}", "cp {{input}} {{output}}")
    """)

    def ran(body, tag):
        headers = {"/bare": {}, "/dated": dated, "/tagged": dated | {"ETag": tag}}
        odd_web.answers = {path: (200, each, body) for path, each in headers.items()}
        return project.run().ran

    assert len(ran(b"one", '"1"')) == 3
    assert ran(b"two", '"2"') == ["bare.out", "tagged.out"]
    dated["Last-Modified"] = "Mon, 10 Sep 2001 01:46:40 GMT"
    assert ran(b"two", '"2"') == ["dated.out"] and project.read("dated.out") == "two"


def test_a_proxy_a_signed_redirect_and_a_compressed_file_leave_the_bytes_alone(project, odd_web):
    packed, signed = gzip.compress(b"text"), "http://127.0.0.1:2/b?sig=a%2Fb%3D"
    odd_web.answers = {
        "http://127.0.0.1:1/a.gz?x=%7E": (302, {"Location": signed}, b""),
        signed: (200, {"Content-Encoding": "gzip", "ETag": "1"}, packed),
    }
    project.workflow("""file("out", "http://me:p%40ss@127.0.0.1:1/a.gz?x=%7E", "cp {input} out")""")
    project.run(env={"http_proxy": odd_web.url, "no_proxy": "", "NO_PROXY": ""})
    assert (project / "out").read_bytes() == packed
    assert list(odd_web.logins.values()) == ["Basic bWU6cEBzcw==", None]


def test_a_certificate_has_to_be_trusted(project, odd_web, tmp_path):
    pem = tmp_path / "both.pem"
    request = "req -x509 -nodes -newkey rsa:2048 -subj /CN=a -addext subjectAltName=IP:127.0.0.1 -keyout - -out -"
    pem.write_bytes(subprocess.check_output([need("openssl", apt="openssl"), *request.split()]))
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(pem)
    odd_web.finish_request = lambda client, *rest: odd_web.RequestHandlerClass(
        context.wrap_socket(client, server_side=True), *rest, odd_web
    )
    odd_web.answers = {"/a": (200, {"Content-Length": 3, "ETag": "1"}, b"one")}
    project.workflow(f"""file("out", "https://127.0.0.1:{odd_web.server_port}/a", "cp {{input}} out")""")
    assert "/a: [SSL: CERTIFICATE_VERIFY_FAILED]" in project.run(status=2).err
    assert project.run(env={"SSL_CERT_FILE": str(pem)}).ran == ["out"] and project.read("out") == "one"


def test_a_server_that_fails_is_silent_or_ignores_a_range_is_not_misread(odd_web, monkeypatch):
    odd_web.answers = {"/a": (200, {}, b"0123456789"), "/busy?sig=x": (503, {}, b""), "/gone": (410, {}, b"")}
    store = object_store.open_object_store(odd_web.url, "")
    assert b"".join(store.pieces("a", 4, store.stat("a"))) == b"456789" and store.stat("gone") is None
    with pytest.raises(OSError, match=r"^its server answers 503 Service Unavailable$"):
        store.stat("busy?sig=x")
    monkeypatch.setattr(object_store, "_PATIENCE", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(TimeoutError, match="has not answered"):
        object_store.open_object_store(f"http://127.0.0.1:{silent.getsockname()[1]}", "").stat("a")


def test_outputs_go_to_a_bucket_and_stay_current_there(project, bucket):
    bucket.client.pipe({"bucket/in/a.txt": b"a", "bucket/in/b.txt": b"b", "bucket/in/deep/c.txt": b"c"})
    project.workflow("""
        found = match("s3://bucket/in/{n}.txt")
        assert glob("s3://bucket/in/*.txt") == [each.path for each in found] and len(glob("s3://bucket/**/*.txt")) == 3
        file("all", expand("s3://bucket/out/{n}.up", n=[each.n for each in found]), "cat {input} > all")
        rule("s3://bucket/out/{n}.up", "s3://bucket/in/{n}.txt", "tr a-z A-Z < {input} > {output}; echo > {output}.idx")
        file("tree", "s3://bucket/in/", "cat {input}/deep/* > tree")
    """)
    run = project.run("all", "tree")
    assert (project.read("all"), project.read("tree")) == ("AB", "c") and "] s3://bucket/out/a.up" in run.err
    assert sorted(os.listdir(bucket.folder / "out")) == ["a.up", "a.up.idx", "b.up", "b.up.idx"]
    assert project.run("all", "tree").events("planned")[0]["to_check"] == 0

    bucket.client.pipe({"bucket/in/a.txt": b"z", "bucket/out/b.up": b"edited"})
    assert "only has to be sent" in project.run("-n").reasons["s3://bucket/out/b.up"]
    assert len(project.run().ran) == 2
    names = "a.up", "b.up", "b.up._old_"
    assert [(bucket.folder / "out" / name).read_text() for name in names] == ["Z", "B", "edited"]
    shutil.rmtree(project / ".pwflow/urls/s3")
    assert project.run().ran == []
    project.run("--clean")
    assert not {"a.up", "b.up"} & set(os.listdir(bucket.folder / "out"))
    assert bucket.secret not in "".join(log.read_text() for log in project.logs())


def test_an_output_appears_whole_or_not_at_all(project, bucket):
    (project / "in").write_bytes(DATA)
    project.workflow("""file("s3://bucket/out", "in", "cp in {output}; test -e go")""")
    project.run(status=2)
    assert not os.listdir(bucket.folder)
    project.write("go")
    bucket.cut_requests_at = 1_000_000
    assert "cannot write s3://bucket/out" in project.run(status=2).err and not bucket.client.exists("bucket/out")
    bucket.cut_requests_at = None
    assert project.run().ran == [] and (bucket.folder / "out").read_bytes() == DATA


def test_many_objects_are_looked_at_by_listing(project, bucket):
    for number in range(1100):
        (folder := bucket.folder / "in" / str(number)).mkdir(parents=True)
        (folder / "x").write_text("x")
    project.workflow("""file("all", glob("s3://bucket/in/*/x"), "cat {input} > all")""")
    assert project.run("-P").out.count("s3://bucket/in/") == 1100 and len(bucket.requests) < 40


def test_googles_client_serves_for_inputs_outputs_and_the_cache(project, netns_hosts):
    project.workflow("""file("gs://bucket/a", run="echo one > {output}")""")
    options = {"prefix": netns_hosts.prefix(), "env": gcs.CLIENT}
    with gcs.gcs_emulator(netns_hosts):
        project.run(**options)
        assert gcs.objects(netns_hosts) == {"a": 4}
        project.workflow("""file("b", glob("gs://bucket/?"), "cp {input} b")""")
        shutil.rmtree(project / ".pwflow")
        assert project.run("--cache", "gs://bucket/cache", **options).ran == ["b"]
        (project / "b").unlink()
        assert project.run("--cache", "gs://bucket/cache", **options).ran == [] and project.read("b") == "one\n"


def test_hosts_that_share_no_folder_get_the_copies(apart):
    (apart.scratch / "in").write_text("one")
    apart.workflow(f"""
        file("file://{apart.scratch}/out", "file://{apart.scratch}/in", "cp {{input}} {{output}}", log="out.log")
    """)
    apart.run()
    assert (apart.scratch / "out").read_text() == "one" and apart.run().ran == []


def test_the_cache_goes_by_what_a_url_holds(project, web, tmp_path):
    project.workflow(f"""file("out", "{web.url}/a", "cp {{input}} out")""")
    for text, ran in (("one", ["out"]), ("another", ["out"]), ("one", [])):
        (web.folder / "a").write_text(text)
        assert project.run("--cache", tmp_path / "cache").ran == ran and project.read("out") == text


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('file("http://127.0.0.1:1/x", run="true")', "can only be read"),
        ('file("s3://bucket/x/", run="true")', "is a folder"),
        ('file("s3://bucket/x", run="true", temp=True)', "cannot be 'temp'"),
        ('file("x", "nosuch://a/b", "true")', "fsspec knows no nosuch://"),
        ('file("x", url("http://127.0.0.1:1/x", sha256="abc"), "true")', "64 hexadecimal digits"),
    ],
)
def test_a_url_that_cannot_work_is_refused(project, line, cause):
    project.workflow(line)
    assert cause in project.run(status=2).err


@pytest.mark.parametrize(
    "url", ["s3://b/a/../../../x", "s3://b/a//x", "https://h:8/a.txt", "file:///tmp/x", "gs://b/a?b"]
)
def test_a_copy_stays_in_its_folder_and_is_shown_as_its_url(url):
    key = key_of_url(url)
    assert key == os.path.normpath(key) and show_url(key) == url


def test_a_broken_download_from_a_bucket_goes_on_in_smaller_pieces(project, bucket):
    bucket.client.pipe("bucket/big", DATA)
    project.workflow("""file("out", "s3://bucket/big", "cp {input} out")""")
    bucket.cut_answers_at = 2_000_000
    project.run()
    assert (project / "out").read_bytes() == DATA
    bucket.close()
    assert "cannot look at s3://bucket/big: Could not connect" in project.run(status=2).err
