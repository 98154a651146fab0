"""Files for the tests of load."""

import json

import numpy as np
import torch
from safetensors.torch import save_file


def sparse_npy(folder, nbytes):
    """Zeros of float64, which take no room on the disk."""
    path = folder / "sparse.npy"
    np.lib.format.open_memmap(path, "w+", np.float64, (nbytes // 8,))
    return path


def write_sharded(folder):
    """Holds a=[0], b=[1] and c=[2]. Returns the index."""
    first, second = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))
    save_file({"a": torch.tensor([0]), "b": torch.tensor([1])}, folder / first)
    save_file({"c": torch.tensor([2])}, folder / second)
    index = folder / "model.safetensors.index.json"
    weight_map = {"a": first, "b": first, "c": second}
    index.write_text(
        json.dumps({"metadata": {"total_size": 24}, "weight_map": weight_map}, indent=2)
    )
    return index
