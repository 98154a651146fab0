"""Whole models, shared in two lines."""

import copy
import signal

import pytest
import torch
from helpers import need

import bufsrv

transformers = need("transformers")
TOKENS = torch.tensor([[464, 2068, 7586, 21831, 625, 262, 16931]])
IMAGE = torch.linspace(-1, 1, 3 * 224 * 224).reshape(1, 3, 224, 224)


def pretrained(kind, name):
    return lambda: getattr(transformers, kind).from_pretrained(name)


def with_lora(model):
    peft = need("peft")
    options = {"target_modules": ["c_attn"], "fan_in_fan_out": True, "init_lora_weights": False}
    return peft.get_peft_model(model, peft.LoraConfig(**options))


def small(kind, config, **sizes):
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 32}
    return lambda: getattr(transformers, kind).from_config(getattr(transformers, config)(**sizes))


DISTILGPT2 = pretrained("AutoModelForCausalLM", "distilbert/distilgpt2")
REAL = {
    "distilgpt2": (DISTILGPT2, TOKENS),
    "bert": (pretrained("AutoModelForMaskedLM", "google-bert/bert-base-uncased"), TOKENS),
    "vit": (pretrained("AutoModelForImageClassification", "google/vit-base-patch16-224"), IMAGE),
    "resnet": (lambda: need("timm").create_model("resnet18.a1_in1k", pretrained=True), IMAGE),
    "peft": (lambda: with_lora(DISTILGPT2()), TOKENS),
}
# The same architectures with random weights, for a host with no network.
GPT2 = small("AutoModelForCausalLM", "GPT2Config")
RANDOM = {
    "gpt2": (GPT2, TOKENS),
    "bert": (small("AutoModelForMaskedLM", "BertConfig", intermediate_size=32), TOKENS),
    "vit": (small("AutoModelForImageClassification", "ViTConfig", intermediate_size=32), IMAGE),
    "resnet": (lambda: need("timm").create_model("resnet18"), IMAGE),
    "peft": (lambda: with_lora(GPT2()), TOKENS),
}


@torch.no_grad()
def run(model, data):
    output = model(data)
    return getattr(output, "logits", output)


def assert_shared(model, live):
    tensors = [*model.parameters(), *model.buffers()]
    pointers = {entry.ptr for entry in live.values()}
    assert all(tensor.data_ptr() in pointers for tensor in tensors if tensor.numel())


def check_sharing(client, device, original, data):
    client.get_or_put("m", lambda: bufsrv.pack(original.eval()), device=device, readonly=True)
    live = client.follow("m")
    model, data = live.unpack(), data.to(device)
    assert_shared(model, live)
    before = run(original.to(device), data)
    torch.testing.assert_close(run(model, data), before)

    # The trainer's model has run since, and so may pickle differently.
    for parameter in original.parameters():
        parameter.data.mul_(0.9)
    client.put(bufsrv.pack(original), "m", device=device, readonly=True)
    assert live.refresh()
    assert not torch.allclose(run(model, data), before)
    torch.testing.assert_close(run(model, data), run(original, data))
    assert_shared(model, live)


@pytest.mark.parametrize("name", REAL)
def test_a_real_checkpoint(client, name):
    build, data = REAL[name]
    try:
        need("huggingface_hub").hf_hub_download("distilbert/distilgpt2", "config.json")
    except Exception as error:  # Each version of the hub's client has its own for no network.
        pytest.skip(f"cannot download models: {error!r:.200}")
    check_sharing(client, "cpu", build(), data)


@pytest.mark.gpu
@pytest.mark.parametrize("name", RANDOM)
def test_the_same_architectures_on_a_gpu(client, name):
    build, data = RANDOM[name]
    check_sharing(client, "cuda:0", build(), data)


def test_merging_an_adapter_in_one_replica_leaves_the_others_alone(client, spawn):
    client.put(bufsrv.pack(with_lora(GPT2()).eval()), "m", device="cpu", readonly=True)
    model = client.follow("m").unpack()
    before = run(model, TOKENS)
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        client.follow("m").unpack().merge_and_unload()
    """
    assert spawn(client.address, code).process.wait(170) == -signal.SIGSEGV
    assert torch.equal(run(model, TOKENS), before)
    merged = copy.deepcopy(model).merge_and_unload()
    torch.testing.assert_close(run(merged, TOKENS), before, atol=1e-4, rtol=1e-4)


def captured(model, tokens):
    run(model, tokens)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = run(model, tokens)
    return lambda: (graph.replay(), logits)[1]


def compiled(model, tokens):
    for layer in model.model.layers:
        layer.compile()
    return lambda: run(model, tokens)


@pytest.mark.gpu
@pytest.mark.parametrize("prepare", [captured, compiled])
def test_a_large_llama_across_refreshes_and_sleeps(client, prepare):
    config = transformers.LlamaConfig(
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=16,
        use_cache=False,
    )
    tokens = TOKENS.cuda()

    def train(seed):
        torch.manual_seed(seed)
        with torch.device("cuda"):
            trained = transformers.AutoModelForCausalLM.from_config(config).eval()
        client.put(bufsrv.pack(trained), "m", readonly=True, evictable=True)
        return run(trained, tokens)

    def assert_gives(expected):
        torch.testing.assert_close(infer(), expected, atol=2e-3, rtol=2e-3)

    first = train(0)
    live = client.follow("m")
    model = live.unpack()
    assert live.nbytes > 4 << 30
    assert_shared(model, live)
    infer = prepare(model, tokens)
    second = train(1)
    assert not torch.allclose(first, second, atol=0.1)
    assert_gives(first)
    assert live.refresh()
    assert_gives(second)
    for expected in lambda: second, lambda: train(2):
        live.sleep()
        newest = expected()
        client.evict("m")
        live.wake()
        assert_gives(newest)
