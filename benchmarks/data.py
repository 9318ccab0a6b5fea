"""Times tokenization against plain `tokenizers`, then warm starts and batch reads, on generated text.

    python benchmarks/data.py [--megabytes 50] [--tokenizer openai-community/gpt2] [--repeats 3]

The peer reads the same file and calls `encode_batch_fast` on batches of it, discarding the ids. It reads the text
file in blocks, which is faster than one string but changes the ids at block boundaries. Each timing uses a new process.
"""

import argparse
import json
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import tokenizers

from fivefold.config import DataConfig
from fivefold.data import SequenceDataset, VocabularySpec, load_tokenizer, open_train_dataset

WORDS_PER_DOCUMENT = {"one.txt": 1000, "long.jsonl": 1000, "short.jsonl": 10}


def write_corpus(path: Path, megabytes: float) -> None:
    """Writes synthetic words with Zipf frequencies, so that the tokenizer's word cache behaves as it does on prose."""
    rng = np.random.default_rng(0)
    syllables = [c + v for c in "bcdfghlmnprstw" for v in ("a", "e", "i", "o", "u", "er", "in", "on")]
    words = np.array(["".join(rng.choice(syllables, 1 + (n > 100) + (n > 5000))) for n in range(100_000)], object)
    with open(path, "w") as file:
        while file.tell() < megabytes * 1e6:
            for row in words[rng.zipf(1.2, 20_000) % len(words)].reshape(-1, WORDS_PER_DOCUMENT[path.name]):
                text = " ".join(row) + "."
                print(text if path.suffix == ".txt" else json.dumps({"text": text}), file=file)


def open_fivefold_dataset(
    path: Path, vocabulary: VocabularySpec, cache_directory: Path, seq_len: int = 1024
) -> SequenceDataset:
    return open_train_dataset(
        DataConfig.model_validate({"train": path, "cache_dir": cache_directory, "seq_len": seq_len}), vocabulary, 0
    )


def tokenize_with_peer(path: Path, vocabulary: VocabularySpec) -> None:
    tokenizer = tokenizers.Tokenizer.from_buffer(
        load_tokenizer(vocabulary.tokenizer_source).export_files()["tokenizer.json"]
    )
    with open(path) as file:
        is_text = path.suffix == ".txt"
        texts = iter(partial(file.read, 1 << 13), "") if is_text else (json.loads(line)["text"] for line in file)
        while batch := list(islice(texts, 1000)):
            for encoding in tokenizer.encode_batch_fast(batch):
                np.array(encoding.ids, np.uint32)


def measure_call(function: Callable[[], Any]) -> tuple[float, float]:
    """Returns the elapsed seconds and the peak RSS in MiB. getrusage would include the parent's peak."""
    start = time.perf_counter()
    function()
    seconds = time.perf_counter() - start
    status = Path("/proc/self/status")
    return seconds, int(status.read_text().split("VmHWM:")[1].split()[0]) / 1024 if status.exists() else float("nan")


def measure_in_subprocess(function: Callable[[], Any]) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure_call, function).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=float, default=50)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    vocabulary = VocabularySpec(load_tokenizer(args.tokenizer).vocab_size, None, args.tokenizer)

    print("| input | MB/s | tokenizers MB/s | ratio | peak MiB | tokenizers MiB | warm start s |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as directory:
        for name in WORDS_PER_DOCUMENT:
            write_corpus(path := Path(directory, name), args.megabytes)
            runs = []
            for repeat in range(args.repeats):  # interleaved, so that system load affects both equally
                cache_directory = Path(directory, f"cache-{repeat}")
                function = partial(open_fivefold_dataset, path, vocabulary, cache_directory)
                runs.append(
                    (
                        *measure_in_subprocess(function),
                        *measure_in_subprocess(partial(tokenize_with_peer, path, vocabulary)),
                    )
                )
            seconds, peak_mib, peer_seconds, peer_peak_mib = map(median, zip(*runs, strict=True))
            size, warm_start_seconds = path.stat().st_size / 1e6, measure_in_subprocess(function)[0]
            print(
                f"| {name} | {size / seconds:.1f} | {size / peer_seconds:.1f} | {peer_seconds / seconds:.2f}x "
                f"| {peak_mib:.0f} | {peer_peak_mib:.0f} | {warm_start_seconds:.2f} |"
            )

        print("\n| batch, at sequence 10^9 | ms a batch | microseconds per 1,000 tokens |\n|---|---|---|")
        for size, seq_len in ((32, 128), (4, 512), (32, 1024), (8, 8192)):
            sequences = open_fivefold_dataset(path, vocabulary, cache_directory, seq_len)
            start = time.perf_counter()
            for batch in 10**9 + np.arange(200 * size).reshape(200, size):
                sequences.read_rows(batch)
            seconds = (time.perf_counter() - start) / 200
            print(f"| {size} x {seq_len} | {seconds * 1e3:.2f} | {seconds * 1e9 / (size * seq_len):.0f} |")


if __name__ == "__main__":
    main()
