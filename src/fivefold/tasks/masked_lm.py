"""`task: masked_lm`: an encoder predicts masked tokens."""

from fivefold.models.common.architecture import Architecture
from fivefold.models.families.encoder import set_model_class
from fivefold.tasks.task import Task


class MaskedLMTask(Task):
    row_format = "masked_lm"

    def configure_architecture(self, architecture: Architecture) -> Architecture:
        return set_model_class(architecture, "ForMaskedLM")


TASK = MaskedLMTask()
