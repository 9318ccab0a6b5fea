"""Question answering on SQuAD 1.1's development file.

    python benchmarks/squad.py dev-v1.1.json OUTPUT_DIRECTORY [KEY=VALUE...]

Fine-tunes bert-base-uncased on 40 of its 48 articles and scores it on every sixth, which is not the official split.
Then scores a published DistilBERT on all of it. A rerun resumes.
"""

import json
import sys
import time
from pathlib import Path

import fivefold

source_path, output_directory = Path(sys.argv[1]), Path(sys.argv[2])
articles = json.loads(source_path.read_bytes())["data"]
output_directory.mkdir(parents=True, exist_ok=True)
for name, held_out in (("train", False), ("validation", True)):
    split_articles = [article for index, article in enumerate(articles) if (index % 6 == 5) == held_out]
    (output_directory / f"{name}.json").write_text(json.dumps({"data": split_articles}))

example_path = Path(__file__).parents[1] / "examples/squad.yaml"
fine_tuning_config = fivefold.load_config(
    example_path,
    [
        f"data.train={output_directory}/train.json",
        "data.validation=null",
        f"output={output_directory}/run",
        *sys.argv[3:],
    ],
)
fivefold.train(fine_tuning_config)
published_overrides = [
    "model.source=distilbert/distilbert-base-cased-distilled-squad",
    f"data.validation={source_path}",
    "output=null",
]
for overrides in ([f"data.validation={output_directory}/validation.json"], published_overrides):
    start_time = time.perf_counter()
    print(
        fivefold.evaluate(fivefold.load_config(fine_tuning_config, overrides)),
        f"{time.perf_counter() - start_time:.0f} s",
        flush=True,
    )
