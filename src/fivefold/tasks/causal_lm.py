"""`task: causal_lm`: next-token prediction on every token of a document."""

from fivefold.tasks.task import Task


class CausalLMTask(Task):
    row_format = "causal_lm"


TASK = CausalLMTask()
