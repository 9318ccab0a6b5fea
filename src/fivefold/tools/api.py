"""`fivefold.verify` and `fivefold.generate`. They validate their arguments before torch is imported."""

import math
from dataclasses import replace

from fivefold.config import ConfigLike, load_config
from fivefold.models.common.lora import randomize_lora_b
from fivefold.tools.model_shrinking import exceeds_single_process_memory, shrink_job
from fivefold.training.job import Job
from fivefold.training.results import VerificationResult
from fivefold.utils.errors import UserError, sanitize_exceptions


@sanitize_exceptions()
def verify(config: ConfigLike, shrink: bool | None = None, tolerance: float = 1e-4) -> VerificationResult:
    """Compares the first step's gradients under this layout with those of one unfused process, in fp32.

    `shrink` substitutes a small model with the same structure and layout. By default, the model is shrunk only if the
    reference would exceed host memory.
    """
    if not 0 <= tolerance < math.inf:
        raise UserError(f"tolerance must be finite and at least 0, not {tolerance}")
    job = Job.from_config(load_config(load_config(config), ["precision=fp32"]))
    if shrink or (shrink is None and exceeds_single_process_memory(job)):
        job = shrink_job(job)
    job = replace(job, architecture=randomize_lora_b(job.architecture))
    if job.config.data.train:
        job.open_training_data(progress=True)
    return job.launch("fivefold.tools.verification", "verify", tolerance)


@sanitize_exceptions()
def generate(
    path: str,
    prompt: str,
    max_tokens: int = 200,
    temperature: float = 0.8,
    top_p: float = 0.95,
    seed: int = 0,
    chat: bool = False,
) -> str:
    """Return `prompt` and its continuation. `path` is a run directory, a checkpoint or a hub name.

    A `temperature` of 0 is greedy. With `chat`, `prompt` is rendered as a user message in the chat template, and only
    the assistant's reply is returned.
    """
    from fivefold.tools import generation

    return generation.generate(path, prompt, max_tokens, temperature, top_p, seed, chat)
