"""The clients of compose.yaml: `produce` shares buffers and a stream, and `consume` checks them."""

import sys

import numpy as np

import bufsrv

RAMP = np.arange(1 << 20, dtype=np.int32)
FRAMES = 100


def produce(client: bufsrv.Client) -> None:
    client.put(RAMP, "ramp")
    client.put(RAMP, "durable ramp", durable=True)
    with client.writer("frames", RAMP.nbytes) as writer:
        for number in range(FRAMES):
            writer.send(RAMP + number)


def consume(client: bufsrv.Client) -> None:
    buffers = [client.get(name, timeout=60) for name in ("ramp", "durable ramp")]
    right = sum(np.array_equal(f.numpy(), RAMP + f.sequence) for f in client.reader("frames"))
    if right != FRAMES or not all(np.array_equal(each.numpy(), RAMP) for each in buffers):
        sys.exit("the data is wrong")
    print(f"2 buffers and {right} frames are right, on {buffers[0].device}")


if __name__ == "__main__":
    {"produce": produce, "consume": consume}[sys.argv[1]](bufsrv.connect())
