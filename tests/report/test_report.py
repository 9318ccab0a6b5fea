"""The run report: input parsing, the run summary, and the HTML page rendered in a browser."""

import json
import math
import subprocess
import sys

import fsspec
import numpy as np
import pytest
import tiny
from typer.testing import CliRunner

import fivefold
from fivefold.checkpoint.storage_path import StoragePath
from fivefold.cli import app
from fivefold.report.history import read_history
from fivefold.report.page import write_page
from fivefold.report.run_report import write_run_report

MARKUP = "</script><img src=x onerror=alert(1)><b>bold</b><a href='x.html'>link</a> &amp; {{ 7 * 7 }} <!--"


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def write_fake_run(
    output_directory, steps=60, signal_interval=10, events=(), layer="model.layers", losses=None, planned=None
):
    """Write synthetic run logs. The attention logit of layer 2 peaks at 5000 in the second-to-last sample."""
    output_directory.mkdir(parents=True)
    noise, sampled_steps = (
        np.random.default_rng(0).normal(size=steps + 1).tolist(),
        range(signal_interval, steps + 1, signal_interval),
    )
    metrics = (
        {"step": n, "loss": (losses or {}).get(n, 2 + 4 / n**0.5 + noise[n] / 50), "grad_norm": math.exp(noise[n] / 9)}
        | {"lr": 1e-3}
        for n in range(1, steps + 1)
    )
    write_jsonl(output_directory / "metrics.jsonl", metrics)
    make_quantiles = lambda n: {"0.01": -1 - n / steps, "0.5": 0.0, "0.99": 1 + n / steps, "non_finite": 0}  # noqa: E731
    signals = (
        {"step": n, "expert_load": {f"{layer}.0": [0.75, 0.25]}}
        | {"attention_logit": {f"{layer}.{i}": 5000 if (i, n) == (2, sampled_steps[-2]) else 10 + i for i in range(4)}}
        | {"grad_rms": {f"{layer}.{i}.{name}.weight": 1e-3 / (1 + i) for i in range(4) for name in "qk"}}
        | {"quantiles": {f"{layer}.0": {"input": make_quantiles(0), "output": make_quantiles(n)}}}
        for n in sampled_steps
    )
    write_jsonl(output_directory / "signals.jsonl", signals)
    write_jsonl(output_directory / "events.jsonl", events)
    (output_directory / "run.yaml").write_text(json.dumps({"steps": planned or steps, "model": {"source": layer}}))
    return str(output_directory)


def make_event(kind, step=30, **fields):
    return {"step": step, "kind": kind, "message": f"About {kind}."} | fields


def get_traces(page, title):
    """Return the traces of the figure named `title`, after selecting it in the figure's menu, if there is one."""
    figure = page.locator("figure", has=page.get_by_text(title, exact=True))
    if figure.locator("select").count():
        figure.locator("select").select_option(label=title)
    return figure.locator(".plot").evaluate("plot => plot.data")


@pytest.mark.parametrize(
    ("run", "expected_lead", "expected_text"),
    [
        ({}, "Healthy.", "After 60 steps"),
        ({"planned": 1000, "events": [make_event("spike")]}, "Healthy.", "At step 60 of 1,000"),
        (
            {"events": [make_event("skip"), make_event("skip"), make_event("rollback")]},
            "Recovered.",
            "2 skips, 1 rollback",
        ),
        ({"events": [make_event("log_z"), make_event("log_z", 40)]}, "Signs of instability.", "Step 30: About log_z."),
        ({"events": [make_event("stop", 60, diverged=True)]}, "Diverged.", "Step 60: About stop."),
        ({"events": [make_event("stop", 30, diverged=True)]}, "Healthy.", "After 60 steps"),
        ({"losses": dict.fromkeys(range(50, 61))}, "Diverged.", "not finite"),
        ({"losses": dict.fromkeys(range(50, 61), 9.0)}, "Worse than at the start.", "to 9."),
        ({"steps": 200, "losses": dict.fromkeys(range(150, 201), 4.0)}, "Signs of instability.", "as low as 2.3"),
        ({"steps": 0}, "Not started.", "No step"),
    ],
)
def test_verdicts(run, expected_lead, expected_text, tmp_path):
    (verdict,) = write_run_report([write_fake_run(tmp_path / "run", **run)], tmp_path / "page.html")
    assert verdict.lead == expected_lead and expected_text in verdict.text


def test_truncated_edited_and_corrupt_files_are_read(tmp_path):
    lines = ['\ufeff{"step": 1, "loss": 3}', "", '{"step": 2, "loss": 9}', "[1]", '{"step": 2, "loss": 2, "note": "x"}']
    lines += ["oops", '{"step": 3, "loss": NaN}', '{"step": 4, "loss": null}', '{"step": 5, "lo']
    (tmp_path / "metrics.jsonl").write_bytes("\r\n".join(lines).encode())
    write_jsonl(tmp_path / "signals.jsonl", [{"step": 1, "attention_logit": {"a": None}, "quantiles": {"a": 3}}])
    write_jsonl(tmp_path / "events.jsonl", [{"step": 1, "rows": 3, "tokens": [4], "message": "\ud800"}])
    (tmp_path / "run.yaml").write_text("steps: [")
    run = read_history(StoragePath.from_url(tmp_path))
    np.testing.assert_equal(run.metrics.get_column("loss"), [[1, 2, 3, 4], [3, 2, math.inf, math.inf]])
    write_run_report([str(tmp_path)], tmp_path / "page.html")
    assert "2 lines in" in (tmp_path / "page.html").read_text()


def test_a_run_at_a_url(tmp_path):
    fsspec.filesystem("memory").put(write_fake_run(tmp_path / "run"), "/reported", recursive=True)
    assert write_run_report(["memory://reported"], tmp_path / "page.html")[0].lead == "Healthy."


def test_missing_metrics_and_unwritable_path_are_rejected(tmp_path):
    with pytest.raises(fivefold.UserError, match=r"has no metrics\.jsonl"):
        write_run_report([str(tmp_path / "nothing")], tmp_path / "page.html")
    with pytest.raises(fivefold.UserError, match="cannot write the page"):
        write_page(tmp_path, "title", [])


def test_no_torch_is_imported():
    code = "import sys, fivefold.report.run_report; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_real_run(tmp_path, open_page):
    run = tiny.make_run_config(tmp_path, "mixtral", monitor={"every": 2, "quantiles": [0.1, 0.5, 0.9]})
    fivefold.train(run)
    result = CliRunner().invoke(app, ["report", run["output"], "--html", str(tmp_path / "page.html")])
    assert result.output.startswith("Healthy.")
    page = open_page(tmp_path / "page.html")
    metrics, signals = (tiny.read_jsonl(tmp_path / "out" / f"{name}.jsonl") for name in ("metrics", "signals"))
    assert get_traces(page, "Loss")[0]["y"] == pytest.approx([line["loss"] for line in metrics], rel=1e-4)
    cells = get_traces(page, "Lowest attention entropy, nats: by layer and step")[0]["z"]
    np.testing.assert_allclose(np.transpose(cells), [[*line["attention_entropy"].values()] for line in signals], 1e-4)
    low, high, _ = get_traces(page, "Quantiles of model.layers.1: gradient")
    assert (low["name"], high["name"], high["fill"]) == ("0.1", "0.9", "tonexty")
    assert high["y"][-1] == pytest.approx(signals[-1]["quantiles"]["model.layers.1"]["gradient"]["0.9"], rel=1e-4)


def test_markup_is_escaped(tmp_path, open_page):
    spike = make_event(
        "spike", message=MARKUP, rows=[{"source": MARKUP, "rows": [4, 9]}], tokens=[{"text": "<i>x</i>"}]
    )
    events, name = (
        [spike, make_event(MARKUP, 5), make_event("log_z", 100, message=MARKUP)],
        "<img src=x onerror=alert(1)>",
    )
    runs = [
        write_fake_run(tmp_path / name, events=events, layer=MARKUP),
        write_fake_run(tmp_path / "other", signal_interval=30),
    ]
    write_run_report(runs, tmp_path / "page.html")
    page = open_page(tmp_path / "page.html")
    page.evaluate("() => Plotly.Fx.hover(document.querySelector('.plot'), [{curveNumber: 2, pointNumber: 0}])")
    assert "<b>bold</b>" in page.locator(".hovertext").text_content()
    assert page.locator("main :is(img, b, i, a[href], .plot text a)").count() == 0
    assert page.locator("p").first.inner_text().endswith(MARKUP)
    assert page.locator(".plot").first.locator(".legendtext").all_text_contents() == [
        name,
        "other",
        "spike",
        MARKUP,
        "log_z",
    ]
    assert f"{MARKUP}.3" in page.locator(".ytick").all_text_contents()
    events = page.locator("table").nth(1)
    assert events.locator("td").nth(2).inner_text().splitlines() == [
        MARKUP,
        f"Rows: {MARKUP} 4-9",
        "Tokens that set the batch apart: '<i>x</i>'",
    ]
    events.get_by_text("Step").click()
    assert events.locator("td:first-child").all_inner_texts() == ["5", "30", "100"]


def test_a_hundred_thousand_steps_make_a_small_page_that_keeps_the_spikes(tmp_path, open_page):
    events = [make_event("skip", step) for step in range(1, 5001)]
    events.insert(2500, make_event("rollback"))
    write_run_report(
        [write_fake_run(tmp_path / "run", 100_000, events=events, losses={54_321: 17.0})], tmp_path / "page.html"
    )
    write_page(tmp_path / "empty.html", "", [])
    assert (tmp_path / "page.html").stat().st_size - (tmp_path / "empty.html").stat().st_size < 400_000
    page = open_page(tmp_path / "page.html")
    loss = get_traces(page, "Loss")[0]
    assert len(loss["x"]) < 1500 and (54_321, 17) in zip(loss["x"], loss["y"], strict=True) and loss["x"][-1] == 100_000
    cells = get_traces(page, "Largest attention logit: by layer and step")[0]["customdata"]
    assert [max(row) for row in cells] == [10, 11, 5000, 13]
    assert get_traces(page, "Busiest expert, over an even share")[0]["y"][0] == 1.5
    assert page.locator("tbody tr").count() == 101 and page.get_by_text("About rollback.").count() == 1
