"""A program's own work on either of two GPUs: real ones, or those of tests/cpp/simulated."""

import ctypes
import os
from types import SimpleNamespace

import numpy as np


class SimulatedWork:
    are_peers = "peers" in os.environ.get("SIMULATED_GPUS", "")

    def __init__(self):
        self.driver = ctypes.CDLL("libcuda.so.1")  # bufsrv has loaded it.
        self.driver.simulated_read.restype = self.driver.simulated_is_idle.restype = ctypes.c_bool

    def use(self, gpu):
        self.driver.simulated_use(gpu)

    def is_idle(self, gpu):
        """Whether that GPU's default stream has no work left."""
        return self.driver.simulated_is_idle(gpu)

    def read(self, gpu, array):
        """The bytes, as a kernel on that GPU reads them where they lie."""
        out = np.empty(array.nbytes, np.uint8)
        pointers = map(ctypes.c_void_p, (array.ptr, out.ctypes.data, out.size))
        assert self.driver.simulated_read(gpu, *pointers), "the kernel faults"
        return out

    def fill_slowly(self, gpu, array, value):
        """Queues a slow kernel on that GPU's default stream, and returns the stream."""
        self.driver.simulated_fill_slowly(
            gpu, ctypes.c_void_p(array.ptr), value, ctypes.c_size_t(array.nbytes)
        )
        return SimpleNamespace(cuda_stream=0, device_index=gpu)


class RealWork:
    def __init__(self):
        import cupy
        import torch

        self.cupy, self.torch = cupy, torch

    @property
    def are_peers(self):
        return self.torch.cuda.can_device_access_peer(0, 1)

    def use(self, gpu):
        self.torch.cuda.set_device(gpu)
        self.torch.empty(1, device="cuda")  # which makes the context

    def is_idle(self, gpu):
        return self.torch.cuda.default_stream(gpu).query()

    def read(self, gpu, array):
        with self.cupy.cuda.Device(gpu):
            # CuPy turns peer access on.
            return self.cupy.add(array.cupy().view(np.uint8), 0).get().ravel()

    def fill_slowly(self, gpu, array, value):
        tensor = array.torch().view(self.torch.uint8)
        with self.torch.cuda.device(gpu):
            tensor.new_empty(1).fill_(0)  # A kernel's first launch waits for the GPU.
            self.torch.cuda._sleep(400_000_000)
            tensor.fill_(value)
            return self.torch.cuda.default_stream()


def own_work():
    return SimulatedWork() if "SIMULATED_GPUS" in os.environ else RealWork()
