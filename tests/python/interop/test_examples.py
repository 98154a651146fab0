"""The examples, and the samples in the docs."""

import re

import numpy as np
import pytest
from helpers import (
    HAVE_GPU,
    ROOT,
    built,
    need,
    run_python,
    run_samples,
)


def test_the_photo_demo():
    output = run_python(ROOT / "examples/photo.py")
    frameworks = ["PyTorch", "JAX", "CuPy", "Numba", "PyCUDA"] if HAVE_GPU else ["PyTorch", "NumPy"]
    for name in frameworks:
        need(name.lower().replace("pytorch", "torch"))
        assert re.search(f"{name} +same pointer, right values", output)
    assert ("no GPU" in output) != HAVE_GPU


def test_the_video_pipeline():
    output = run_python(ROOT / "examples/video.py", built("camera"))
    assert "'every' saw 300 frames and skipped 0" in output
    seen, skipped = map(
        int, re.search(r"'newest' saw (\d+) frames and skipped (\d+)", output).groups()
    )
    assert seen > 0
    assert seen + skipped == 300


def test_the_training_script_gives_what_it_does_with_pytorchs_loader(client):
    output = run_python(ROOT / "examples/training.py", address=client.address)
    assert output == run_python(ROOT / "examples/training.py", "stock")
    assert output.endswith("epoch 2: 512 of 512 right\n")


def test_three_trainings_on_one_loader(client):
    output = run_python(ROOT / "examples/three_trainings.py", address=client.address)
    assert output.count(" of 512 right") == 9
    assert min(map(int, re.findall(r"epoch 2: (\d+)", output))) > 450


def test_the_weights_cache():
    output = run_python(ROOT / "examples/weights_cache.py")
    runs = re.findall(r"version (\d+) in .* answer (.*)", output)
    assert runs == [runs[0]] * 3


def test_the_trainer():
    assert run_python(ROOT / "examples/trainer.py").count("has reached step 40") == 2


def test_a_trainer_updates_live_replicas():
    assert run_python(ROOT / "examples/live_replicas.py").count("has reached step 40") == 2


def test_three_models_share_room_for_one():
    output = run_python(ROOT / "examples/three_models.py")
    assert output.count("has answered 10 times") == 3
    assert output.endswith(f"resident: {1 if HAVE_GPU else 3}\n")


@pytest.mark.gpu
def test_grpcio_and_cupy_alone_open_a_buffer(client):
    client.put(np.arange(12, dtype=np.float32).reshape(3, 4))[1:, ::2].publish("x")
    assert (
        run_python(ROOT / "examples/raw_grpc.py", client.address, "x")
        == "[[4.0, 6.0], [8.0, 10.0]]\n"
    )


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(
            f"docs/{name}.md"
            for name in (
                "guide",
                "api",
                "channels",
                "endings",
                "weights",
                "live",
                "files",
                "objects",
                "loaders",
            )
        ),
    ],
)
def test_the_samples_of_a_page_run_in_order(serve, page):
    run_samples(page, serve()[0].address)
