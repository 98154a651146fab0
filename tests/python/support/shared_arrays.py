import mmap

import numpy as np


def shared(*shape, dtype=np.int64):
    """An array of zeros that forked children share. Pages are taken only when touched."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(mmap.mmap(-1, size), dtype).reshape(shape)
