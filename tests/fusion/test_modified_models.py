"""A fused model computes what the unfused one does after any hook or change, and separates packed documents."""

import copy
import functools
import warnings
from contextlib import ExitStack

import pytest
import torch
import transformers
from fusion.test_fuse import assert_same_gradients, build_model_pair, make_batch
from torch import nn
from torch.nn.utils import parametrizations, prune
from transformers.integrations.neftune import activate_neftune

import fivefold


def get_mlp(model):
    return model.model.layers[1].mlp


def double_forward(module):
    original = module.forward
    module.forward = functools.wraps(original)(lambda *arguments: 2 * original(*arguments))


def scale_base_model_output(model):
    original = model.model.forward

    def forward(**keywords):
        output = original(**keywords)
        output.last_hidden_state = 2 * output.last_hidden_state
        return output

    model.model.forward = forward


def replace_rotary_embedding(model):
    config = copy.deepcopy(model.config)
    config.rope_parameters["rope_theta"] = 7.0
    model.model.rotary_emb = type(model.model.rotary_emb)(config)


MODIFICATIONS = {
    "neftune": lambda model: activate_neftune(model, 15.0),
    "forward_pre_hook": lambda model: get_mlp(model).register_forward_pre_hook(lambda _, inputs: (2 * inputs[0],)),
    "backward_hook": lambda model: get_mlp(model).register_full_backward_hook(lambda _, grads, __: (2 * grads[0],)),
    "backward_pre_hook": lambda model: get_mlp(model).register_full_backward_pre_hook(lambda _, grads: (2 * grads[0],)),
    "head_hook": lambda model: model.lm_head.register_forward_hook(lambda _, __, logits: 2 * logits),
    "pruning": lambda model: prune.l1_unstructured(get_mlp(model).up_proj, "weight", 0.5),
    "parametrization": lambda model: parametrizations.weight_norm(get_mlp(model).up_proj),
    "activation": lambda model: setattr(get_mlp(model), "act_fn", nn.ReLU()),
    "norm": lambda model: setattr(model.model, "norm", nn.LayerNorm(24)),
    "added_bias": lambda model: setattr(get_mlp(model), "up_proj", nn.Linear(24, 40)),
    "shared_layer": lambda model: model.model.layers.__setitem__(2, model.model.layers[0]),
    "epsilon": lambda model: setattr(model.model.norm, "variance_epsilon", 0.5),
    "attention_scale": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 2.0),
    "rotary_embedding": replace_rotary_embedding,
    "patched_forward": lambda model: double_forward(get_mlp(model)),
    "patched_base_model": scale_base_model_output,
}


def assert_same_seeded_gradients(reference, fused):
    arguments = make_batch()
    with ExitStack() as hooks:
        for model in (reference, fused):
            hooks.enter_context(model.register_forward_pre_hook(lambda *_: torch.manual_seed(1) and None))
        return assert_same_gradients(reference, fused, arguments)


@pytest.mark.parametrize("before_fuse", [False, True])
@pytest.mark.parametrize("name", MODIFICATIONS)
def test_modification_is_honoured(name, before_fuse):
    reference, fused = build_model_pair("llama", use_cache=False)
    fused = copy.deepcopy(reference) if before_fuse else fused
    for model in (reference, fused):
        torch.manual_seed(0)
        MODIFICATIONS[name](model)
    with pytest.warns(UserWarning, match="leaves this model to transformers' own code"):
        assert_same_seeded_gradients(reference, fivefold.fuse(fused) if before_fuse else fused)


def test_removed_layer_is_honoured_or_refused():
    reference, fused = build_model_pair("llama")
    for model in (reference, fused):
        model.model.layers.pop(2)
    with pytest.warns(UserWarning, match=r"layers\.2 has been removed"):
        assert_same_gradients(reference, fused, make_batch())
    with pytest.raises(fivefold.UserError, match="not laid out as fuse expects"):
        fivefold.fuse(reference)


def test_global_hook_and_patched_class_are_honoured(monkeypatch):
    models = build_model_pair("llama")
    mlp_class = type(get_mlp(models[0]))

    def double_mlp_output(module, _, output):
        return 2 * output if isinstance(module, mlp_class) else None

    with nn.modules.module.register_module_forward_hook(double_mlp_output), pytest.warns(UserWarning, match="global"):
        assert_same_gradients(*models, make_batch())
    original = mlp_class.forward
    monkeypatch.setattr(mlp_class, "forward", functools.wraps(original)(lambda self, x: 2 * original(self, x)))
    with pytest.warns(UserWarning, match="mlp has a custom forward"):
        assert_same_gradients(*models, make_batch())


def test_subclass_keeps_its_forward():
    class ScaledForCausalLM(transformers.LlamaForCausalLM):
        def forward(self, **keywords):
            output = super().forward(**keywords)
            output.loss = 2 * output.loss
            return output

    reference = build_model_pair("llama")[0]
    reference.__class__ = ScaledForCausalLM
    assert_same_gradients(reference, fivefold.fuse(copy.deepcopy(reference)), make_batch())


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "bert"])
def test_loaded_model_with_transformers_neutral_hooks_stays_fused(family, tmp_path):
    reference = build_model_pair(family)[0]
    reference.save_pretrained(tmp_path)
    fused = fivefold.fuse(fivefold.fuse(type(reference).from_pretrained(tmp_path).train()))
    fused.enable_input_require_grads()
    fused(**make_batch(), output_hidden_states=True)
    with warnings.catch_warnings(action="error"):
        assert assert_same_gradients(reference, fused, make_batch()).logits is None


def test_parameter_hooks_run_under_an_engine():
    reference, model = build_model_pair("llama")
    engine = fivefold.Engine(model, {"precision": "fp32", "compile": False})
    for module in (reference, model):
        get_mlp(module).up_proj.weight.register_hook(lambda grad: 30 * grad)
        module.lm_head.weight.register_hook(torch.zeros_like)
    arguments = make_batch()
    reference(**arguments).loss.backward()
    engine.backward(engine(**arguments).loss)
    expected = nn.utils.get_total_norm([parameter.grad for parameter in reference.parameters()])
    assert engine.step().grad_norm == pytest.approx(expected.item(), rel=1e-5)


DOCUMENT_LENGTHS = ([9, 1, 10], [4, 11], [13])
ROW_LENGTH = 23


def make_packed_batch(padding):
    """Return the forward arguments and the (row index, column slice) of each document."""
    row_length = 20 if padding in ("no_mask", "all_ones") else ROW_LENGTH
    rows = DOCUMENT_LENGTHS[:1] if row_length == 20 else DOCUMENT_LENGTHS
    input_ids = torch.randint(4, 257, (len(rows), row_length))
    position_ids, mask, documents = torch.zeros_like(input_ids), torch.zeros_like(input_ids), []
    for row, lengths in enumerate(rows):
        start = row_length - sum(lengths) if padding == "left" else 0
        for index, length in enumerate(lengths):
            columns = slice(start, start + length)
            position_ids[row, columns] = torch.arange(length)
            mask[row, columns] = index + 1 if padding == "document_ids" else 1
            documents.append((row, columns))
            start += length + (padding == "between")
    arguments = {"input_ids": input_ids, "position_ids": position_ids}
    return arguments | ({} if padding == "no_mask" else {"attention_mask": mask}), documents


@pytest.mark.parametrize("padding", ["no_mask", "all_ones", "right", "left", "between", "document_ids"])
@pytest.mark.parametrize("family", ["mistral", "gpt2"])
def test_packed_documents_equal_separate_calls_on_the_fused_path_and_the_fallback(family, padding):
    reference, fused = build_model_pair(family)
    arguments, documents = make_packed_batch(padding)
    outputs = [fused(**arguments), fused(**arguments, output_hidden_states=True), fused.eval()(**arguments)]
    for row, columns in documents:
        expected = reference(arguments["input_ids"][None, row, columns]).logits[0]
        for output in outputs:
            torch.testing.assert_close(output.logits[row, columns], expected, atol=2e-5, rtol=1e-5)


def test_padding_inside_a_packed_document_is_separated_or_refused():
    reference, fused = build_model_pair("llama")
    input_ids = torch.randint(4, 257, (1, 7))
    arguments = {"position_ids": torch.tensor([[0, 1, 2, 0, 0, 1, 2]]), "input_ids": input_ids}
    arguments["attention_mask"] = torch.tensor([[1, 1, 1, 1, 0, 1, 1]])
    expected = reference(input_ids[:, [3, 5, 6]]).logits
    torch.testing.assert_close(fused(**arguments).logits[:, [3, 5, 6]], expected, atol=2e-5, rtol=1e-5)
    with pytest.raises(fivefold.UserError, match="four-dimensional attention_mask"):
        fused(**arguments, output_hidden_states=True)
    with pytest.raises(fivefold.UserError, match="with a cache"):
        fused(**arguments, past_key_values=transformers.DynamicCache())
