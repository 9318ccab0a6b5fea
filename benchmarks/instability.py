"""Reproduces some of Wortsman et al.'s findings on a small byte-level model. A rerun only redraws the figures.

python benchmarks/instability.py TEXT_FILE OUTPUT_DIRECTORY [--images docs/images]
"""

import argparse
import json
import shutil
from pathlib import Path

import numpy as np

import fivefold
from fivefold.checkpoint.storage_path import StoragePath
from fivefold.report.history import RunHistory, read_history
from fivefold.report.page import Figure, write_page
from fivefold.report.run_report import write_run_report
from fivefold.report.sweep_report import SweepResult
from fivefold.tools.sweep import run_sweep

MODEL = {"model_type": "llama", "vocab_size": 257, "eos_token_id": 256, "tie_word_embeddings": False}
MODEL |= {"hidden_size": 64, "intermediate_size": 176, "num_hidden_layers": 3, "num_attention_heads": 2}
STEP_AXIS = {"title": {"text": "step"}}
LOG_AXIS = {"type": "log", "dtick": 1}


def make_smoothed_trace(run: RunHistory, key: str, name: str) -> dict:
    """Returns a Plotly trace of the metric `key`, averaged over windows of 20 steps."""
    steps, values = (x[: len(x) // 20 * 20].reshape(-1, 20).mean(1) for x in run.metrics.get_column(key))
    return {"x": steps, "y": values, "name": name, "mode": "lines"}


def measure_logit_growth(base_config: fivefold.RunConfig, output: Path) -> dict[str, list[Figure]]:
    sizes = {
        name: run_sweep(
            fivefold.load_config(base_config, [f"model.qk_norm={use_qk_norm}", f"output={output / name}"])
        ).sizes[0]
        for name, use_qk_norm in (("plain", False), ("qk-norm", True))
    }
    for name, size in sizes.items():
        print(
            f"{name}: LR sensitivity {size.lr_sensitivity:.3f}; best "
            f"{size.best_trial.final_loss:.3f} at lr {size.best_trial.lr}"
        )
        for trial in size.trials:
            run = read_history(StoragePath.from_url(trial.output))
            warning_step = next((event["step"] for event in run.events if event["kind"] == "attention_logit"), None)
            loss = make_smoothed_trace(run, "loss", "")
            divergence_steps = loss["x"][loss["y"] > np.minimum.accumulate(loss["y"]) + 0.15]
            print(
                f"  lr {trial.lr:g}: loss {trial.final_loss:.3f}, largest logit {trial.attention_logit:.3g}, warning "
                f"at step {warning_step}, loss 0.15 above its best at step "
                f"{int(divergence_steps[0]) if len(divergence_steps) else None}"
            )
    learning_rates = [trial.lr for trial in sizes["plain"].trials]
    axis = {
        "type": "log",
        "title": {"text": "learning rate"},
        "tickvals": learning_rates,
        "ticktext": list(map(str, learning_rates)),
    }
    losses, logits = (
        [
            {"x": learning_rates, "y": [getattr(t, key) for t in size.trials], "name": name}
            for name, size in sizes.items()
        ]
        for key in ("counted_loss", "attention_logit")
    )
    runs = {name: read_history(StoragePath.from_url(output / name / "lr-0.1")) for name in sizes}
    warning_steps = [event["step"] for event in runs["plain"].events if event["kind"] == "attention_logit"][:1]
    warning_layout = {
        "xaxis": STEP_AXIS,
        "shapes": [
            {"type": "line", "x0": x, "x1": x, "y0": 0, "y1": 1, "yref": "paper", "line": {"dash": "dot", "width": 1}}
            for x in warning_steps
        ],
        "annotations": [
            {"x": x, "y": 1, "yref": "paper", "text": " warning", "showarrow": False, "xanchor": "left"}
            for x in warning_steps
        ],
    }
    logit_series = [(name, run.signals["attention_logit"]) for name, run in runs.items()]
    return {
        "sensitivity": [
            Figure("Final loss", losses, {"xaxis": axis}),
            Figure("Largest attention logit", logits, {"xaxis": axis, "yaxis": LOG_AXIS}),
        ],
        "warning": [
            Figure(
                "Loss at lr 0.1", [make_smoothed_trace(run, "loss", name) for name, run in runs.items()], warning_layout
            ),
            Figure(
                "Largest attention logit at lr 0.1",
                [{"x": series.steps, "y": series.values.max(1), "name": name} for name, series in logit_series],
                warning_layout | {"yaxis": LOG_AXIS},
            ),
        ],
    }


def measure_z_loss(base_config: fivefold.RunConfig, output: Path) -> dict[str, list[Figure]]:
    """Compares z-loss weights without weight decay, the setting in which the paper observes log Z drift."""
    settings, runs = ["model.qk_norm=true", "optimizer.lr=0.1", "optimizer.independent_decay=0", "steps=2400"], {}
    for weight in (0, 1e-4, 1e-2):
        run_directory = output / f"z-loss-{weight}"
        fivefold.train(fivefold.load_config(base_config, [*settings, f"z_loss={weight}", f"output={run_directory}"]))
        run = runs[f"z_loss {weight:g}"] = read_history(StoragePath.from_url(run_directory))
        print(
            f"z_loss {weight:g}: log Z {run.metrics.get_column('log_z')[1][-100:].mean():.2f}, "
            f"loss {run.final_loss:.3f}"
        )
    return {
        "z-loss": [
            Figure(title, [make_smoothed_trace(run, key, name) for name, run in runs.items()], {"xaxis": STEP_AXIS})
            for key, title in (("log_z", "Output log Z"), ("loss", "Loss"))
        ]
    }


def measure_extrapolation(base_config: fivefold.RunConfig, output: Path) -> None:
    """Predicts the largest attention logit of the fifth hidden size from a fit to the four smaller sizes."""
    sizes = [f"hidden_size={32 * n},num_attention_heads={n},intermediate_size={88 * n}" for n in (1, 2, 3, 4, 6)]
    *small, large = run_sweep(fivefold.load_config(base_config, [f"output={output / 'sizes'}"]), [0.01], sizes).sizes
    for size in (*small, large):
        print(f"{size.parameter_count:,} parameters: largest logit {size.trials[0].attention_logit:.0f}")
    print(f"predicted for the last: {SweepResult(small, large.parameter_count).predicted_logits[0.01]:.0f}")


def save_screenshot(page_file: Path, image: Path, top_selector: str = "figure") -> None:
    """Captures from the first element that matches `top_selector` to the end of the first figure."""
    from PIL import Image
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_viewport_size({"width": 960, "height": 5000})
        page.goto(page_file.resolve().as_uri())
        page.wait_for_function("() => !document.querySelector('figure:not([data-drawn])')")
        first, last = (page.locator(selector).first.bounding_box() for selector in (top_selector, "figure"))
        page.screenshot(path=image, clip=first | {"width": 920, "height": last["y"] + last["height"] - first["y"]})
    Image.open(image).convert("RGB").quantize(64, Image.Quantize.FASTOCTREE).save(image, optimize=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text")
    parser.add_argument("output", type=Path)
    parser.add_argument("--images", type=Path, help="directory for PNG files; needs chromium, playwright and pillow")
    options = parser.parse_args()
    (options.output / "model").mkdir(parents=True, exist_ok=True)
    (options.output / "model/config.json").write_text(json.dumps(MODEL))
    config = fivefold.load_config(
        {
            "model": {"source": options.output / "model", "init": "random"},
            "data": {"train": options.text, "tokenizer": "bytes", "seq_len": 64},
            "batch": {"global_size": 16},
            "optimizer": {"independent_decay": 1e-4},
            "schedule": {"warmup_steps": 200},
            "steps": 800,
            "compile": True,
            "checkpoint": {"every": 0},
            "monitor": {"recover": False, "every": 10},
        }
    )
    for name, figures in (
        measure_logit_growth(config, options.output) | measure_z_loss(config, options.output)
    ).items():
        write_page(options.output / f"{name}.html", name, figures)
        if options.images:
            options.images.mkdir(parents=True, exist_ok=True)
            save_screenshot(options.output / f"{name}.html", options.images / f"monitor-{name}.png")
    measure_extrapolation(config, options.output)
    write_run_report([str(options.output / "plain/lr-0.1")], options.output / "report.html")
    if options.images:
        save_screenshot(options.output / "report.html", options.images / "monitor-report.png", "h1")
