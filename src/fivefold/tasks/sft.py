"""`task: sft`: next-token prediction on a chat's assistant turns, or on a prompt's completion."""

from fivefold.tasks.task import Task


class SFTTask(Task):
    row_format = "sft"


TASK = SFTTask()
