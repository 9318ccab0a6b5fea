"""Chat templates: Jinja programs that come with a model, run in a sandbox."""

import json
import re
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import nodes
from jinja2.exceptions import SecurityError, TemplateError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from fivefold.data.chat_messages import Message
from fivefold.data.tokenizer import Tokenizer, load_tokenizer
from fivefold.utils.errors import UserError

PLAIN_TEMPLATE = """{{ bos_token }}{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}\
{{ eos_token if message.role == 'assistant' }}{{ '\\n\\n' }}{% endfor %}\
{{ 'Assistant:' if add_generation_prompt }}"""
"""The fallback for a tokenizer with no chat template. It uses no token that a base model was not trained on."""

_FIXED_DATE = datetime(2025, 1, 1)  # some templates print the date, and the data must not depend on it
# Unicode noncharacters, which do not occur in text.
GENERATION_START = "\ufdd0"
GENERATION_END = "\ufdd1"


def load_chat_template(source: str | None) -> dict[str, str] | None:
    """Return the templates, by name, at `source`, the value of `data.chat_template`."""
    if source is None:
        return None
    path = Path(source).expanduser()
    if path.is_file() and path.suffix != ".json":
        try:
            return {"default": path.read_text("utf-8-sig")}
        except (OSError, UnicodeDecodeError) as error:
            raise UserError(f"data.chat_template: cannot read {source}: {error}") from error
    if not path.exists() and (path.suffix in (".jinja", ".j2", ".txt") or "{" in source):
        raise UserError(f"data.chat_template: there is no file {source!r:.200}")
    tokenizer_source = str(path.parent) if path.is_file() else source
    if templates := load_tokenizer(tokenizer_source).chat_templates:
        return templates
    raise UserError(f"data.chat_template: the tokenizer of '{source}' has no chat template")


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, source: str) -> None:
        self.source = source
        self._special_tokens = tokenizer.special_tokens_map
        self.eos_token = self._special_tokens.get("eos_token", "")
        tokens = {token for token in (*tokenizer.added_tokens, self.eos_token) if token.strip()}
        self._added_token_pattern = re.compile(
            "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"
        )
        if self.source == PLAIN_TEMPLATE:
            self._special_tokens = self._special_tokens | {
                "bos_token": tokenizer.join_token_strings(tokenizer.prefix_ids)
            }
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationExtension, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {
            "raise_exception": _raise_template_error,
            "strftime_now": lambda date_format: _FIXED_DATE.strftime(date_format),
        }
        # Functions, since through the class `dict` a template could call the methods that the sandbox hides.
        environment.globals |= {"dict": lambda *args, **kwargs: dict(*args, **kwargs), "namespace": _PublicNamespace}
        try:
            self._compiled_template = environment.from_string(self.source)
            self.variable_names = _find_variable_names(environment.parse(self.source))
        except (TemplateError, SyntaxError, RecursionError) as error:
            raise UserError(
                f"the chat template cannot be read, at line {getattr(error, 'lineno', 1)}: {error}"
            ) from error

    def render(self, messages: list[Message], variables: dict[str, Any], adds_prompt: bool) -> str:
        """The output has `GENERATION_START` and `GENERATION_END` in place of the `{% generation %}` tags."""
        arguments = {"tools": None, "documents": None} | self._special_tokens | variables
        try:
            return self._compiled_template.render(arguments, messages=messages, add_generation_prompt=adds_prompt)
        except Exception as error:  # a third-party template can raise any exception
            raise UserError(f"the chat template fails: {error!s:.300}") from error

    @staticmethod
    def remove_generation_tags(text: str) -> str:
        return text.replace(GENERATION_START, "").replace(GENERATION_END, "")

    def find_added_tokens(self, text: str) -> list[str]:
        return self._added_token_pattern.findall(text)


def _find_variable_names(syntax_tree: nodes.Template) -> set[str]:
    """Return the template variables that a row may set."""
    names = {node.name for node in syntax_tree.find_all(nodes.Name) if node.ctx == "load"}
    return names - {"messages", "add_generation_prompt"}


class _GenerationExtension(Extension):
    """transformers' tag for the text that is scored."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return [
            nodes.Output([nodes.TemplateData(GENERATION_START)]),
            *body,
            nodes.Output([nodes.TemplateData(GENERATION_END)]),
        ]


class _PublicNamespace(Namespace):
    """Hides underscore attributes. Jinja's `Namespace` would let a template define Python's special attributes."""

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_") and name not in ("_Namespace__attrs", "__class__"):
            raise AttributeError(name)
        return super().__getattribute__(name)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Replaces Jinja's `tojson` filter, which escapes HTML."""
    if options.keys() - {"separators", "sort_keys"}:
        raise SecurityError(f"tojson does not take {', '.join(options)}")
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise_template_error(message: str) -> NoReturn:
    raise TemplateError(message)
