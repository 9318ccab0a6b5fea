"""Tokenizers: a tokenizer.json from a file, a directory or the hub, and the built-in `bytes`."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic_core import from_json, to_json

from fivefold.utils.errors import UserError
from fivefold.utils.hub import NAMED_TEMPLATE_DIRECTORY, get_template_asset_name, get_template_name

TOKENIZER_FILE = "tokenizer.json"
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
SPECIAL_TOKENS_FILE = "special_tokens_map.json"
CHAT_TEMPLATE_FILE = "chat_template.jinja"
PROCESSOR_TEMPLATE_FILE = "chat_template.json"
FILE_NAMES = (TOKENIZER_FILE, TOKENIZER_CONFIG_FILE, SPECIAL_TOKENS_FILE, CHAT_TEMPLATE_FILE, PROCESSOR_TEMPLATE_FILE)
# Some tokenizers (GPT-2's) leave their EOS to a default in transformers' code. These are those defaults.
DEFAULT_EOS_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")
# The transformers class that loads tokenizer.json unmodified. Without tokenizer_class, the model type selects one.
GENERIC_TOKENIZER_CLASS = "PreTrainedTokenizerFast"
DEFAULT_MASK_TOKENS = ("[MASK]", "<mask>")
BYTE_MASK_ID = 257


@dataclass(frozen=True)
class VocabularySpec:
    """The model settings that the data pipeline depends on."""

    vocab_size: int
    eos_id: int | None
    tokenizer_source: str
    """A path, a hub name or `bytes`. The tokenizer is loaded only when a row contains text."""
    task: str = "causal_lm"
    type_vocab_size: int = 0
    """The number of token type ids that the model distinguishes."""

    @property
    def is_masked_lm(self) -> bool:
        return self.task == "masked_lm"


class PairTemplate(NamedTuple):
    """The special tokens before, between and after two texts; and the type id of the second text and the suffix."""

    prefix_ids: list[int]
    separator_ids: list[int]
    suffix_ids: list[int]
    second_type_id: int


class Tokenizer:
    """A tokenizer's files. They are parsed on first use, so a run that starts from cached data never parses them."""

    def __init__(self, files: Mapping[str, bytes], name: str) -> None:
        self._files = {key: files[key] for key in sorted(files) if key in FILE_NAMES or get_template_name(key)}
        self.name = name

    @property
    def vocab_size(self) -> int:
        return int(self._backend.get_vocab_size())

    @property
    def eos_id(self) -> int | None:
        return None if self._eos_token is None else self._backend.token_to_id(self._eos_token)

    @cached_property
    def prefix_ids(self) -> list[int]:
        """The special tokens added before a document: BOS, or none."""
        probe = self._backend.encode("a")
        return probe.ids[: probe.sequence_ids.index(0)] if 0 in probe.sequence_ids else []

    @cached_property
    def suffix_ids(self) -> list[int]:
        """The special tokens added after a document, such as an encoder's separator."""
        probe = self._backend.encode("a")
        return probe.ids[len(self.prefix_ids) + probe.sequence_ids.count(0) :]

    @cached_property
    def pair_template(self) -> PairTemplate:
        probe = self._backend.encode("a", "a")
        first_start = probe.sequence_ids.index(0)
        second_start = probe.sequence_ids.index(1)
        text_length = probe.sequence_ids.count(0)
        return PairTemplate(
            prefix_ids=probe.ids[:first_start],
            separator_ids=probe.ids[first_start + text_length : second_start],
            suffix_ids=probe.ids[second_start + text_length :],
            second_type_id=probe.type_ids[second_start],
        )

    @cached_property
    def mask_id(self) -> int | None:
        token = self._find_special_token("mask_token", DEFAULT_MASK_TOKENS)
        return None if token is None else self._backend.token_to_id(token)

    @cached_property
    def special_ids(self) -> list[int]:
        return [
            token_id
            for token_id, added_token in self._backend.get_added_tokens_decoder().items()
            if added_token.special
        ]

    @cached_property
    def added_tokens(self) -> list[str]:
        return [added_token.content for added_token in self._backend.get_added_tokens_decoder().values()]

    @cached_property
    def special_tokens_map(self) -> dict[str, str]:
        """`bos_token`, `eos_token` and so on, as variables for a chat template."""
        keys = [
            key for key, value in self._settings.items() if key.endswith("_token") and isinstance(value, str | dict)
        ]
        tokens = {key: self._find_special_token(key, ()) for key in keys} | {"eos_token": self._eos_token}
        return {key: token for key, token in tokens.items() if token}

    @cached_property
    def chat_templates(self) -> dict[str, str]:
        """Template sources by name: `default`, and optionally others such as `tool_use`."""
        try:
            file_templates = {
                name: data.decode("utf-8-sig")
                for key, data in self._files.items()
                if (name := get_template_name(key)) and data
            }
            config_templates = self._settings.get("chat_template") or self._read_json(PROCESSOR_TEMPLATE_FILE).get(
                "chat_template"
            )
            templates = file_templates or config_templates or {}
            if isinstance(templates, str):
                return {"default": templates}
            if isinstance(templates, list):
                templates = {entry["name"]: entry["template"] for entry in templates}
            return {name: str(templates[name]) for name in templates}
        except (ValueError, TypeError, KeyError) as error:
            raise UserError(f"{self.name}: cannot read its chat template: {error!r}") from error

    @cached_property
    def word_boundary_flags(self) -> np.ndarray:
        """[2, vocab_size]: whether a token can continue a word, and whether a word can continue after it."""
        letter_id = int(self.encode_without_special_tokens(["a"])[0][-1])
        texts = self._backend.decode_batch([[letter_id, token_id] for token_id in range(self.vocab_size)])
        flags = []
        for text in texts:
            edge_characters = (text.lstrip()[1:2], text[-1:])
            # An incomplete UTF-8 sequence decodes to U+FFFD.
            flags.append([character.isalnum() or character == "\ufffd" for character in edge_characters])
        return np.array(flags).T

    @cached_property
    def digest(self) -> str:
        settings = json.dumps(self._settings, sort_keys=True, separators=(",", ":")).encode()
        templates = [name.encode() + data for name, data in self._files.items() if "chat_template" in name]
        return hashlib.sha256(b"".join([self._files[TOKENIZER_FILE], settings, *templates])).hexdigest()[:32]

    def encode(self, text: str) -> list[int]:
        """Encode `text` like the start of a training document: with BOS if the tokenizer adds one, and no EOS."""
        return self.prefix_ids + self.encode_without_special_tokens([text])[0].tolist()

    def encode_without_special_tokens(self, texts: list[str]) -> list[np.ndarray]:
        """Return the ids of each text, computed on all cores."""
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]

    def encode_with_offsets(self, texts: list[str], parses_special_tokens: bool = False) -> list[np.ndarray]:
        """Return [tokens, (id, start character, end character)] for each text, without adding special tokens.

        With `parses_special_tokens`, a special token's text is encoded as that token even if the tokenizer's config
        sets `split_special_tokens`.
        """
        backend = self._backend
        if parses_special_tokens and backend.encode_special_tokens:
            backend = self._load_backend(splits_special_tokens=False)
        encodings = backend.encode_batch(texts, add_special_tokens=False)
        return [
            np.column_stack([encoding.ids, np.reshape(encoding.offsets, (-1, 2))]).astype(np.int32)
            for encoding in encodings
        ]

    def find_added_token_ids(self, texts: list[str]) -> list[int]:
        added_ids = self._backend.get_added_tokens_decoder()
        token_ids = []
        for tokens in self.encode_with_offsets(texts, parses_special_tokens=True):
            token_ids += tokens[:, 0].tolist()
        return [token_id for token_id in dict.fromkeys(token_ids) if token_id in added_ids]

    def decode(self, ids: Iterable[int]) -> str:
        """Return the text of `ids`, without special tokens."""
        return str(self._backend.decode([int(token) for token in ids]))

    def join_token_strings(self, ids: list[int]) -> str:
        """Return the concatenated token strings of the special tokens `ids`."""
        return "".join(map(self._backend.id_to_token, ids))

    def can_merge_across(self, left: int, right: int) -> bool:
        """Whether, in some other context, one token could span the boundary between `left` and `right`."""
        return self._backend.id_to_token(left)[-1] + self._backend.id_to_token(right)[0] in self._joined_vocabulary

    def export_files(self) -> dict[str, bytes]:
        """Return the files to store with a model, for `AutoTokenizer` and `load_tokenizer_from_files`."""
        if "tokenizer_class" in self._settings:
            return dict(self._files)
        settings = self._read_json(TOKENIZER_CONFIG_FILE) | {
            "tokenizer_class": GENERIC_TOKENIZER_CLASS,
            "eos_token": self._eos_token,
        }
        return self._files | {TOKENIZER_CONFIG_FILE: to_json(settings)}

    @cached_property
    def _backend(self) -> Any:
        return self._load_backend(splits_special_tokens=bool(self._settings.get("split_special_tokens")))

    def _load_backend(self, splits_special_tokens: bool) -> Any:
        import tokenizers

        try:
            backend = tokenizers.Tokenizer.from_buffer(self._files[TOKENIZER_FILE])
        except ValueError as error:
            raise UserError(f"{self.name}: cannot read {TOKENIZER_FILE}: {error}") from error
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = splits_special_tokens
        return backend

    @cached_property
    def _joined_vocabulary(self) -> str:
        # WordPiece is given one word at a time, and its spellings do not show where words meet.
        # WordPiece encodes one word at a time, and its token strings do not mark word boundaries.
        if type(self._backend.model).__name__ == "WordPiece":
            return ""
        return "\0".join(self._backend.get_vocab())

    @cached_property
    def _settings(self) -> dict[str, Any]:
        return self._read_json(SPECIAL_TOKENS_FILE) | self._read_json(TOKENIZER_CONFIG_FILE)

    @cached_property
    def _eos_token(self) -> str | None:
        return self._find_special_token("eos_token", DEFAULT_EOS_TOKENS)

    def _find_special_token(self, key: str, default_tokens: tuple[str, ...]) -> str | None:
        if configured_token := self._settings.get(key):
            return str(configured_token["content"] if isinstance(configured_token, dict) else configured_token)
        added_tokens = {token["content"] for token in self._read_json(TOKENIZER_FILE).get("added_tokens", ())}
        return next((token for token in default_tokens if token in added_tokens), None)

    def _read_json(self, key: str) -> dict[str, Any]:
        try:
            return dict(from_json(self._files.get(key, b"{}")))
        except (ValueError, TypeError) as error:
            raise UserError(f"{self.name}: cannot read {key}: {error}") from error


class ByteTokenizer(Tokenizer):
    """Ids 0 to 255 are UTF-8's bytes. EOS is 256, or 0 if the model's vocab_size is 256. The mask id is 257."""

    def __init__(self, eos_id: int, files: Mapping[str, bytes] | None = None) -> None:
        super().__init__({**(files or {}), **_build_byte_tokenizer_files(eos_id)}, "bytes")
        self.special_tokens_map = {"eos_token": DEFAULT_EOS_TOKENS[0] if eos_id else "\0"}
        self._eos_id = eos_id
        self.prefix_ids = []
        self.suffix_ids = []
        self.mask_id = BYTE_MASK_ID

    @property
    def vocab_size(self) -> int:
        return max(256, self._eos_id + 1)

    @property
    def eos_id(self) -> int:
        return self._eos_id

    def encode_without_special_tokens(self, texts: list[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, ids: Iterable[int]) -> str:
        return bytes(int(token) for token in ids if token < 256 and token != self._eos_id).decode(errors="replace")


@cache
def _build_byte_tokenizer_files(eos_id: int) -> dict[str, bytes]:
    """Return the `bytes` tokenizer in the Hugging Face format: a byte-level BPE with no merges."""
    # That format maps a printable byte to itself, and any other byte to the next unused code point from 256.
    printable_bytes = [*range(33, 127), *range(161, 173), *range(174, 256)]
    byte_symbols = {byte: chr(byte) for byte in printable_bytes}
    unprintable_bytes = sorted(set(range(256)) - set(printable_bytes))
    byte_symbols |= {byte: chr(256 + index) for index, byte in enumerate(unprintable_bytes)}
    eos = byte_symbols.get(eos_id, DEFAULT_EOS_TOKENS[0])
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    model = {
        "version": "1.0",
        "added_tokens": [{"id": eos_id, "content": eos, "special": True, **flags}],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": {byte_symbols[byte]: byte for byte in range(256)} | {eos: eos_id},
            "merges": [],
        },
    }
    settings = {"tokenizer_class": GENERIC_TOKENIZER_CLASS, "eos_token": eos, "split_special_tokens": True}
    return {TOKENIZER_FILE: to_json(model), TOKENIZER_CONFIG_FILE: to_json(settings)}


def load_tokenizer_from_files(files: Mapping[str, bytes], name: str = "the stored tokenizer") -> Tokenizer:
    if TOKENIZER_FILE not in files:
        raise UserError(f"{name}: there is no {TOKENIZER_FILE}")
    for eos_id in (0, 256):
        if files[TOKENIZER_FILE] == _build_byte_tokenizer_files(eos_id)[TOKENIZER_FILE]:
            return ByteTokenizer(eos_id, files)
    return Tokenizer(files, name)


def load_tokenizer(source: str, vocab_size: int | None = None) -> Tokenizer:
    """`bytes`, a tokenizer.json, a directory that contains one, or a hub name. `vocab_size` is the model's."""
    tokenizer = find_tokenizer(source, vocab_size, download=True)
    if tokenizer is None:
        raise UserError(
            f"found no {TOKENIZER_FILE} at '{source}'. "
            "Set data.tokenizer to a directory or hub name that has one, or to 'bytes'"
        )
    return tokenizer


def find_tokenizer(source: str, vocab_size: int | None, download: bool = False) -> Tokenizer | None:
    if source == "bytes":
        return ByteTokenizer(0 if vocab_size == 256 else 256)
    local_path = Path(source).expanduser()
    path = local_path if local_path.exists() else _find_hub_directory(source, download)
    if path is None:
        return None
    if path.is_file() and path.name != TOKENIZER_FILE:  # the files beside it may belong to another tokenizer
        paths = {TOKENIZER_FILE: path}
    else:
        directory = path if path.is_dir() else path.parent
        paths = {name: directory / name for name in FILE_NAMES}
        named_templates = (directory / NAMED_TEMPLATE_DIRECTORY).glob("*.jinja")
        paths |= {get_template_asset_name(file.stem): file for file in named_templates}
    try:
        files = {name: file.read_bytes() for name, file in paths.items() if file.is_file()}
    except OSError as error:
        raise UserError(f"cannot read the tokenizer '{source}': {error}") from error
    return load_tokenizer_from_files(files, source) if TOKENIZER_FILE in files else None


def _find_hub_directory(name: str, download: bool) -> Path | None:
    """The hub's local cache is checked first, so a tokenizer fetched once needs no network."""
    import huggingface_hub as hub
    from huggingface_hub.errors import EntryNotFoundError, HFValidationError, LocalEntryNotFoundError

    try:
        return Path(hub.hf_hub_download(name, TOKENIZER_FILE, local_files_only=True)).parent
    except HFValidationError:  # not a hub name, so it is a nonexistent path
        return None
    except EntryNotFoundError:
        if not download:
            return None
    try:
        # tokenizer.json is downloaded last: once it is cached, no other rank or later run fetches the other files.
        hub.snapshot_download(name, allow_patterns=[*FILE_NAMES[1:], f"{NAMED_TEMPLATE_DIRECTORY}/*.jinja"])
        return Path(hub.hf_hub_download(name, TOKENIZER_FILE)).parent
    except Exception as error:  # the hub client passes on its HTTP library's errors, which vary by version
        if isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
            return None
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"the tokenizer '{name}' is not a local path, and the hub did not give it: {reason}") from error
