"""Writes chats in several file formats, and shows which of their tokens are scored."""

import csv
import io

import pyarrow as pa
import pyarrow.parquet as pq

LOOP = "{% for m in messages %}[{{ m.role[0] }}]BODY{% endfor %}{{ '[a]' if add_generation_prompt }}"


def chat(*contents, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(contents)]
    return [{"role": "system", "content": system}] * bool(system) + turns


def marked(data, source, **settings):
    """Return each row's text, with the tokens that contribute to the loss enclosed in «»."""
    sequences, texts = data.open_validation(source, **{"task": "sft", "packing": False, "seq_len": 256} | settings), []
    rows = sequences.read_rows(range(len(sequences)))
    for tokens, targets, length in zip(rows.input_ids, rows.targets, rows.lengths, strict=True):
        scored, text = [False, *(targets[:length] >= 0)], b""
        assert (targets[: length - 1] == tokens[1:length])[scored[1:length]].all() and not scored[length]
        for token, was_scored, is_scored in zip(tokens[:length].tolist(), [False, *scored], scored, strict=False):
            text += ("«" if is_scored else "»").encode() * int(was_scored != is_scored) + (
                b"$" if token == 256 else bytes([token])
            )
        texts.append(text.decode() + "»" * int(scored[length - 1]))
    return texts


def table(rows, **options):
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, list(rows[0]), **options)
    writer.writeheader()
    writer.writerows(rows)
    return buffer.getvalue()


def parquet(rows):
    buffer = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), buffer)
    return buffer.getvalue()
