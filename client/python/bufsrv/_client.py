"""A connection to the daemon."""

from __future__ import annotations

import builtins
import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, SupportsIndex, TypedDict, TypeVar, overload

from bufsrv import _core, _dtypes, _exit, _exports, _lists, _replica, _twins
from bufsrv._buffer import Buffer
from bufsrv._bundle import Bundle, import_source, shape_and_dtype, wrap
from bufsrv._channel import Mode, Reader, Writer, _Endpoint
from bufsrv._errors import InvalidArgument
from bufsrv._images import ResizeOptions, import_crops, list_images, pack_resizing
from bufsrv._imports import import_values
from bufsrv._local import Rounding, pack_conversion
from bufsrv._packing import Packed, keyed_by_path
from bufsrv._program import PROGRAM
from bufsrv._streams import handle_of
from bufsrv._stub import Stub
from bufsrv._twins import Traits
from bufsrv._waiting import Wait

if TYPE_CHECKING:
    from typing_extensions import Unpack

# A Buffer or a Bundle, whichever was stored. The program knows which.
Stored = Any
Shape = SupportsIndex | Sequence[SupportsIndex]
Fields = Mapping[str, Any]  # key to (shape, dtype)
_T = TypeVar("_T")


class TraitOptions(TypedDict, total=False):
    durable: bool
    readonly: bool
    evictable: bool


class AllocateOptions(TraitOptions, total=False):
    timeout: float | None


class PutOptions(TraitOptions, total=False):
    dtype: Any
    device: Any
    metadata: Mapping[str, str] | None
    stream: Any


@dataclass(frozen=True)
class ProcessInfo:
    """The process that made a name or a channel, as it was when it connected.

    It may have exited since. For a process outside the daemon's pid namespace, `pid` is 0 and the
    texts are empty. Control characters in the texts are escaped.

    Attributes:
        pid: Its process id, as the daemon sees it.
        uid: Its user's id.
        program: A short name, such as "train.py": the script or module that Python runs, or else
            the executable's file name. A child of multiprocessing has its parent's.
        command: The first 1,024 bytes of its command line.
    """

    pid: int
    uid: int
    program: str
    command: str


@dataclass(frozen=True)
class Listing:
    """One name, as Client.list() describes it.

    Attributes:
        name: The name.
        shape: The array's shape. A bundle has the shape and dtype of its bytes.
        dtype: The name of the array's dtype.
        device: "cpu", "cuda:N", or the UUID of a GPU that this process does not see.
        nbytes: The array's size in bytes.
        version: The number of the name's newest version.
        holders: The pids of the processes that hold the buffer.
        durable: Whether it outlives a crash of the daemon.
        arrays: How many arrays a bundle has, or None for a single array.
        readonly: Whether it is mapped without write access.
        evictable: Whether the daemon may move it to host memory.
        resident: False while it is evicted.
        age: The seconds since this version was published, or last loaded. Comparisons of listings
            ignore it.
        maker: The process that published this version. None if that process used gRPC alone.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    device: str
    nbytes: int
    version: int
    holders: tuple[int, ...]
    durable: bool = False
    arrays: int | None = None
    readonly: bool = False
    evictable: bool = False
    resident: bool = True
    age: float = field(default=0.0, compare=False)
    maker: ProcessInfo | None = None


@dataclass(frozen=True)
class ChannelListing:
    """One channel, as Client.channels() describes it.

    Attributes:
        name: The channel's name.
        mode: "broadcast", "queue" or "latest".
        device: "cpu", "cuda:N", or the UUID of a GPU that this process does not see.
        nbytes: The memory in all its writers' slots.
        depth: How many frames some reader has yet to take.
        frames: How many frames its writers have sent so far.
        writers: The pids of its open writers.
        readers: The pids of its open readers, the slowest first.
        age: The seconds since its newest writer was opened. Comparisons of listings ignore it.
        maker: That writer's process.
    """

    name: str
    mode: Mode
    device: str
    nbytes: int
    depth: int
    frames: int
    writers: tuple[int, ...]
    readers: tuple[int, ...]
    age: float = field(default=0.0, compare=False)
    maker: ProcessInfo | None = None


@dataclass(frozen=True)
class Usage:
    """The memory in use, on one device or on all.

    Attributes:
        buffers: The number of buffers.
        clients: The number of clients. For one device, it counts those that hold a buffer there.
        used_bytes: The memory in live buffers.
        retired_bytes: Memory that is freed, but that a dead client's kernels or a forked child may
            still touch.
        reserved_bytes: All the memory taken from the device: used, retired and pooled.
    """

    buffers: int
    clients: int
    used_bytes: int
    retired_bytes: int
    reserved_bytes: int


@dataclass(frozen=True)
class Stats(Usage):
    """What `Client.stats` returns: the totals, and the same figures for each device.

    Attributes:
        devices: The usage of each device, under keys such as `"cuda:0"`.
    """

    devices: dict[str, Usage]


def connect(address: str | os.PathLike[str] | None = None) -> Client:
    """Connects to a daemon, and returns a `Client`.

    The default folder is `/tmp/bufsrv-UID`, or a separate one for each Slurm job. Only in that
    folder does this call start a daemon when none is running, or replace an idle daemon of another
    version that a library started.

    Args:
        address: The daemon's folder. None means `$BUFSRV_ADDRESS`, or else the default folder.

    Raises:
        Unavailable: No daemon is running there, or it speaks another protocol.
        PermissionDenied: The daemon refuses this user.
    """
    return Client(address)


class Client:
    """A connection to the daemon, from `connect`. It is thread-safe.

    If the daemon dies, calls under way raise `Unavailable`, and the next call connects again. The
    first call in a forked child also connects again.

    Many calls share these arguments:

    - `name`: 1 to 1,024 bytes of UTF-8, without control characters. Buffers and channels share one
      set of names.
    - `device`: `"cpu"`, `"cuda"` or `"cuda:N"`, in this process's numbering. None means the
      source's GPU, else the current GPU, else `"cpu"`. Naming a missing GPU is an error.
    - `dtype`: a name, or a dtype of NumPy, PyTorch or ml_dtypes. The names are `bool`, `int8` to
      `int64`, `uint8` to `uint64`, `float16`, `bfloat16`, `float32`, `float64`, `complex64`,
      `complex128`, `float8_e4m3fn` and `float8_e5m2`. Four more can be stored but not cast:
      `float8_e4m3fnuz`, `float8_e5m2fnuz`, `float8_e8m0fnu` and `float4_e2m1fn_x2`.
    - `timeout`: seconds. None waits for ever, and 0 polls. A timeout above 0 holds even if the
      daemon is paused. A wait releases the GIL, and ends on Ctrl-C or when another thread closes
      the client.
    - `stream`: the GPU work that the call must follow, as an integer handle or as a stream of
      PyTorch, CuPy, Numba, PyCUDA or the `__cuda_stream__` protocol. None means all the work that
      this process has queued.

    Calls that make a buffer take three traits, which can be combined:

    - `durable`: the buffer survives a crash of the daemon while it has a name. Its Buffers and
      references keep working. Each of its names costs the daemon a file descriptor.
    - `readonly`: every process maps the buffer without write access, so a write ends the process or
      CUDA context that tried it. The buffer costs the daemon a file descriptor.
    - `evictable`: a read-only buffer may move to host memory while it has a name and no holder.
      After a crash, a durable name that was ever evicted comes back evicted, and needs new room
      beside any follower that stayed awake.

    A durable or read-only buffer takes its own allocation, rounded up to 2 MiB.
    """

    def __init__(self, address: str | os.PathLike[str] | None = None) -> None:
        if not isinstance(address, (str, bytes, os.PathLike, type(None))):
            raise InvalidArgument(f"connect: the address must be a path, not {address!r}")
        self._handle = _core.Client.connect(os.fsencode(address or ""), os.fsencode(PROGRAM))
        self._key = object()  # by which its endpoints are known
        _exports.expect_tensors()

    @property
    def address(self) -> str:
        """The daemon's folder."""
        return os.fsdecode(self._handle.address)

    @overload
    def empty(
        self, shape: Fields, dtype: None = None, device: Any = None, **how: Unpack[AllocateOptions]
    ) -> Bundle: ...

    @overload
    def empty(
        self, shape: Shape, dtype: Any, device: Any = None, **how: Unpack[AllocateOptions]
    ) -> Buffer: ...

    def empty(
        self,
        shape: Any,
        dtype: Any = None,
        device: Any = None,
        *,
        timeout: float | None = 0,
        durable: bool = False,
        readonly: bool = False,
        evictable: bool = False,
    ) -> Stored:
        """Makes an unnamed Buffer or Bundle with undefined contents.

        You can fill a `readonly` buffer until you publish it. A child that you fork before then
        keeps its write access.

        Args:
            shape: A shape of up to 16 dimensions for a Buffer, or a dict of key to `(shape, dtype)`
                for a Bundle.
            dtype: The Buffer's dtype. Leave it out if `shape` is a dict.
            timeout: Seconds to wait for memory that is in use. Memory that is already being freed
                may add 2 seconds.

        Raises:
            OutOfMemory: There is no room. After a wait, the error is `Timeout`.
        """
        shape, name = shape_and_dtype("empty", shape, dtype)
        traits = _traits(durable, readonly, evictable)
        return wrap(self._handle.allocate(shape, name, device, timeout, traits, zero=False))

    @overload
    def zeros(
        self, shape: Fields, dtype: None = None, device: Any = None, **how: Unpack[AllocateOptions]
    ) -> Bundle: ...

    @overload
    def zeros(
        self, shape: Shape, dtype: Any, device: Any = None, **how: Unpack[AllocateOptions]
    ) -> Buffer: ...

    def zeros(
        self,
        shape: Any,
        dtype: Any = None,
        device: Any = None,
        *,
        timeout: float | None = 0,
        durable: bool = False,
        readonly: bool = False,
        evictable: bool = False,
    ) -> Stored:
        """Like `empty`, but the contents are zero."""
        shape, name = shape_and_dtype("zeros", shape, dtype)
        traits = _traits(durable, readonly, evictable)
        return wrap(self._handle.allocate(shape, name, device, timeout, traits, zero=True))

    @overload
    def put(  # type: ignore[overload-overlap]
        self,
        array: Packed | Mapping[str, Any],
        name: str | None = None,
        *,
        timeout: float | None = 0,
        **how: Unpack[PutOptions],
    ) -> Bundle: ...

    @overload
    def put(
        self,
        array: object,
        name: str | None = None,
        *,
        timeout: float | None = 0,
        **how: Unpack[PutOptions],
    ) -> Buffer: ...

    def put(
        self,
        array: Any,
        name: str | None = None,
        *,
        dtype: Any = None,
        device: Any = None,
        metadata: Mapping[str, str] | None = None,
        stream: Any = None,
        timeout: float | None = 0,
        durable: bool = False,
        readonly: bool = False,
        evictable: bool = False,
    ) -> Stored:
        """Copies data into a new Buffer in C order, or into a new Bundle.

        A list that contains arrays gets the dtype that NumPy would give it. A list of scalars gets
        `bool` or a 64-bit type. A dict's entries that are the same memory, such as tied weights,
        are stored once, unless their elements are in different orders.

        Args:
            array: Anything that `view` takes, a number or a nested list, for a Buffer. A flat dict
                of those, or the result of `pack`, for a Bundle.
            name: A name to publish the result under, replacing its previous version.
            dtype: The dtype to cast to. A number that does not fit an integer dtype, such as 300 or
                NaN for `uint8`, raises `InvalidArgument`. In a Bundle, only float arrays are cast,
                except for quantized weights and their scales. In a packed object, that includes an
                optimizer's step count and a DataFrame's columns.
            metadata: Strings to publish with the name, up to 4 MiB of keys and values.
            timeout: Seconds to wait for memory, as for `empty`.

        Returns:
            The new Buffer or Bundle, which holds the memory until you drop it.
        """
        handle, dtype = handle_of(stream), _optional_dtype(dtype)
        traits = _traits(durable, readonly, evictable)
        source = _put_source(array, handle, dtype, traits)
        return wrap(
            self._handle.put(source, name, dtype, device, metadata, handle, timeout, traits)
        )

    def share(
        self,
        obj: _T,
        *,
        device: Any = None,
        timeout: float | None = 0,
        durable: bool = False,
        readonly: bool = False,
        evictable: bool = False,
    ) -> _T:
        """Returns a copy of an object, with its arrays in the daemon's memory.

        `multiprocessing` sends the result's PyTorch tensors by reference. Views, ties and
        subclasses come out as from `Bundle.unpack`, so a copied tensor is a leaf without `.grad` or
        hooks. The tensors are `is_shared()`, `share_memory_()` leaves them in place, and `resize_`
        cannot grow them.

        Each array is copied once, after all of this process's queued GPU work, whichever allocator
        it came from. An array is not copied if it is already in this daemon, on that device, with
        the requested traits. Such an array stays read-only if it was. Such a parameter stays the
        same object, so `share(optimizer)` still trains a shared model. For a follower's array, the
        result has the version of that moment.

        Args:
            obj: Anything that `pack` takes. It is left unchanged.
            device: Where to put the arrays. None leaves each on its own device. NumPy arrays always
                stay on the host, and CuPy arrays on a GPU.
            timeout: Seconds to wait for memory. With None, a sender that runs ahead waits for its
                receivers to drop their tensors.
        """
        traits = _traits(durable, readonly, evictable)
        twin: _T = _twins.share(self._handle, obj, device, timeout, traits)
        return twin

    def dumps(self, obj: object, *, opens: int = 1, device: Any = None) -> bytes:
        """Returns bytes that `pickle.loads` turns into what `share` would return.

        The bytes work anywhere on this host. They contain none of the arrays' data, so they are not
        a checkpoint. They keep the memory until they have been loaded `opens` times, or until
        `--ticket-ttl` after this process has ended. After that, `pickle.loads` raises `NotFound`
        unless something else still keeps the memory.

        Args:
            obj: Anything that `pack` takes.
            opens: How many times the bytes will be loaded.
            device: As for `share`.
        """
        if not isinstance(opens, SupportsIndex) or not 1 <= operator.index(opens) < 1 << 63:
            raise InvalidArgument(f"dumps: opens must be a whole number from 1 up, not {opens!r}")
        return _twins.dumps(self._handle, obj, device, operator.index(opens))

    def load(
        self,
        path: str | os.PathLike[str],
        name: str,
        *,
        dtype: Any = None,
        device: Any = None,
        durable: bool = False,
        readonly: bool = True,
        evictable: bool = False,
    ) -> Buffer | Bundle:
        """Reads a file or a model's folder into shared memory, and publishes it.

        If the name already holds a read-only load of the same files, dtype and device, with the
        requested traits, the call returns that version. A file counts as the same if its inode,
        size and times are. Callers that race share one load.

        This process reads the files with up to 16 threads, and casts as it goes. A load of 64 MiB
        or more shows its progress if standard error is a terminal. A header may have 100 MB in
        `.safetensors` or an index, and 1 MiB in `.npy`. The file's metadata, up to 4 MiB, becomes
        the bundle's. If several shards have the same metadata key, the last one's value wins.

        In a folder, the call reads `model`, `diffusion_pytorch_model` or `adapter_model`, as
        `.safetensors` or `.safetensors.index.json`, and prefers a plain model to its variants.
        Failing that, it reads the only variant, index or `.safetensors` file. It refuses several
        candidates, shards without their index, and a model beside an adapter (`adapter_model` or
        `pytorch_lora_weights`), since it merges nothing. It also refuses a diffusers pipeline
        (`model_index.json`), unless the root has exactly one single-file checkpoint.

        Args:
            path: A `.npy` file in any byte or axis order, a `.safetensors` file, a folder, or a
                sharded index in UTF-8 whose shards are in its own folder or below.
            name: The name to publish the result under.
            dtype: The dtype to cast to, as for `put`.
            readonly: With False, every call reads the files into a new, writable version.

        Returns:
            A Buffer for a `.npy` file, and otherwise a Bundle.

        Raises:
            InvalidArgument: A file is bad, or changed while it was read. The name is unchanged.
            PermissionDenied: A file may not be read.
        """
        if not isinstance(path, (str, bytes, os.PathLike)):
            raise InvalidArgument(f"load takes a path, not {path!r}")
        file = os.fsencode(os.path.expanduser(path))
        traits = _traits(durable, readonly, evictable)
        return wrap(self._handle.load(file, name, _optional_dtype(dtype), device, traits))

    def get(self, name: str, *, timeout: float | None = 0, newer_than: int | None = None) -> Stored:
        """Returns the newest version of a name, without a copy.

        An evicted name is brought back to its GPU, which may evict others.

        Args:
            timeout: Seconds to wait for the name or version, and for room if it is evicted.
            newer_than: Accept only a version above this one.

        Returns:
            A Buffer or a Bundle, whichever was stored. For that reason, its static type is `Any`.

        Raises:
            NotFound: The name does not exist, and `timeout` is 0.
            Timeout: The wait ran out, or a poll found no newer version.
            OutOfMemory: There is no room for an evicted name, and `timeout` is 0.
        """
        return wrap(self._handle.get(name, timeout, newer_than))

    def follow(self, name: str, *, timeout: float | None = 0) -> Stored:
        """Like `get` for a read-only name, but returns a follower, whose addresses never change.

        The follower's `refresh`, `sleep` and `wake` change what is mapped at those addresses.
        Pickling a follower gives its current version, even while another thread refreshes it. A
        follower on the host also works in a forked child, independently of its parent.
        """
        return wrap(self._handle.follow(name, timeout))

    def evict(self, name: str) -> None:
        """Moves an evictable name to host memory, and returns when its GPU memory is free.

        A name on `"cpu"` stays where it is. Any call that needs an evicted name's data brings it
        back, if there is room.

        Raises:
            InvalidArgument: The name is held. The message lists the holders.
        """
        self._handle.evict(name)

    async def aget(
        self, name: str, *, timeout: float | None = 0, newer_than: int | None = None
    ) -> Stored:
        """Like `get`, for asyncio. A cancelled call holds nothing. To wait, pass a `timeout`."""
        with Wait(timeout) as wait:
            request = self._handle, name, timeout, newer_than, wait.wake_queue, wait.key
            started = _core.start_get(*request, False)
            try:
                started = started or await wait.in_thread(_core.start_get, *request, True)
                assert started is not None
                await wait.pause()
                return wrap(await wait.in_thread(started.finish))
            finally:
                del started  # or a traceback would keep the request going

    @overload
    def get_or_put(  # type: ignore[overload-overlap]
        self,
        name: str,
        make: Callable[[], Packed | Mapping[str, Any]],
        *,
        timeout: float | None = None,
        **put_options: Unpack[PutOptions],
    ) -> Bundle: ...

    @overload
    def get_or_put(
        self,
        name: str,
        make: Callable[[], object],
        *,
        timeout: float | None = None,
        **put_options: Unpack[PutOptions],
    ) -> Buffer: ...

    def get_or_put(
        self,
        name: str,
        make: Callable[[], object],
        *,
        timeout: float | None = None,
        **put_options: Unpack[PutOptions],
    ) -> Stored:
        """Returns the newest version of a name, or else `put(make(), name, **put_options)`.

        Of callers that race, in any processes, only one runs `make`. If that one fails or dies, the
        next does. The call does not wait for memory.

        Args:
            make: A function that returns anything that `put` takes.
            timeout: Seconds to wait for another caller's `make`.
            **put_options: `put`'s `dtype`, `device`, `metadata`, `stream` and traits.

        Raises:
            InvalidArgument: The name exists, but lacks the requested dtype, device or trait. Or
                `make` itself called `get_or_put` or `load` for the same name, on its own thread.
        """
        if not callable(make):
            raise InvalidArgument(f"get_or_put takes a function, not a {type(make).__name__}")
        if unknown := put_options.keys() - PutOptions.__optional_keys__:
            raise TypeError(f"get_or_put() got an unexpected keyword argument {min(unknown)!r}")
        option = put_options.get
        stream, dtype = handle_of(option("stream")), _optional_dtype(option("dtype"))
        traits = _traits(option("durable"), option("readonly"), option("evictable"))
        return wrap(
            self._handle.get_or_put(
                name,
                lambda: _put_source(make(), stream, dtype, traits),
                timeout,
                dtype,
                option("device"),
                option("metadata"),
                stream,
                traits,
            )
        )

    def delete(self, name: str) -> None:
        """Removes a name or a channel.

        Holders keep their buffers and frames. A channel's writers and readers get `NotFound`.
        """
        self._handle.delete(name)

    def list(self, prefix: str = "") -> builtins.list[Listing]:
        """Returns the buffers and bundles whose names start with `prefix`, sorted by name.

        It takes no hold on them. For channels, call channels().
        """
        return _listings(Listing, self._handle.names(prefix))

    def channels(self, prefix: str = "") -> builtins.list[ChannelListing]:
        """Returns the channels whose names start with `prefix`, sorted by name.

        A channel is listed while it has an open writer, an open reader or an unread frame. Listing
        attaches to none of them, and takes no frame.
        """
        return _listings(ChannelListing, self._handle.channels(prefix))

    def stats(self) -> Stats:
        """Returns the daemon's memory use, in total and for each device."""
        total, devices = self._handle.stats()
        return Stats(*total, {name: Usage(*fields) for name, fields in devices.items()})

    def convert(
        self,
        src: Buffer | str,
        dtype: Any = None,
        *,
        device: Any = None,
        name: str | None = None,
        scale: Any = None,
        offset: Any = None,
        axis: int | None = None,
        rounding: Rounding = "trunc",
        stream: Any = None,
        durable: bool = False,
        readonly: bool = False,
        evictable: bool = False,
    ) -> Buffer:
        """Has the daemon cast `src * scale + offset` into a new Buffer in C order.

        Args:
            src: A Buffer, a frame or a name.
            dtype: The result's dtype. The default is the source's, but scaling integers or bools
                needs an explicit one.
            name: A name to publish the result under.
            scale: A number, or one number for each index of `axis`.
            offset: Like `scale`.
            axis: The axis of the result along which `scale` and `offset` vary.
            rounding: How floats become integers: `"trunc"`, or `"nearest"` with ties to even.
        """
        how = pack_conversion(scale, offset, axis, rounding)
        traits = _traits(durable, readonly, evictable)
        dtype, stream = _optional_dtype(dtype), handle_of(stream)
        made = self._handle.convert([_source(src)], False, dtype, device, name, how, stream, traits)
        return Buffer._of(made)

    def stack(
        self,
        sources: Iterable[Buffer | str],
        dtype: Any = None,
        *,
        device: Any = None,
        name: str | None = None,
        scale: Any = None,
        offset: Any = None,
        axis: int | None = None,
        rounding: Rounding = "trunc",
        stream: Any = None,
        durable: bool = False,
        readonly: bool = False,
        evictable: bool = False,
    ) -> Buffer:
        """Like `convert`, but stacks up to 65,536 sources of one shape along a new first axis.

        `axis` counts that new axis. Each run of sources with the same dtype and strides takes one
        kernel launch.
        """
        if isinstance(sources, str) or not isinstance(sources, Iterable):
            raise InvalidArgument(f"stack takes a list of Buffers or names, not {sources!r}")
        how = pack_conversion(scale, offset, axis, rounding)
        traits = _traits(durable, readonly, evictable)
        handles = [_source(source) for source in sources]
        dtype, stream = _optional_dtype(dtype), handle_of(stream)
        made = self._handle.convert(handles, True, dtype, device, name, how, stream, traits)
        return Buffer._of(made)

    def copy(
        self,
        src: Buffer | str,
        dst: Buffer | str,
        *,
        scale: Any = None,
        offset: Any = None,
        axis: int | None = None,
        rounding: Rounding = "trunc",
        stream: Any = None,
    ) -> None:
        """Like `convert`, but writes into the existing Buffer or name `dst`.

        `src` is broadcast to the shape of `dst`, and may overlap it.
        """
        how = pack_conversion(scale, offset, axis, rounding)
        self._handle.copy(_source(src), _source(dst), how, handle_of(stream))

    def resize(
        self,
        images: Any,
        size: Sequence[SupportsIndex],
        dtype: Any,
        *,
        device: Any = None,
        name: str | None = None,
        durable: bool = False,
        readonly: bool = False,
        evictable: bool = False,
        **how: Unpack[ResizeOptions],
    ) -> Buffer:
        """Has the daemon do what `bufsrv.resize` does, into a new Buffer.

        Args:
            images: A Buffer, a frame or a name, or a list of 1 to 65,536 of them. A batch counts as
                one.
            size: The result's `(height, width)`.
            dtype: The result's dtype.
            name: A name to publish the result under.
            **how: The options of `bufsrv.resize`. `boxes` and `sources` may be any arrays or nested
                lists, which are put first, on their own device.

        Returns:
            A Buffer of N x C x height x width, in C order.
        """
        resizing = pack_resizing(how)
        stream = handle_of(how.get("stream"))
        return Buffer._of(
            _core.resize_in_daemon(
                self._handle,
                list_images(images, how, lambda each: _source(each, "resize"), self._shape_of),
                size,
                _dtypes.name_of(dtype),
                device,
                name,
                resizing,
                self._crops_source("boxes", how.get("boxes"), stream),
                self._crops_source("sources", how.get("sources"), stream),
                stream,
                _traits(durable, readonly, evictable),
            )
        )

    def _shape_of(self, source: object) -> tuple[int, ...]:
        """The shape of a Buffer or a name, or () for anything else. It maps nothing."""
        if isinstance(source, str):
            return next((each.shape for each in self.list(source) if each.name == source), ())
        return source.shape if isinstance(source, Buffer) else ()

    def _crops_source(
        self, what: Literal["boxes", "sources"], values: Any, stream: int | None
    ) -> object:
        if isinstance(values, (Buffer, Bundle, str)):
            return _source(values)
        array = import_crops(what, values, stream)
        if array is None:
            return None
        plain = False, False, False
        return self._handle.put(array, None, None, array.device, None, stream, 0, plain)

    def writer(
        self,
        name: str,
        slot_bytes: int,
        *,
        slots: int = 8,
        mode: Mode = "broadcast",
        device: Any = None,
        reset: bool | None = None,
    ) -> Writer:
        """Opens a Writer with its own slots, and makes the channel if it does not exist.

        A channel is removed when it is empty and nobody is attached. It can have 64 open writers,
        and 10,000 writers whose end the slowest reader has yet to reach. With no reader attached, a
        `latest` channel keeps the frames of only the last writer that ended.

        A call that is refused or interrupted leaves the stream as it was.

        Args:
            slot_bytes: The most bytes that a frame's arrays may have in total. Each slot takes
                7,936 more bytes for alignment.
            slots: The number of slots, up to 1,024.
            mode: `"broadcast"` gives each frame to every reader, and `"queue"` to one reader. With
                `"latest"`, readers take the newest frame. It must match an existing channel's.
            device: Where the slots are. It must match an existing channel's.
            reset: Whether to discard the unread frames of all writers that have ended.

        Raises:
            InvalidArgument: `reset` is None, nobody is attached, and the channel has unread frames
                from processes that have ended. This does not apply to `latest`, or to a queue whose
                writers all closed without failing.
        """
        reset = None if reset is None else bool(reset)
        writer = Writer._unopened(name, self._key)
        try:
            self._handle.writer(writer, name, slot_bytes, slots, mode, device, reset)
            return writer
        except BaseException:
            writer._cancel_open()
            raise

    def reader(
        self, name: str, *, timeout: float | None = None, writers: int | None = None
    ) -> Reader:
        """Opens a Reader, waiting for the channel to exist.

        A reader that was waiting gets the first frame. A channel can have 64 readers, and a closed
        reader still counts while it holds a frame. A call that fails or is interrupted leaves the
        stream as it was.

        Args:
            timeout: Seconds to wait for the channel.
            writers: End the stream only when this many writers have closed or been lost, and none
                is open. The count starts again if the channel is removed, which happens when it is
                empty and nobody is attached.
        """
        reader = Reader._unopened(name, self._key)
        try:
            self._handle.reader(reader, name, timeout, writers)
            reader._is_queue = reader._handle.is_queue
            return reader
        except BaseException:
            reader._cancel_open()
            raise

    def serve(
        self,
        name: str,
        function: Callable[[Any], Any],
        *,
        max_batch: int | None = None,
        max_wait: float = 0,
        stack: bool = True,
        framework: _replica.Framework = "torch",
        device: Any = None,
        trusted: bool = False,
    ) -> None:
        """Answers the calls to a name with a function, until Ctrl-C or until this client closes.

        The function runs on the calling thread, and may change and keep its arguments. It may
        return while its GPU work is still queued, on any stream. Its result is copied, without any
        autograd graph, before it runs again. `serve` does not turn autograd off.

        If the client is closed during a batch, the batch is answered, or is handed back if the
        function fails. A reply that finds no memory within 3 seconds fails its call.

        Args:
            name: The name to serve. Up to 256 processes may serve it, and a buffer or a channel may
                have the same name.
            function: Takes a request or a batch, and returns the reply or replies.
            max_batch: The most calls in a batch. With None, the function gets single requests.
            max_wait: Seconds that a batch which is not full waits for more calls.
            stack: With True, requests of equal structure are stacked along a new first axis, and a
                request with no array goes alone. Every array in the result must have one row for
                each call. A result with no array must be a list with one item for each call, or
                None. With False, the function takes a list of requests and returns a list of
                replies, in which an exception fails only its own call.
            framework: Whose arrays the function gets: `"torch"`, `"numpy"`, `"cupy"` or `"jax"`.
            device: Where the function gets its arrays. With None, each is on the device where its
                caller had it, except that NumPy's are on the host and CuPy's on a GPU.
            trusted: As for `Bundle.unpack`, for requests that need a pickle.

        Raises:
            Unavailable: This process's CUDA context has faulted. Restart the process.
        """
        how = max_batch, max_wait, bool(stack), framework, device, bool(trusted)
        _replica.serve(self._handle, name, function, *how)

    def stub(self, name: str, *, trusted: bool = False) -> Stub:
        """Returns a `Stub` that calls a name, which need not be served yet.

        Args:
            trusted: As for `Bundle.unpack`, for replies that need a pickle.
        """
        return Stub._of(self._handle, name, bool(trusted))

    def close(self, failed: bool | None = None) -> None:
        """Closes this client's writers and readers, and ends other threads' waits.

        Buffers and their views stay valid.

        Args:
            failed: As for `Writer.close` and `Reader.close`.
        """
        self._close(lambda endpoint: endpoint._has_failed(failed))

    def _close(self, has_failed: Callable[[_Endpoint], bool]) -> None:
        for endpoint in _exit.list_endpoints():
            if endpoint._client_key is self._key and has_failed(endpoint):
                endpoint.close(failed=True)
        self._handle.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._close(lambda endpoint: endpoint._is_failure(error))

    def __repr__(self) -> str:
        return f"<bufsrv.Client of {self.address!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise InvalidArgument("a Client cannot be pickled; send its address, and connect there")


def _listings(kind: Callable[..., _T], rows: Iterable[Sequence[Any]]) -> list[_T]:
    """Makes a `kind` of each row of fields, the last of which has the maker's fields or is None."""
    return [kind(*fields, maker and ProcessInfo(*maker)) for *fields, maker in rows]


def _traits(durable: object, readonly: object, evictable: object) -> Traits:
    return bool(durable), bool(readonly), bool(evictable)


def _put_source(array: Any, stream: int | None, dtype: str | None, traits: Traits) -> Any:
    """Returns `array` as the extension's put takes it."""
    _, readonly, _ = traits
    if isinstance(array, Packed) and (readonly or dtype is not None):
        array = keyed_by_path(array, will_cast=dtype is not None)
    elif dtype is not None and _lists.is_integer(dtype):
        if _lists.is_numbers(array):
            array = _lists.to_integers(array, dtype)
        elif isinstance(array, Mapping):
            _check_floats_fit(array, stream, dtype)
    return import_source(array, stream)


def _check_floats_fit(entries: Mapping[str, Any], stream: int | None, dtype: str) -> None:
    """Refuses the numbers and lists of a dict that a cast to the integer `dtype` would saturate.

    In a dict only floats are cast, so a list of integers may have any values.
    """
    for key, entry in entries.items():
        try:
            if _lists.is_numbers(entry) and "float" in import_values(entry, stream).dtype:
                _lists.to_integers(entry, dtype)
        except InvalidArgument as error:
            raise InvalidArgument(f"{key!r}: {error}") from error


def _optional_dtype(dtype: Any) -> str | None:
    return None if dtype is None else _dtypes.name_of(dtype)


def _source(source: object, local_call: str = "copy") -> object:
    if isinstance(source, Buffer):
        return source._handle
    if isinstance(source, str):
        return source
    if isinstance(source, Bundle):
        raise InvalidArgument("the source is a bundle; pass one of its arrays")
    raise InvalidArgument(
        f"the daemon works on Buffers and names, not on a {type(source).__name__};"
        f" put it first, or use bufsrv.{local_call}"
    )
