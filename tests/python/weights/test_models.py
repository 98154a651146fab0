"""Real models run on a bundle's memory."""

import pytest
import torch
from helpers import need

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
def distilgpt2():
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(
            "distilbert/distilgpt2", allow_patterns=["config.json", "*.safetensors"]
        )
    except Exception as error:  # Each version of the hub's client has its own for no network.
        pytest.skip(f"cannot download distilgpt2: {error!r:.200}")


def test_distilgpt2_from_its_state_dict(client, distilgpt2):
    original = transformers.AutoModelForCausalLM.from_pretrained(distilgpt2).eval()
    client.put(original.state_dict(), "model", device="cpu")
    bundle, model = client.get("model"), on_meta(original.config)
    model.load_state_dict(bundle.torch(), assign=True)
    assert_runs_in_place(model, original, bundle)


def test_distilgpt2_from_the_hugging_face_cache(client, distilgpt2):
    original = transformers.AutoModelForCausalLM.from_pretrained(distilgpt2).eval()
    bundle, model = client.load(distilgpt2, "model", device="cpu"), on_meta(original.config)
    missing, _ = model.load_state_dict(bundle.torch(), assign=True, strict=False)
    assert missing == ["lm_head.weight"]  # A file has tied weights once.
    model.tie_weights()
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
