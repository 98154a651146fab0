"""Resizes that are queued on a stream, or captured in a graph."""

import numpy as np
import pytest
import torch
from arrays import assert_resized, on, pixels, values
from helpers import SLOW, write_slowly

import bufsrv

pytestmark = pytest.mark.gpu


def captured(images, out, **how):
    bufsrv.resize(images, out, **how)  # A kernel's first launch loads it.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        bufsrv.resize(images, out, stream=torch.cuda.current_stream(), **how)
    return graph


def fill_slowly(tensor, stream, cycles=SLOW):
    """Turns zeros into sevens. The kernel is loaded first, since that would wait for the GPU."""
    tensor.fill_(1).zero_()
    write_slowly(tensor, stream, cycles)


def different_images(rng, count):
    return [pixels(rng, (*rng.integers(4, 60, 2), 3)) for _ in range(count)]


def random_boxes(rng, count):
    return (np.sort(rng.random((count, 2, 2)), 1) * 40).reshape(count, 4).astype(np.float32)


@pytest.mark.parametrize("named", [False, True])
def test_the_daemon_follows_a_slow_write(client, side, named):
    image = client.zeros((20, 30, 3), "uint8", "cuda:0")
    client.resize(image, (4, 4), "uint8")
    fill_slowly(image.torch(), side)
    result = client.resize(image, (4, 4), "uint8", stream=side if named else None)
    assert (result.numpy() == 7).all()


def test_the_daemon_follows_a_slow_write_of_the_boxes(client, side, rng):
    data, boxes = pixels(rng, (20, 30, 3)), torch.zeros(1, 4, device="cuda")
    image = client.put(data, device="cuda:0")
    client.resize(image, (4, 4), "float32", boxes=boxes)
    fill_slowly(boxes[:, 2:], side)
    result = client.resize(image, (4, 4), "float32", boxes=boxes)
    assert_resized(values(result), [data], boxes=[[0, 0, 7, 7]])


@pytest.mark.parametrize(("target", "named"), [("cuda", False), ("cpu", False), ("cpu", True)])
def test_a_call_that_does_not_queue_follows_a_slow_write(side, target, named):
    image = torch.zeros(20, 30, 3, dtype=torch.uint8, device="cuda")
    out = torch.zeros(1, 3, 4, 4, dtype=torch.uint8, device=target)
    bufsrv.resize(image, out)
    fill_slowly(image, side)
    bufsrv.resize(image, out, stream=side if named else None)
    assert side.query()
    assert (out == 7).all()


@pytest.mark.parametrize("count", [1, 300])
@pytest.mark.parametrize("boxes_on", [None, "cpu", "cuda"])
def test_with_a_stream_it_only_queues(side, count, boxes_on):
    batch = torch.zeros(count, 20, 30, 3, dtype=torch.uint8, device="cuda")
    out = torch.zeros(count, 3, 4, 4, dtype=torch.uint8, device="cuda")
    how = {"boxes": on(boxes_on, np.float32([[1, 1, 9, 9]] * count))} if boxes_on else {}
    images = list(batch)
    torch.cuda.synchronize()
    bufsrv.resize(images, out, stream=side, **how)
    side.synchronize()
    fill_slowly(batch, side, 2 * SLOW)
    bufsrv.resize(images, out, stream=side, **how)
    assert not side.query()
    if boxes_on == "cpu":
        how["boxes"].zero_()  # They have been read.
    side.synchronize()
    assert (out == 7).all()


def test_queued_calls_keep_their_own_lists_and_boxes(side, rng):
    images = different_images(rng, 300)
    placed = [on("cuda", image) for image in images]
    outs = torch.zeros(12, 300, 3, 6, 6, device="cuda")
    boxes = [random_boxes(rng, 300) for _ in outs]
    bufsrv.resize(placed, outs[0], boxes=boxes[0])
    with torch.cuda.stream(side):
        torch.cuda._sleep(SLOW)
    for turn, out in enumerate(outs):
        bufsrv.resize(placed[turn:] + placed[:turn], out, boxes=boxes[turn], stream=side)
    side.synchronize()
    for turn, out in enumerate(outs):
        assert_resized(values(out), images[turn:] + images[:turn], boxes=boxes[turn])


def test_a_graph_of_300_different_images(rng, filtering):
    images = different_images(rng, 300)
    placed, out = [on("cuda", image) for image in images], torch.zeros(300, 3, 9, 12, device="cuda")
    how = filtering | {"fit": "contain", "fill": [1, 2, 3], "scale": [1, 2, 3], "offset": -1}
    graph = captured(placed, out, **how)
    for _ in range(2):
        bufsrv.resize(placed[::-1], out)  # Other calls leave the graph's list alone.
        images = [pixels(rng, image.shape) for image in images]
        for tensor, image in zip(placed, images, strict=True):
            tensor.copy_(torch.from_numpy(image))
        graph.replay()
        assert_resized(values(out), images, **how)


@pytest.mark.parametrize("format", ["rgb", "nv12"])
def test_a_graph_reads_boxes_on_the_gpu_at_each_replay(rng, format):
    shapes = [(60, 40), (48, 36)] if format == "nv12" else [(40, 40, 3), (32, 36, 3)]
    images = [pixels(rng, shape) for shape in shapes]
    placed, out = [on("cuda", image) for image in images], torch.zeros(50, 3, 8, 8, device="cuda")
    boxes, sources = torch.zeros(50, 4, device="cuda"), on("cuda", np.zeros(50, np.int64))
    graph = captured(placed, out, boxes=boxes, sources=sources, format=format)
    for _ in range(3):
        how = {"boxes": random_boxes(rng, 50), "sources": rng.integers(-1, 3, 50)}
        boxes.copy_(torch.from_numpy(how["boxes"]))
        sources.copy_(torch.from_numpy(how["sources"]))
        graph.replay()
        assert_resized(values(out), images, format=format, **how)


@pytest.mark.parametrize("count", [2, 2000])
def test_a_graph_keeps_the_host_boxes_that_it_was_captured_with(rng, count):
    image, boxes = pixels(rng, (40, 40, 3)), random_boxes(rng, count)
    placed, out = on("cuda", image), torch.zeros(count, 3, 4, 4, device="cuda")
    given, sources = boxes.copy(), np.zeros(count, np.int32)
    graph = captured(placed, out, boxes=given, sources=sources)
    given[:], sources[:] = 0, -1
    out.zero_()
    graph.replay()
    assert_resized(values(out), [image], boxes=boxes, sources=[0] * count)


def test_a_queued_call_reads_an_image_that_out_overlaps_first(side, rng):
    batch = pixels(rng, (3, 90, 120, 3), "float32")
    images = on("cuda", batch)
    out = images.view(3, 3, 120, 90)
    torch.cuda.synchronize()
    bufsrv.resize(images, out, stream=side)
    side.synchronize()
    assert_resized(values(out), batch)
