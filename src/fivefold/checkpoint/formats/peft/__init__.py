"""LoRA adapters: PEFT's format, and checkpoint views that join or merge adapters with their base model."""
