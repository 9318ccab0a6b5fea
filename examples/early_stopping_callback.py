"""A callback that adds a metric and stops training when the validation loss no longer improves.

    python examples/early_stopping_callback.py RUN_FILE [KEY=VALUE ...]

The run file must set `data.validation` and `eval.every`. Any layout works: try `parallel.dp=2 parallel.zero=3`.
"""

import math
import sys

import fivefold


class EarlyStopping(fivefold.Callback):
    def __init__(self, max_evaluations_without_improvement, min_improvement):
        self.max_evaluations_without_improvement = max_evaluations_without_improvement
        self.min_improvement = min_improvement
        self.best_loss = math.inf
        self.evaluations_without_improvement = 0

    def on_evaluate(self, context):
        loss = context.metrics["validation_loss"]
        context.add_metric("validation_bits_per_token", loss / math.log(2))
        if loss < self.best_loss - self.min_improvement:
            self.best_loss = loss
            self.evaluations_without_improvement = 0
        else:
            self.evaluations_without_improvement += 1
        if self.evaluations_without_improvement >= self.max_evaluations_without_improvement:
            context.request_stop()

    # Checkpoints store this state, so the count survives a restart and follows a rollback.
    def state_dict(self):
        return {"best_loss": self.best_loss, "evaluations_without_improvement": self.evaluations_without_improvement}

    def load_state_dict(self, state):
        self.best_loss = state["best_loss"]
        self.evaluations_without_improvement = state["evaluations_without_improvement"]


def main():
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    config = fivefold.load_config(sys.argv[1], sys.argv[2:])
    early_stopping = EarlyStopping(max_evaluations_without_improvement=2, min_improvement=0.01)
    result = fivefold.train(config, callbacks=[early_stopping])
    print(f"Finished at step {result.step}. Best validation loss: {early_stopping.best_loss:.4f}")


if __name__ == "__main__":
    main()
