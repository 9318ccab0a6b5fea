"""URL credentials and control characters must reach neither a stored file nor the terminal."""

import base64
import functools
import http.server
import io
import json
import sys
import threading
import traceback
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest
import yaml

import fivefold
from fivefold import cli
from fivefold.config import DataConfig
from fivefold.data import VocabularySpec, open_train_dataset
from fivefold.utils.errors import UserError, sanitize_exceptions
from fivefold.utils.redaction import redact_text, redact_url, register_secrets

MODEL_CONFIG = {
    "model_type": "llama",
    "vocab_size": 257,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://user:SECRET@host:8080/a.jsonl", "https://***@host:8080/a.jsonl"),
        ("https://SECRET@host/a.jsonl", "https://***@host/a.jsonl"),
        ("https://:SECRET@host/a.jsonl", "https://***@host/a.jsonl"),
        ("ftp://me@example.org:SEC@RET@host/a.jsonl", "ftp://***@host/a.jsonl"),
        ("https://user:SEC?RET@host/a.jsonl", "https://***@host/a.jsonl"),
        ("s3://KEY:SEC/RET@bucket/a.jsonl", "s3://***@bucket/a.jsonl"),
        ("https://host/a.jsonl?download=true&sig=SECRET%3D", "https://host/a.jsonl?download=true&sig=***"),
        ("https://host/a.jsonl?SECRET==", "https://host/a.jsonl?***"),
        ("https://host/a.jsonl#token=SECRET", "https://host/a.jsonl#token=***"),
        ("https://u:SECRET@host/a?mail=a@b&sig=SECRET", "https://***@host/a?mail=***&sig=***"),
        ("az://container/a.jsonl?sig=SECRET", "az://container/a.jsonl?sig=***"),
        ("zip://a.jsonl::https://user:SECRET@host/a.zip", "zip://a.jsonl::https://***@host/a.zip"),
        ("simplecache::https://host/a?token=SECRET", "simplecache::https://host/a?token=***"),
        ("s3://bucket/part-?.jsonl", None),
        ("hf://datasets/owner/name@main/a.jsonl", None),
        ("abfs://container@account.dfs.core.windows.net/a.jsonl", None),
        ("github://owner:repository@main/a.jsonl", None),
        ("http://host:8080/a@2x.jsonl", None),
        ("https://host/docs#section", None),
        ("corpus/a?b=c.jsonl", None),
    ],
)
def test_url_is_redacted_once(url, expected):
    expected = expected or url
    assert redact_url(url) == redact_url(expected) == expected
    assert redact_text(f"cannot open '{url}': 403") == f"cannot open '{expected}': 403"
    assert json.loads(redact_text(json.dumps({"url": url, "step": 1}))) == {"url": expected, "step": 1}


def test_registered_secret_is_redacted_without_its_url():
    register_secrets("https://user:pass%2Fword-1@host/a?split=validation&token=token-value")
    assert redact_text("validation: bad pass/word-1 or token-value") == "validation: bad *** or ***"


class SignedUrlHandler(http.server.SimpleHTTPRequestHandler):
    """Serves a request with the right password or an unexpired signature. Files support byte ranges."""

    def send_head(self):
        signature = parse_qs(urlsplit(self.path).query).get("sig", [""])[0]
        has_password = self.headers["Authorization"] == "Basic " + base64.b64encode(b"user:SECRET-password").decode()
        if not (has_password or signature.startswith("SECRET-valid")):
            return self.send_error(403)
        if not self.headers["Range"] or self.path.endswith("/"):
            return super().send_head()
        first_byte, last_byte = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        content = Path(self.translate_path(self.path)).read_bytes()[first_byte : last_byte + 1]
        self.send_response(206)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return io.BytesIO(content)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def address(tmp_path, monkeypatch):
    """The host and port of a server for ./served. The working directory has a run file and its model."""
    pytest.importorskip("aiohttp")
    monkeypatch.chdir(tmp_path)
    for name in ("model", "served"):
        (tmp_path / name).mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps(MODEL_CONFIG))
    (tmp_path / "served/train.jsonl").write_text('{"prompt": "question", "completion": "a long answer"}\n' * 8)
    run = {
        "task": "sft",
        "model": {"source": "model", "init": "random"},
        "data": {"train": "served/train.jsonl", "tokenizer": "bytes", "seq_len": 16, "cache_dir": "cache"},
        "batch": {"global_size": 2},
        "steps": 1,
        "compile": False,
        "output": "output",
    }
    (tmp_path / "run.yaml").write_text(json.dumps(run))
    handler = functools.partial(SignedUrlHandler, directory=tmp_path / "served")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def run_command(monkeypatch, capsys):
    """Returns the exit code, and standard output followed by standard error."""
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # typer replaces it

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["fivefold", *arguments])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return exit_info.value.code, "".join(capsys.readouterr())

    return run


def test_run_stores_no_secret_and_resumes_with_a_rotated_signature(address, run_command, tmp_path):
    assert run_command("train", "run.yaml", "output=origin")[0] == 0
    assert run_command("ckpt", "convert", "origin", "served/origin.safetensors", "--to", "safetensors")[0] == 0
    terminal_text = ""
    for step_count in (2, 3):
        exit_code, text = run_command(
            "train",
            "run.yaml",
            f"steps={step_count}",
            f"data.train=http://{address}/train.jsonl?sig=SECRET-valid-{step_count}",
            f"data.validation=http://user:SECRET-password@{address}/train.jsonl",
            f"checkpoint.init_from=http://{address}/origin.safetensors?sig=SECRET-valid-{step_count}",
        )
        assert exit_code == 0, text
        terminal_text += text
    assert "Resuming from" in text
    assert run_command("report", "output")[0] == 0
    assert "SECRET" not in terminal_text
    assert [path for path in tmp_path.rglob("*") if path.is_file() and b"SECRET-" in path.read_bytes()] == []

    stored_config = yaml.safe_load((tmp_path / "output/run.yaml").read_text())
    assert stored_config["data"]["train"][0]["path"] == f"http://{address}/train.jsonl?sig=***"
    exit_code, text = run_command("train", "output/run.yaml")
    assert exit_code == 2
    assert "were not stored. Pass the complete URL" in text


def test_report_redacts_the_files_of_an_older_run(run_command, tmp_path):
    url = "https://user:SECRET-password@host/train.jsonl"
    (tmp_path / "run.yaml").write_text(json.dumps({"data": {"train": [{"path": url}]}}))
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "loss": 1.0}\n')
    (tmp_path / "events.jsonl").write_text(json.dumps({"step": 1, "kind": "data", "message": f"{url}: cut"}) + "\n")
    assert run_command("report", str(tmp_path), "--html", str(tmp_path / "report.html"))[0] == 0
    page = (tmp_path / "report.html").read_text()
    assert "https://***@host/train.jsonl: cut" in page
    assert "SECRET-" not in page


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("data.train=http://{}/train.jsonl?sig=SECRET-expired", "403"),
        ("data.train=http://user:SECRET-wrong@{}/train.jsonl", "403"),
        ("data.train=http://user:SECRET-password@{}/missing.jsonl", "404"),
        ("data.train=http://user:SECRET-password@{}/", "is a web page"),
        ("output=http://user:SECRET-wrong@{}/output", "http://***@"),
        ("checkpoint.init_from=http://{}/origin.safetensors?sig=SECRET-expired", "sig=***"),
        ("data.train=nonesuch://user:SECRET-password@{}/train.jsonl", "nonesuch"),
        ("data.train=[http://user:SECRET-password@{}/train.jsonl", "the override"),
        ("data.tokenizer=http://user:SECRET-password@{}/tokenizer", "http://***@"),
        ("model.source=http://user:SECRET-password@{}/model", "model.source"),
        ("steps=http://user:SECRET-password@{}/", "steps"),
        ("http://{}/train.jsonl?sig=SECRET-valid", "sig=***"),
        ("--http://user:SECRET-password@{}/", "No such option"),
    ],
)
def test_error_has_no_secret(address, run_command, argument, expected):
    exit_code, text = run_command("train", "run.yaml", argument.format(address))
    assert exit_code == 2
    assert expected in text
    assert "SECRET" not in text


@pytest.mark.parametrize("error_type", [UserError, KeyError])
def test_traceback_has_no_secret(error_type):
    message = "https://host/a?token=" + "secret".upper() + " \x1b[2J"
    with pytest.raises((UserError, RuntimeError)) as error_info, sanitize_exceptions():
        raise error_type(message) from ValueError(message)
    formatted = "".join(traceback.format_exception(error_info.value))
    assert error_type.__name__ in formatted
    assert "token=***" in formatted
    assert "SECRET" not in formatted
    assert "\x1b" not in formatted


def test_other_exceptions_propagate_unchanged():
    with pytest.raises(KeyError, match="name"), sanitize_exceptions():
        raise KeyError("name")


def test_control_characters_are_escaped(tmp_path, caplog):
    (tmp_path / "corpus").mkdir()
    (tmp_path / "corpus/\x1b[31m\nforged.bin").write_text("x")
    (tmp_path / "corpus/\x1b]0;title\x07.jsonl").write_text(json.dumps({"\x9b2J": "text"}))
    config = DataConfig(train=tmp_path / "corpus", cache_dir=tmp_path / "cache")
    with pytest.raises(fivefold.UserError) as error_info:
        open_train_dataset(config, VocabularySpec(257, None, "bytes", "causal_lm"), 0)
    assert r"\x1b[31m\nforged.bin" in caplog.messages[0]
    assert r"\x1b]0;title\x07.jsonl" in str(error_info.value)
    assert str(error_info.value).isprintable()
