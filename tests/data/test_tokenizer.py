"""Tokenizers and text splitting, compared with `tokenizers` and `transformers` on the unsplit text."""

import json
import random

import huggingface_hub
import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from fivefold.data import load_tokenizer, load_tokenizer_from_files
from fivefold.data.text_splitting import split_text
from fivefold.utils.errors import UserError

HUB_TOKENIZERS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"]
TEXT_FRAGMENTS = [*"the cat it 's n't 1234567 3.14 , . ... é e\u0301 日本語 。 🙂 _x <|endoftext|> </s> <s> Ā".split()]  # noqa: SIM905
TEXT_FRAGMENTS += [" "] * 12 + ["\n", "\n\n", "\t", " " * 150, "a" * 300]


def make_edge_case_text(seed, fragment_count):
    return "".join(random.Random(seed).choices(TEXT_FRAGMENTS, k=fragment_count))


def load_hub_tokenizer(name):
    try:
        huggingface_hub.hf_hub_download(name, "tokenizer.json")
    except OSError:
        pytest.skip(f"needs {name} from the hub")
    return load_tokenizer(name)


def train_tokenizer(kind):
    """Train a small tokenizer with the pipeline of Llama 2, Mistral, T5 or BERT, as selected by `kind`."""
    model, trainer = {
        "unigram": (models.Unigram(), trainers.UnigramTrainer),
        "wordpiece": (models.WordPiece(unk_token="<unk>"), trainers.WordPieceTrainer),
    }.get(kind, (models.BPE(), trainers.BpeTrainer))
    tokenizer = Tokenizer(model)
    if kind == "prepend":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    elif kind == "wordpiece":
        tokenizer.normalizer = normalizers.BertNormalizer()
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=kind == "unigram")
    options = {"unk_token": "<unk>"} if kind == "unigram" else {}
    trainer = trainer(vocab_size=200, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False, **options)
    tokenizer.train_from_iterator([make_edge_case_text(n, 20) for n in range(60)], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])
    return tokenizer


@pytest.mark.parametrize("name", [*HUB_TOKENIZERS, "bytes", "prepend", "metaspace", "unigram", "wordpiece"])
def test_segments_give_the_ids_of_the_unsplit_text(name):
    if name in HUB_TOKENIZERS or name == "bytes":
        tokenizer = load_hub_tokenizer(name) if name in HUB_TOKENIZERS else load_tokenizer(name)
    else:
        tokenizer = load_tokenizer_from_files({"tokenizer.json": train_tokenizer(name).to_str().encode()})
    text = make_edge_case_text(0, 5000)
    segments = list(split_text((text[n : n + 777] for n in range(0, len(text), 777)), tokenizer, segment_size=150))
    assert len(segments) > 100 and max(len(segment) for segment, _, _ in segments) < 3000
    ids = [
        token
        for segment, overlap_token_count, _ in segments
        for token in tokenizer.encode_without_special_tokens([segment])[0][overlap_token_count:].tolist()
    ]
    assert ids == tokenizer.encode_without_special_tokens([text])[0].tolist()


@pytest.mark.parametrize(("name", "eos"), [(HUB_TOKENIZERS[0], 50256), (HUB_TOKENIZERS[1], 0)])
def test_real_text_matches_tokenizers_on_the_unsplit_text(data, shared, name, eos):
    reference_tokenizer = Tokenizer.from_buffer(load_hub_tokenizer(name).export_files()["tokenizer.json"])
    text = (shared / "data/wikitext2_valid.txt").read_text("utf-8")[:200_000]
    assert data.read_token_stream(data.write_file("a.txt", text), model=name, size=50257, eos=5) == [
        *reference_tokenizer.encode(text).ids,
        eos,
    ]


def test_bos_once_eos_once_and_no_truncation_or_padding(data):
    reference, text = train_tokenizer("prepend"), make_edge_case_text(1, 9000)
    expected = reference.encode(text).ids + reference.encode("the cat").ids
    ids_without_eos = reference.encode("the cat").ids[:-1]
    reference.enable_truncation(8)
    reference.enable_padding(length=8)
    tokenizer_path = data.write_file("mine.json", reference.to_str())
    assert (
        data.read_token_stream(
            data.write_file("a.jsonl", [{"text": text}, {"text": "the cat"}]), tokenizer=tokenizer_path
        )
        == expected
    )
    assert load_tokenizer(tokenizer_path).encode("the cat") == ids_without_eos


def test_tokenizer_eos_takes_precedence_over_model_eos(data):
    reference = train_tokenizer("metaspace").to_str()
    path = data.write_file("a.txt", "the cat")
    data.write_file("named/tokenizer.json", reference)
    data.write_file("named/tokenizer_config.json", json.dumps({"eos_token": {"content": "<unk>"}}))
    data.write_file("none/tokenizer.json", Tokenizer(models.WordLevel({"?": 0}, unk_token="?")).to_str())
    assert data.read_token_stream(path, model=str(data.directory / "named"), eos=9)[-1] == 0
    assert data.read_token_stream(path, model=str(data.directory / "none"), eos=9)[-1] == 9


@pytest.mark.parametrize(("name", "size"), [("bytes", 256), ("bytes", 300), (HUB_TOKENIZERS[0], None)])
def test_exported_files_load_in_transformers_and_fivefold(tmp_path, name, size):
    from transformers import AutoTokenizer

    tokenizer = load_hub_tokenizer(name) if name in HUB_TOKENIZERS else load_tokenizer(name, size)
    for file_name, content in tokenizer.export_files().items():
        (tmp_path / file_name).write_bytes(content)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    reference_tokenizer, reloaded_tokenizer = AutoTokenizer.from_pretrained(tmp_path), load_tokenizer(str(tmp_path))
    text = make_edge_case_text(2, 200) + "".join(map(chr, range(1, 400)))
    assert reference_tokenizer(text).input_ids == tokenizer.encode(text) == reloaded_tokenizer.encode(text)
    assert (
        (reference_tokenizer.eos_token_id, len(reference_tokenizer))
        == (tokenizer.eos_id, tokenizer.vocab_size)
        == (reloaded_tokenizer.eos_id, reloaded_tokenizer.vocab_size)
    )
    assert (
        tokenizer.decode([*tokenizer.encode("café 🙂"), tokenizer.eos_id])
        == reference_tokenizer.decode(tokenizer.encode("café 🙂"))
        == "café 🙂"
    )
    assert name != "bytes" or tokenizer.encode(text) == list(text.encode())


def test_tokenizer_errors(data):
    text_path, ids_path = (
        data.write_file("a.jsonl", [{"text": "ab"}, {"text": "é"}]),
        data.write_file("b.jsonl", [{"input_ids": [1, 2]}]),
    )
    assert data.open_train(ids_path, model=str(data.directory)).get_tokenizer_files() == {}
    assert data.open_train(ids_path).get_tokenizer_files() == load_tokenizer("bytes").export_files()
    for source, settings, message in [
        (text_path, {"model": str(data.directory)}, "found no tokenizer.json"),
        (ids_path, {"tokenizer": "./not/there"}, "found no tokenizer.json"),
        (text_path, {"tokenizer": data.write_file("bad/tokenizer.json", "{")}, "cannot read tokenizer.json"),
        (text_path, {"size": 128, "packing": False}, "a.jsonl, line 2: .*'bytes'.* 195 .* vocabulary of 128"),
        (text_path, {"size": 200}, "EOS of the tokenizer 'bytes', id 256"),
    ]:
        with pytest.raises(UserError, match=message):
            data.open_train(source, **settings)
