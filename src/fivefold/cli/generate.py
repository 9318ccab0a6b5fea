"""`fivefold generate`."""

from typing import Annotated

import typer

import fivefold
from fivefold.cli.output import is_main_process
from fivefold.utils.errors import escape_control_characters


def generate_text(
    path: Annotated[str, typer.Argument(help="A run directory, a checkpoint or a hub name.")],
    prompt: Annotated[str, typer.Option(help="The text to continue.")],
    max_tokens: Annotated[int, typer.Option(help="The most tokens to add.")] = 200,
    temperature: Annotated[float, typer.Option(help="0 always takes the likeliest token.")] = 0.8,
    top_p: Annotated[float, typer.Option(help="Sample among the likeliest tokens that add up to this.")] = 0.95,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1)] = 0,
    chat: Annotated[
        bool, typer.Option("--chat", help="Answer the prompt as a user's message, in the chat template.")
    ] = False,
) -> None:
    """Sample text from a checkpoint."""
    text = fivefold.generate(path, prompt, max_tokens, temperature, top_p, seed, chat)
    if is_main_process():
        typer.echo(escape_control_characters(text))
