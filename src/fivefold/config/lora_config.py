"""The `model.lora` section."""

from typing import Annotated

from pydantic import BeforeValidator, Field, PositiveFloat

from fivefold.config.section import ConfigSection, DecayRate, coerce_to_list


class LoraConfig(ConfigSection):
    rank: Annotated[int, Field(ge=1, le=2**16)] = 16
    """The rank of each update B x A. Setting `model.lora` freezes the base weights."""
    alpha: PositiveFloat | None = None
    """The update is multiplied by `alpha / rank`. Default: twice `rank`."""
    dropout: DecayRate = 0.0
    """The dropout probability on the input of A."""
    targets: Annotated[list[str], BeforeValidator(coerce_to_list)] = []
    """Modules to adapt, by name suffix (`q_proj`) or glob. Default: the layers' linear modules, except experts."""
