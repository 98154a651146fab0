"""Which files `load` takes from a folder. The names are those that the libraries write."""

import json

import pytest
import torch
from safetensors.torch import save_file

import bufsrv

STEMS = ["model", "diffusion_pytorch_model", "adapter_model"]


def save(folder, stem, variant="", sharded=False):
    """Saves a model whose keys say which it is. Returns the keys."""
    folder.mkdir(exist_ok=True)
    dotted = variant and f".{variant}"
    keys = [f"{stem}{dotted} {sharded} {number}" for number in (1, 2)]
    if not sharded:
        save_file({key: torch.ones(1) for key in keys}, folder / f"{stem}{dotted}.safetensors")
        return keys
    shards = {key: f"{stem}{dotted}-0000{key[-1]}-of-00002.safetensors" for key in keys}
    for key, shard in shards.items():
        save_file({key: torch.ones(1)}, folder / shard)
    index = folder / f"{stem}.safetensors.index{dotted}.json"
    index.write_text(json.dumps({"weight_map": shards}))
    return keys


@pytest.fixture
def load(client):
    return lambda path: sorted(client.load(path, "m", device="cpu"))


@pytest.mark.parametrize("stem", STEMS)
@pytest.mark.parametrize("sharded", [False, True])
def test_one_variant_loads_and_the_plain_model_wins(load, tmp_path, stem, sharded):
    save(tmp_path, "optimizer")
    variant = save(tmp_path, stem, "fp16", sharded)
    assert load(tmp_path) == variant
    save(tmp_path, stem, "non_ema", not sharded)
    with pytest.raises(bufsrv.InvalidArgument, match=r"2 variants: .*give the path") as refusal:
        load(tmp_path)
    assert all(name in str(refusal.value) for name in (".fp16.", ".non_ema."))
    plain = save(tmp_path, stem, "", sharded)
    assert load(tmp_path) == plain
    name = "safetensors.index.fp16.json" if sharded else "fp16.safetensors"
    assert load(tmp_path / f"{stem}.{name}") == variant


@pytest.mark.parametrize("index", ["fp16.safetensors.index.json", "safetensors.fp16.index.json"])
def test_older_places_for_the_variant(load, tmp_path, index):
    shard = "diffusion_pytorch_model-00001-of-00001.fp16.safetensors"
    save_file({"w": torch.ones(1)}, tmp_path / shard)
    text = json.dumps({"weight_map": {"w": shard}})
    (tmp_path / f"diffusion_pytorch_model.{index}").write_text(text)
    assert load(tmp_path) == ["w"]


@pytest.mark.parametrize(("stem", "sharded"), [("model", False), ("diffusion_pytorch_model", True)])
def test_between_a_file_and_an_index_it_chooses_as_the_library_does(load, tmp_path, stem, sharded):
    saved = {each: save(tmp_path, stem, "fp16", each) for each in (False, True)}
    assert load(tmp_path) == saved[sharded]


def test_a_variant_does_not_stand_in_for_shards_that_lost_their_index(load, tmp_path):
    save(tmp_path, "model", "fp16")
    save(tmp_path, "model", sharded=True)
    (tmp_path / "model.safetensors.index.json").unlink()
    with pytest.raises(bufsrv.InvalidArgument, match=r"'model-00001-of-00002.* and no index"):
        load(tmp_path)


@pytest.mark.parametrize("model", ["model", "diffusion_pytorch_model", "consolidated"])
@pytest.mark.parametrize("adapter", ["adapter_model", "pytorch_lora_weights"])
@pytest.mark.parametrize("sharded", [False, True])
def test_a_model_beside_an_adapter_is_refused(load, tmp_path, model, adapter, sharded):
    adapter_keys, keys = save(tmp_path, adapter), save(tmp_path, model, sharded=sharded)
    with pytest.raises(bufsrv.InvalidArgument, match="give the path of one") as refusal:
        load(tmp_path)
    assert all(f"'{stem}" in str(refusal.value) for stem in (model, adapter))
    assert load(tmp_path / f"{model}.safetensors{'.index.json' * sharded}") == keys
    assert load(tmp_path / f"{adapter}.safetensors") == adapter_keys


@pytest.mark.parametrize(
    ("stem", "same", "other"),
    [
        ("model", "pytorch_model.bin", "adapter_model.bin"),
        ("model", "training_args.bin", "diffusion_pytorch_model.safetensors"),
        ("adapter_model", "adapter_model.bin", "pytorch_model-00001-of-00002.bin"),
        ("pytorch_lora_weights", "optimizer.bin", "model_index.json"),
    ],
)
def test_a_second_model_counts_in_any_format(load, tmp_path, stem, same, other):
    keys = save(tmp_path, stem)
    (tmp_path / same).touch()
    assert load(tmp_path) == keys
    (tmp_path / other).touch()
    with pytest.raises(bufsrv.InvalidArgument, match=r"has both|pipeline"):
        load(tmp_path)


def test_a_dot_in_another_name_makes_no_variant(load, tmp_path):
    keys = save(tmp_path, "sd_v1.5")
    assert load(tmp_path) == keys
    save(tmp_path, "sd_v1")
    with pytest.raises(bufsrv.InvalidArgument, match=r"2 models: 'sd_v1.5.safetensors', 'sd_v1."):
        load(tmp_path)


def test_a_pipeline_is_refused_with_its_parts(load, tmp_path):
    (tmp_path / "model_index.json").write_text("{}")
    (tmp_path / "scheduler").mkdir()
    with pytest.raises(bufsrv.InvalidArgument, match="pipeline, and no part of it has"):
        load(tmp_path)
    save(tmp_path / "text_encoder", "model")
    save(tmp_path / "vae", "diffusion_pytorch_model")
    unet = save(tmp_path / "unet", "diffusion_pytorch_model", "fp16", sharded=True)
    with pytest.raises(bufsrv.InvalidArgument, match=r"pipeline.*: 'text_encoder', 'unet', 'vae'$"):
        load(tmp_path)
    assert load(tmp_path / "unet") == unet
    single_file = save(tmp_path, "turbo")
    assert load(tmp_path) == single_file
