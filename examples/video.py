"""A video pipeline of four processes.

    camera.cc --> convert --> a fast model, which sees every frame
                         \\--> a slow model, which sees the newest and holds nobody up

Run it as `python examples/video.py build/dev/bin/camera`.
"""

import multiprocessing
import os
import subprocess
import sys
import time

import torch

import bufsrv

SHAPE = (3, 360, 640)
NBYTES = 2 * 3 * 360 * 640


def convert(address: str) -> None:
    client = bufsrv.connect(address)
    with (
        client.writer("every", NBYTES) as every,
        client.writer("newest", NBYTES, slots=3, mode="latest") as newest,
    ):
        newest.wait_readers(1)
        for frame in client.reader("camera"):
            for writer in (every, newest):
                with writer.loan(SHAPE, "float16", metadata=frame.metadata) as planar:
                    bufsrv.copy(frame.permute(2, 0, 1), planar, scale=1 / 255)


def find_square(image: torch.Tensor) -> int:
    return int(image[0, 0].nonzero()[0])


def run_model(address: str, channel: str, seconds: float) -> None:
    reader, seen = bufsrv.connect(address).reader(channel), 0
    for frame in reader:
        time.sleep(seconds)  # The frame stays as it is for as long as we hold it.
        if find_square(frame.torch()) != int(frame.metadata["number"]):
            sys.exit("the square is in the wrong place")
        seen += 1
    print(f"The model on {channel!r} saw {seen} frames and skipped {reader.dropped}.")


def main(camera: str) -> None:
    context = multiprocessing.get_context("spawn")
    with bufsrv.Server() as server:
        stages = [
            context.Process(target=convert, args=(server.address,)),
            context.Process(target=run_model, args=(server.address, "every", 0)),
            context.Process(target=run_model, args=(server.address, "newest", 0.05)),
        ]
        for stage in stages:
            stage.start()
        subprocess.run([camera], env=os.environ | {"BUFSRV_ADDRESS": server.address}, check=True)
        for stage in stages:
            stage.join()
        if any(stage.exitcode for stage in stages):
            sys.exit("a stage failed")


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "camera")
