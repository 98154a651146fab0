"""Packed objects that `bufsrv get` has stored open in every later version.

Each version that changes the format adds three files: of a put, of a read-only put, and of a frame.
"""

from pathlib import Path

import pytest
import torch

FILES = sorted((Path(__file__).parent / "stored").glob("*.safetensors"))


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
@pytest.mark.parametrize("follows", [False, True])
def test_a_stored_object_opens_whole(client, device, file, follows):
    bundle = client.load(file, "x", device=device)
    obj = (client.follow("x") if follows else bundle).unpack(trusted=True)
    weight, tagged = obj["model"].weight, obj["tagged"]
    assert (type(weight), weight.flatten().tolist()) == (torch.nn.Parameter, list(range(8)))
    assert weight.is_contiguous(memory_format=torch.channels_last)
    assert (obj["model"].bias.item(), obj["array"].tolist()) == (5, [[0, 3], [1, 4], [2, 5]])
    assert (tagged.tolist(), tagged.requires_grad, tagged.note) == ([1, 1], True, "kept")
