"""Overrides a base model's tensors with those a PEFT adapter saves in full: biases, modules_to_save, embeddings."""

import re
from typing import Any

from fivefold.checkpoint.formats import hf
from fivefold.checkpoint.view import Checkpoint
from fivefold.utils.errors import UserError

_TASK_HEADS = {"qa_outputs", "classifier", "pre_classifier", "score", "pooler"}
_OUTPUT_HEAD = "lm_head.weight"


def _get_adapted_weight(adapter_name: str) -> str:
    """MODULE.lora_A.weight -> MODULE.weight"""
    return adapter_name.rsplit(".", 2)[0] + ".weight"


class PeftOverlay:
    """`adapter_keys` and `base_keys` map each key of the result to a source key. `adapter_keys` takes precedence."""

    def __init__(
        self, adapter: Checkpoint, base: Checkpoint, settings: dict[str, Any], adapter_names: set[str]
    ) -> None:
        self._adapter = adapter
        self._base = base
        self._settings = settings
        self.config = dict(base.metadata.model_config or {})
        if self.config.get("quantization_config"):
            raise UserError(f"{base.path} sets quantization_config. Merging into quantized weights is not implemented.")
        self._adapted_weights = set(map(_get_adapted_weight, adapter_names))
        self._ties = self._find_ties()
        self.aliases = dict(base.metadata.aliases)
        self.base_keys = {key: key for key in base.tensors}
        self.adapter_keys = {}
        for key in adapter.tensors:
            name = key.removeprefix("param/")
            is_adapter = name in adapter_names
            name = self._add_missing_prefix(name, _get_adapted_weight(name) if is_adapter else name)
            base_name = name if is_adapter else self._find_replaced_tensor(name, key)
            self.adapter_keys[f"param/{base_name}"] = key
        self._resolve_ties()
        if settings["class_suffix"]:
            self._describe_task_head(settings["class_suffix"])

    def _find_ties(self) -> dict[str, str]:
        """Maps each tied weight of the base to the name that it is stored under."""
        base = self._base
        ties = dict(base.metadata.aliases)
        if hf.ties_word_embeddings(self.config):
            ties |= hf.find_tied_copies(base, ())
        vocab_size = (self.config.get("text_config") or self.config).get("vocab_size")
        embeddings = [key for key, info in base.tensors.items() if info.shape[:-1] == (vocab_size,)]
        if ties or len(embeddings) != 1 or self._settings["class_suffix"]:
            return ties
        # The base stores no output head, so it is tied. Its name is known only if the adapter mentions it.
        embedding = embeddings[0].removeprefix("param/")
        if _OUTPUT_HEAD in self._adapted_weights or f"param/{_OUTPUT_HEAD}" in self._adapter.tensors:
            return {_OUTPUT_HEAD: embedding}
        copied_names = (self._add_missing_prefix(name, name) for name in self._settings["copied_tensors"])
        copies_embedding = embedding in {hf.find_stored_name(base, name) for name in copied_names}
        if copies_embedding and not self._settings["ensure_weight_tying"]:
            raise UserError(
                f"{self._adapter.path} has {embedding} in modules_to_save without the output head that is tied to it, "
                f"which is not implemented for {self.config.get('model_type')}."
            )
        return {}

    def _add_missing_prefix(self, name: str, weight_name: str) -> str:
        """An adapter trained on the language model alone lacks the prefix that it has in a multimodal base."""
        if hf.find_stored_name(self._base, weight_name) or not name.startswith("model."):
            return name
        for prefix in ("model.language_model.", "language_model.model."):
            if f"param/{prefix}{weight_name.removeprefix('model.')}" in self._base.tensors:
                return prefix + name.removeprefix("model.")
        return name

    def _find_replaced_tensor(self, name: str, stored_key: str) -> str:
        """Returns the base's name for a tensor that the adapter saves in full, or `name` for a new head's."""
        adapter = self._adapter
        base = self._base
        stored_name = hf.find_stored_name(base, name)
        if _TASK_HEADS & set(name.split(".")):
            return stored_name or name
        reference = stored_name or self._ties.get(name)
        if reference is None:
            raise UserError(f"{adapter.path} saves {name} (modules_to_save or bias), which {base.path} does not have.")
        shape = adapter.tensors[stored_key].shape
        base_shape = base.tensors[f"param/{reference}"].shape
        if shape != base_shape:
            raise UserError(
                f"{adapter.path} saves {name} (modules_to_save or save_embedding_layers) with shape {list(shape)}, "
                f"but {base.path} has {list(base_shape)}. Name a base model with the resized vocabulary."
            )
        return stored_name or name

    def _resolve_ties(self) -> None:
        """modules_to_save trains a copy, and an adapter on the head leaves the embedding as it is. Either unties."""
        copied_stored_keys = {f"param/{name}" for name in self._settings["copied_tensors"]}
        copied_keys = {key for key, stored_key in self.adapter_keys.items() if stored_key in copied_stored_keys}
        pairs = [(f"param/{alias}", f"param/{name}") for alias, name in self._ties.items()]
        tied_keys = {key for pair in pairs for key in pair}
        is_untied = bool(self._ties.keys() & self._adapted_weights or copied_keys & tied_keys)
        if is_untied:
            self.config = hf.untie_config(self.config)
            self.aliases = {}

        # A tensor saved outside modules_to_save is loaded into the parameter that both names share.
        shared_keys = self.adapter_keys.keys() - (set() if self._settings["ensure_weight_tying"] else copied_keys)
        for alias_key, key in pairs:
            shared_key = next((candidate for candidate in (alias_key, key) if candidate in shared_keys), None)
            if shared_key:
                self.adapter_keys |= dict.fromkeys({alias_key, key} - copied_keys, self.adapter_keys[shared_key])
            if is_untied:
                self.base_keys[alias_key] = key
            elif alias_key not in self.base_keys:
                self.adapter_keys.pop(alias_key, None)

    def _describe_task_head(self, class_suffix: str) -> None:
        """Sets the config entries by which transformers builds the head that the adapter trained."""
        config = self.config
        if config.get("architectures"):
            family_prefix = re.sub(r"(For[A-Z].*|(LMHead)?Model)$", "", config["architectures"][0])
            config["architectures"] = [family_prefix + class_suffix]
        for head in ("classifier.out_proj", "classifier", "score"):
            info = self._adapter.tensors.get(f"param/{head}.weight")
            if info and info.shape[0] != len(config.get("id2label") or range(2)):
                labels = [f"LABEL_{index}" for index in range(info.shape[0])]
                config["id2label"] = {str(index): label for index, label in enumerate(labels)}
                config["label2id"] = {label: index for index, label in enumerate(labels)}
