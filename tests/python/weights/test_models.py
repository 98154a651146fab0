"""Real models run on a bundle's memory."""

import re

import pytest
import torch
from helpers import ROOT, download, need
from safetensors.torch import load, save_file

import bufsrv

transformers = need("transformers")
TOKENS = torch.tensor([[464, 2068, 7586, 21831, 625, 262, 16931]])


def on_meta(config):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config).eval()


def assert_runs_in_place(model, original, bundle):
    tokens = TOKENS.to(bundle.device)
    with torch.no_grad():
        # Kernels may choose their order of summation by a pointer's alignment.
        torch.testing.assert_close(model(tokens).logits, original(tokens).logits)
    assert model.lm_head.weight.data_ptr() == model.get_input_embeddings().weight.data_ptr()
    pointers = {entry.ptr for entry in bundle.values()}
    assert all(parameter.data_ptr() in pointers for parameter in model.parameters())


@pytest.fixture(scope="module")
def attach():
    """The recipe of docs/files.md, as it stands there."""
    samples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/files.md").read_text(), re.DOTALL)
    names = {"torch": torch}
    exec(next(sample for sample in samples if "def attach" in sample), names)
    return names["attach"]


def assert_is_shared_and_equal(model, original, bundle):
    pointers = {entry.ptr for entry in bundle.values()}
    assert [key for key, each in model.named_parameters() if each.data_ptr() not in pointers] == []
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
    if model.main_input_name == "pixel_values":
        size = model.config.image_size
        inputs = torch.randn(1, 3, size, size).to(bundle.device, model.dtype)
    else:
        inputs = (TOKENS % model.config.vocab_size).to(bundle.device)
    # Kernels may choose their order of summation by a pointer's alignment.
    tolerance = 1e-4 if model.dtype == torch.float32 else 2e-2
    with torch.no_grad():
        outputs = model(inputs)[0], original(inputs)[0]
    torch.testing.assert_close(*outputs, rtol=tolerance, atol=tolerance)


HUB_MODELS = {
    "distilbert/distilbert-base-uncased": "DistilBertModel",
    "sentence-transformers/all-MiniLM-L6-v2": "BertModel",
    "google-bert/bert-base-uncased": "BertForMaskedLM",
    "google/vit-base-patch16-224": "ViTForImageClassification",
    "distilbert/distilgpt2": "GPT2LMHeadModel",
}


@pytest.mark.parametrize("name", HUB_MODELS)
def test_the_recipe_on_a_model_from_the_hub(client, attach, name):
    folder, model_class = download(name), getattr(transformers, HUB_MODELS[name])
    bundle = client.load(folder, "model", device="cpu")
    config = transformers.AutoConfig.from_pretrained(folder)
    model = attach(model_class, config, bundle, torch.float32)
    assert_is_shared_and_equal(model, model_class.from_pretrained(folder), bundle)


BERT = {"hidden_size": 96, "num_hidden_layers": 2, "intermediate_size": 128}
WORDS = {"vocab_size": 500}
# For each class in HUB_MODELS: the class that saved its file, a small config, and one of the file's
# keys that shows its style.
SMALL_MODELS = {
    "DistilBertModel": (
        "DistilBertForMaskedLM",
        {"dim": 96, "n_layers": 2, "hidden_dim": 128} | WORDS,
        "distilbert.embeddings.LayerNorm.weight",
    ),
    "BertModel": ("BertModel", BERT | WORDS, "embeddings.position_ids"),
    "BertForMaskedLM": ("BertForPreTraining", BERT | WORDS, "bert.embeddings.LayerNorm.gamma"),
    "ViTForImageClassification": (
        "ViTForImageClassification",
        BERT | {"image_size": 32},
        "vit.encoder.layer.0.attention.attention.query.weight",
    ),
    "GPT2LMHeadModel": (
        "GPT2LMHeadModel",
        {"n_embd": 96, "n_layer": 2, "bos_token_id": 0, "eos_token_id": 0} | WORDS,
        "transformer.h.0.attn.bias",
    ),
}


def save_small_model(folder, class_name):
    """Saves random weights, with keys in the style of the file on the hub."""
    saver_name, sizes, typical_key = SMALL_MODELS[class_name]
    saver = getattr(transformers, saver_name)
    model = saver(saver.config_class(**sizes))
    with torch.no_grad():
        for parameter in model.parameters():  # Norms and biases too, so that a lost one shows.
            parameter.add_(torch.randn_like(parameter) / 20)
    model.save_pretrained(folder)
    # From bytes, since load_file() would map the file that is about to be replaced.
    tensors = load((folder / "model.safetensors").read_bytes())
    if class_name == "BertForMaskedLM":
        for new, old in (("Norm.weight", "Norm.gamma"), ("Norm.bias", "Norm.beta")):
            tensors = {key.replace(new, old): tensor for key, tensor in tensors.items()}
    elif class_name == "BertModel":
        tensors[typical_key] = torch.arange(512)[None]
    elif class_name == "GPT2LMHeadModel":
        tensors[typical_key] = torch.ones(1, 1, 8, 8).tril()
    assert typical_key in tensors
    assert not {"lm_head.weight", "cls.predictions.decoder.weight"} & tensors.keys()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("class_name", SMALL_MODELS)
def test_the_recipe_on_a_small_model(client, attach, device, tmp_path, class_name, dtype):
    save_small_model(tmp_path, class_name)
    model_class = getattr(transformers, class_name)
    bundle = client.load(tmp_path, "model", dtype=dtype, device=device)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    model = attach(model_class, config, bundle, dtype)
    if device != "cpu":
        assert torch.cuda.max_memory_allocated() - before < bundle.nbytes / 2
    original = model_class.from_pretrained(tmp_path, dtype=dtype).to(device)
    assert_is_shared_and_equal(model, original, bundle)


def test_the_recipe_refuses_a_file_that_lacks_parameters(client, attach, tmp_path):
    save_small_model(tmp_path, "BertModel")
    bundle, config = client.load(tmp_path, "model"), transformers.BertConfig(**BERT, **WORDS)
    with pytest.raises(KeyError, match=r"lacks .*cls\.predictions"):
        attach(transformers.BertForMaskedLM, config, bundle, torch.float32)


def test_the_recipe_shares_stacked_experts_from_a_state_dict(client, attach, device):
    config = transformers.MixtralConfig(
        **BERT, **WORDS, num_attention_heads=4, num_key_value_heads=2, num_local_experts=2
    )
    original = transformers.MixtralForCausalLM(config).to(device).eval()
    bundle = client.put(original.state_dict(), device=device)
    model = attach(transformers.MixtralForCausalLM, config, bundle, torch.float32)
    pointers = {key: entry.ptr for key, entry in bundle.items()}
    assert {key: each.data_ptr() for key, each in model.named_parameters()} == pointers


def test_distilgpt2_from_its_state_dict(client):
    distilgpt2 = download("distilbert/distilgpt2")
    original = transformers.AutoModelForCausalLM.from_pretrained(distilgpt2).eval()
    client.put(original.state_dict(), "model", device="cpu")
    bundle, model = client.get("model"), on_meta(original.config)
    model.load_state_dict(bundle.torch(), assign=True)
    assert_runs_in_place(model, original, bundle)


@pytest.mark.parametrize("route", ["put", "load"])
def test_a_llama_with_buffers_that_no_state_dict_holds(client, device, tmp_path, route):
    width, layers = (64, 2) if device == "cpu" else (2048, 16)  # on a GPU, a billion parameters
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=16,
        tie_word_embeddings=True,
    )
    with torch.device(device):
        original = transformers.AutoModelForCausalLM.from_config(config).eval()
    model = on_meta(config)
    if route == "put":
        bundle = client.put(
            original.state_dict() | dict(original.named_buffers()), "model", device=device
        )
        tensors = bundle.torch()
        for key in model.load_state_dict(tensors, assign=True, strict=False).unexpected_keys:
            owner, _, name = key.rpartition(".")
            setattr(model.get_submodule(owner), name, tensors[key])
    else:
        original.save_pretrained(tmp_path, max_shard_size=width * width * 100)
        assert (tmp_path / "model.safetensors.index.json").exists()
        bundle = client.load(tmp_path, "model", device=device, durable=True)
        model.load_state_dict(bundle.torch(), assign=True, strict=False)
        model.tie_weights()
        with torch.device(device):
            model.model.rotary_emb = type(model.model.rotary_emb)(config)
    assert isinstance(bundle, bufsrv.Bundle)
    assert_runs_in_place(model, original, bundle)
