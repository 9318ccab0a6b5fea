"""`deepspeed.ops.adam`."""

from typing import Any

import torch

from fivefold.utils.errors import UserError


class FusedAdam(torch.optim.Adam):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        if amsgrad:
            raise UserError(f"{type(self).__name__} has no amsgrad: use torch.optim.AdamW")
        beta1, beta2 = map(float, betas)
        super().__init__(params, lr, (beta1, beta2), eps, weight_decay, decoupled_weight_decay=bool(adam_w_mode))
        for settings in (self.defaults, *self.param_groups):
            settings.setdefault("bias_correction", bias_correction)

    def step(self, closure: Any = None) -> Any:
        """Outside an engine, runs torch.optim.Adam's step."""
        has_gradients = any(parameter.grad is not None for group in self.param_groups for parameter in group["params"])
        if has_gradients and not all(group["bias_correction"] for group in self.param_groups):
            raise UserError("without bias_correction, this optimizer runs only in an engine: pass it to initialize")
        return super().step(closure)


class DeepSpeedCPUAdam(FusedAdam):
    def __init__(
        self,
        model_params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:
        super().__init__(model_params, lr, bias_correction, betas, eps, adamw_mode, weight_decay, amsgrad)
