"""A bundle's `dtype` leaves quantized weights and their scales as they are."""

import pytest
import torch
from safetensors.torch import save_file

import bufsrv

FP8, FP4, E8M0 = torch.float8_e4m3fn, torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
F32, F16, I32, I8, U8 = torch.float32, torch.float16, torch.int32, torch.int8, torch.uint8

# What each scheme stores for one layer.
SCHEMES = {
    "fp8": {"weight": FP8, "weight_scale": F32, "input_scale": F32},
    "fp8 in blocks": {"weight": FP8, "weight_scale_inv": F32},
    "fp8 of ComfyUI": {"weight": torch.float8_e5m2, "scale_weight": F32},
    "fp8 of ROCm": {"weight": torch.float8_e4m3fnuz, "weight_scale": F32},
    "MXFP8": {"weight": FP8, "scale": E8M0},
    "MXFP4": {"weight": FP4, "scales": E8M0},
    "NVFP4": {"weight_packed": U8, "weight_scale": FP8, "weight_global_scale": F32},
    "GPTQ and AWQ": {"qweight": I32, "qzeros": I32, "scales": F16, "g_idx": I32},
    "compressed-tensors": {"weight": I8, "weight_scale": F16, "weight_zero_point": F16},
    "bitsandbytes int8": {"weight": I8, "SCB": F32},
    "bitsandbytes nf4": {"weight": U8, "weight.absmax": F32, "weight.quant_map": F32},
    "bitsandbytes in floats": {"weight": F16, "weight.absmax": U8, "weight.nested_absmax": F32},
    "HQQ": {"W_q": U8, "scale": F16, "zero": F16},
    "MLX": {"weight": torch.uint32, "scales": F16, "biases": F16},
    "Quanto": {"weight._data": U8, "weight._scale": F16, "weight._shift": F16, "output_scale": F16},
    "a quantized cache": {"k_scale": F32, "v_scale": F32},
    "a scale whose weight is in another file": {"weight_scale": F32},
}
ORDINARY = ["logit_scale", "proj.bias", "proj.layer_scale", "rms.scale", "norm.weight"]


@pytest.fixture(params=["load", "put"])
def as_bfloat16(request, client, device, tmp_path):
    def store(tensors):
        if request.param == "put":
            return client.put(tensors, dtype="bfloat16", device=device).torch()
        save_file(tensors, tmp_path / "m.safetensors")
        return client.load(tmp_path, "m", dtype="bfloat16", device=device).torch()

    return store


def assert_identical(actual, expected):
    assert actual.dtype == expected.dtype
    assert torch.equal(actual.view(U8).cpu(), expected.view(U8))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_only_the_ordinary_floats_are_cast(as_bfloat16, scheme):
    quantized = {
        f"proj.{name}": torch.randint(256, (4, 8), dtype=U8).view(dtype)
        for name, dtype in SCHEMES[scheme].items()
    }
    ordinary = {key: torch.randn(4) for key in ORDINARY}
    stored = as_bfloat16(quantized | ordinary)
    for key, tensor in quantized.items():
        assert_identical(stored[key], tensor)
    for key, tensor in ordinary.items():
        assert_identical(stored[key], tensor.bfloat16())


def test_fp8_without_any_scale_is_cast(as_bfloat16):
    tensors = {key: torch.randn(4).to(FP8) for key in ORDINARY}
    stored = as_bfloat16(tensors)
    for key, tensor in tensors.items():
        assert_identical(stored[key], tensor.bfloat16())


def test_indices_and_masks_are_not_codes(as_bfloat16):
    tensors = {"a.index": torch.arange(4), "a.mask": torch.ones(4).bool(), "a.scale": torch.ones(4)}
    assert as_bfloat16(tensors)["a.scale"].dtype == torch.bfloat16


def test_one_tensor_may_be_both_a_scale_and_an_ordinary_array(client, device):
    value = torch.full((64,), 0.0013, device=device)
    keys = ["a.bias", "a.weight_scale", "b.weight_scale", "b.bias"]
    bundle = client.put(dict.fromkeys(keys, value), dtype="bfloat16", device=device)
    assert_identical(bundle["b.weight_scale"].torch(), value.cpu())
    assert_identical(bundle["b.bias"].torch(), value.cpu().bfloat16())
    assert len({entry.ptr for entry in bundle.values()}) == 2


def test_a_load_is_repeated_only_if_the_result_would_differ(client, tmp_path):
    def versions(tensors):
        save_file(tensors, tmp_path / "m.safetensors")
        dtypes = [None, "bfloat16", "bfloat16", "float16"]
        numbers = [client.load(tmp_path, "m", dtype=dtype).version for dtype in dtypes]
        return [numbers.index(number) for number in numbers]

    layer = {"weight": torch.ones(4).to(FP8), "weight_scale": torch.ones(1)}
    assert versions(layer) == [0, 0, 0, 0]
    assert versions(layer | {"bias": torch.ones(4).bfloat16()}) == [0, 0, 0, 3]
    assert versions(layer | {"bias": torch.ones(4)}) == [0, 1, 1, 3]


def test_a_packed_model_keeps_them_too(client, device):
    layer = torch.nn.Linear(2, 2)
    layer.weight = torch.nn.Parameter(layer.weight.to(FP8), requires_grad=False)
    layer.register_buffer("weight_scale", torch.tensor(0.0013))
    packed = bufsrv.pack(torch.nn.Sequential(layer))
    (cast,) = client.put(packed, dtype="bfloat16", device=device).unpack()
    assert (cast.weight.dtype, cast.bias.dtype) == (FP8, torch.bfloat16)
    assert cast.weight_scale.cpu() == layer.weight_scale
