"""Training and conversion against moto's S3 server on loopback, with injected HTTP errors."""

import io
import json
import logging
import math
import os
import re
import threading
import uuid
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

import pytest

from fivefold import UserError
from fivefold.checkpoint import CheckpointStore, convert, open_checkpoint
from fivefold.checkpoint.storage_path import StoragePath

s3fs = pytest.importorskip("s3fs")
pytest.importorskip("moto")


@dataclass
class Fault:
    pattern: str
    """Matched against "METHOD PATH?QUERY"."""
    status: int
    remaining_count: float = math.inf


class FaultInjector:
    """WSGI middleware that responds with `Fault.status` to requests matching `Fault.pattern`."""

    def __init__(self, application):
        self.application = application
        self.faults = []

    def __call__(self, environment, start_response):
        request = "{REQUEST_METHOD} {PATH_INFO}?{QUERY_STRING}".format(**environment)
        for fault in self.faults:
            if fault.remaining_count and re.search(fault.pattern, request):
                fault.remaining_count -= 1
                environment["wsgi.input"].read(int(environment.get("CONTENT_LENGTH") or 0))
                start_response(f"{fault.status} {HTTPStatus(fault.status).phrase}", [("Content-Length", "0")])
                return io.BytesIO()
        return self.application(environment, start_response)


@pytest.fixture(scope="module")
def server():
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    injector = FaultInjector(create_backend_app("s3"))
    http_server = make_server("127.0.0.1", 0, injector, threaded=True)
    thread = threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True)
    thread.start()
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{http_server.port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_MAX_ATTEMPTS": "1",  # botocore's own retries would hide the faults
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    with pytest.MonkeyPatch.context() as monkeypatch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr("fsspec.config.conf", {})
        monkeypatch.setattr(s3fs.S3FileSystem, "retries", 2)
        s3fs.S3FileSystem.clear_instance_cache()
        s3fs.S3FileSystem().mkdir("bucket")
        yield injector
    s3fs.S3FileSystem.clear_instance_cache()
    http_server.shutdown()
    thread.join()


@pytest.fixture
def output(server):
    yield StoragePath.from_url(f"s3://bucket/{uuid.uuid4().hex}")
    server.faults = []


def read_checkpoint_files(output):
    return {file.path: file.read_bytes() for file in (output / "checkpoints").list_files()}


def read_logged_steps(metrics):
    return [json.loads(line)["step"] for line in metrics.splitlines()]


def test_transient_errors_are_retried(server, output, train):
    train(output, 1)
    server.faults = [
        Fault(r"HEAD .*step-1/rank", 502, 1),
        Fault(r"GET .*step-1/index", 504, 1),
        Fault(r"GET .*prefix=.*checkpoints", 500, 1),
        Fault(r"PUT .*step-2/rank.*bin", 503, 1),
        Fault(r"PUT .*step-2/manifest", 429, 1),
        Fault(r"POST .*delete", 502, 1),
    ]
    assert train(output, 2, "checkpoint.keep=1").loss == train("local", 2).loss
    assert not any(fault.remaining_count for fault in server.faults)
    assert (output / "checkpoints").list_names() == ["step-2"]
    assert not (output / "superseded").exists()


def test_part_of_a_multipart_upload_is_retried(server, output, monkeypatch):
    monkeypatch.setattr(output.fs, "default_block_size", 5 * 2**20)
    server.faults = [Fault(r"PUT .*partNumber=2", 502, 1)]
    chunks = [os.urandom(5 * 2**20), os.urandom(2**10)]
    with (output / "shard").open_for_writing() as file:
        for chunk in chunks:
            file.write(chunk)
    assert server.faults[0].remaining_count == 0
    assert (output / "shard").read_bytes() == b"".join(chunks)


def test_outage_on_resume_is_an_error_and_changes_no_checkpoint(server, output, train):
    convert("chat", str(output / "checkpoints/step-3"), "native")
    expected_files = read_checkpoint_files(output)
    for pattern in (r"HEAD .*step-3/rank", r"GET .*step-3/rank", r"GET .*step-3/manifest", r"prefix=.*step-3"):
        server.faults = [Fault(pattern, 502)]
        with pytest.raises(UserError, match=r"^Cannot read .*step-3.*\(502\)"):
            train(output, 4)
    server.faults = []
    assert read_checkpoint_files(output) == expected_files


def test_outage_while_superseding_leaves_the_checkpoint_intact(server, output):
    convert("chat", str(output / "checkpoints/step-3"), "native")
    expected_files = read_checkpoint_files(output)
    for pattern in (r"HEAD .*checkpoints/step-3/rank", r"PUT .*superseded/.*rank", r"PUT .*superseded/.*manifest"):
        server.faults = [Fault(pattern, 502)]
        with pytest.raises(UserError, match=r"\(502\)"):
            CheckpointStore(str(output)).supersede_after(0)
    server.faults = []
    assert read_checkpoint_files(output) == expected_files


def test_outage_does_not_release_a_lease(server, output):
    with CheckpointStore(str(output)).lock():
        server.faults = [Fault(r"GET .*\.lease", 502, 2)]
        with pytest.raises(UserError, match=r"\(502\)"), CheckpointStore(str(output)).lock():
            pass


def test_failed_log_upload_is_retried(server, output, train):
    server.faults = [Fault(r"PUT .*metrics\.jsonl", 500, 2)]
    assert train(output, 1).step == 1
    assert read_logged_steps((output / "metrics.jsonl").read_bytes()) == [1]


def test_logs_that_cannot_be_uploaded_stay_on_disk(server, output, train, capsys, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    server.faults = [Fault(r"PUT .*metrics\.jsonl", 403)]
    train(output, 1)
    assert CheckpointStore(str(output)).list_steps() == [1]
    log_directory = re.search(r"are kept in (\S+)\. ", capsys.readouterr().err)[1]
    assert read_logged_steps(Path(log_directory, "metrics.jsonl").read_text()) == [1]


def test_missing_bucket_is_not_created(output, train):
    with pytest.raises(UserError, match="bucket does not exist"):
        train("s3://bukcet/run", 1)
    for to in ("hf", "safetensors", "deepspeed-universal"):
        with pytest.raises(UserError, match="bucket does not exist"):
            convert("chat", "s3://bukcet/export", to)
    assert output.fs.ls("", refresh=True) == ["bucket"]


def test_prefix_scoped_credentials_are_sufficient(server, output, train):
    inside_prefix = rf"\S+ /bucket/{output.name}/|GET /bucket\?.*prefix={output.name}(/|%2F)|POST /bucket\?delete"
    server.faults = [Fault(rf"^(?!{inside_prefix})", 403)]
    train(output, 2, "checkpoint.keep=1")
    convert(str(output), str(output / "export"), "hf")
    assert CheckpointStore(str(output)).list_steps() == [2]
    assert open_checkpoint(str(output / "export")).format == "hf"


def test_missing_credentials_raise_a_single_line_error(output, train, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    s3fs.S3FileSystem.clear_instance_cache()
    try:
        for overrides in ([f"output={output}"], [f"data.train={output}/*.jsonl"]):
            with pytest.raises(UserError, match=r"^[^\n]*s3://bucket[^\n]*Unable to locate credentials\.?$"):
                train("local", 1, *overrides)
    finally:
        s3fs.S3FileSystem.clear_instance_cache()
