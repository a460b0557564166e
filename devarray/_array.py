"""DeviceArray: a small CUDA array. It holds the memory, and NumPy does the arithmetic."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, NoReturn, Self, SupportsIndex, TypeVar

import numpy as np
from cuda.core import Device, MemoryResource, Stream
from numpy.typing import ArrayLike, DTypeLike

from devarray import _settings, _values, _views
from devarray._cuda import copies
from devarray._cuda.devices import DeviceLike
from devarray._cuda.driver import DURING_CAPTURE
from devarray._cuda.pointers import CPU, CUDA
from devarray._cuda.streams import WHOLE_DEVICE, StreamLike, StreamRef, default_stream, stream_for
from devarray._errors import CaptureError
from devarray._exchange import array_interface, dlpack, foreign
from devarray._layout import Layout, address_of, dense, has_gaps, order_of, parse_dtype, parse_shape
from devarray._memory import holds, waits
from devarray._memory.block import Block, Placement, callers_origin
from devarray._memory.guards import Plan, dense_plan
from devarray._memory.heap import UNFILLED, Heap, Values
from devarray._memory.heaps import heaps

Shape = int | tuple[int, ...] | list[int]
Axes = SupportsIndex | Sequence[SupportsIndex] | None
Array = TypeVar("Array", bound="DeviceArray")


class Flags(NamedTuple):
    """As `numpy.ndarray.flags`: read them as attributes, or by name or letter."""

    c_contiguous: bool
    f_contiguous: bool
    owndata: bool
    writeable: bool

    def __getitem__(self, name: str) -> bool:  # type: ignore[override]
        short = {"C": "c_contiguous", "F": "f_contiguous", "O": "owndata", "W": "writeable"}
        return self._asdict()[short.get(name) or str(name).lower()]


class DeviceArray:
    """An array in CUDA memory. It moves data and hands out pointers; NumPy does the arithmetic."""

    __module__ = "devarray"
    __slots__ = (
        "_heap", "_block", "_lease", "_stream", "_address", "_layout", "_readonly", "_owns",
        "_base", "__weakref__",
    )  # fmt: skip

    _heap: Heap
    _block: Block | None  # the allocation that it lies in; None once closed
    # Keeps the block's memory. Never put it in a local variable, which a traceback would keep.
    _lease: object
    _stream: StreamRef
    _address: int  # of the first element
    _layout: Layout
    _readonly: bool
    _owns: bool
    _base: "DeviceArray | None"

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError(
            "make a DeviceArray with DeviceArray.from_numpy(), empty(), zeros() or full()"
        )

    # Making

    @classmethod
    def from_numpy(
        cls,
        array: np.ndarray | np.generic,
        *,
        readonly: bool = False,
        device: DeviceLike = None,
        stream: StreamLike | None = None,
        memory_resource: MemoryResource | None = None,
    ) -> Self:
        """Copy `array` to the device. F order is kept; any other layout becomes C order."""
        host = array if type(array) is np.ndarray else _values.host_array(array, "from_numpy")
        plan = dense_plan(host.shape, host.dtype, order_of(host))
        return allocate(
            cls, plan, host, stream_for(stream, device), memory_resource, bool(readonly)
        )

    @classmethod
    def empty(
        cls,
        shape: Shape,
        dtype: DTypeLike,
        *,
        order: Literal["C", "F"] = "C",
        device: DeviceLike = None,
        stream: StreamLike | None = None,
        memory_resource: MemoryResource | None = None,
    ) -> Self:
        """An array that holds poison until something writes to it."""
        plan = dense_plan(parse_shape(shape), parse_dtype(dtype), order)
        return allocate(cls, plan, None, stream_for(stream, device), memory_resource)

    @classmethod
    def zeros(
        cls,
        shape: Shape,
        dtype: DTypeLike,
        *,
        order: Literal["C", "F"] = "C",
        device: DeviceLike = None,
        stream: StreamLike | None = None,
        memory_resource: MemoryResource | None = None,
    ) -> Self:
        """An array whose bytes are all zero."""
        plan = dense_plan(parse_shape(shape), parse_dtype(dtype), order)
        return allocate(cls, plan, b"\0", stream_for(stream, device), memory_resource)

    @classmethod
    def full(
        cls,
        shape: Shape,
        fill_value: object,
        dtype: DTypeLike,
        *,
        order: Literal["C", "F"] = "C",
        device: DeviceLike = None,
        stream: StreamLike | None = None,
        memory_resource: MemoryResource | None = None,
    ) -> Self:
        """An array of one value, which must fit the dtype."""
        plan = dense_plan(parse_shape(shape), parse_dtype(dtype), order)
        element = _values.element_for(fill_value, plan.layout.dtype, "full").tobytes()
        return allocate(cls, plan, element, stream_for(stream, device), memory_resource)

    # Borrowing

    @classmethod
    def from_cuda_array_interface(cls, obj: Any, *, stream: StreamLike | None = None) -> Self:
        """Wrap the memory of `obj` without copying it."""
        if isinstance(obj, DeviceArray):
            return cls._borrow_own(obj, stream)
        try:
            interface = obj.__cuda_array_interface__
        except AttributeError as error:
            raise TypeError(
                f"{type(obj).__name__} has no __cuda_array_interface__; "
                "use from_dlpack(), or from_numpy() for host data"
            ) from error
        return cls._borrow(array_interface.parse(interface), obj, stream)

    @classmethod
    def from_dlpack(cls, obj: object, *, stream: StreamLike | None = None) -> Self:
        """Wrap the memory of a DLPack object or capsule without copying it."""
        if isinstance(obj, DeviceArray):
            return cls._borrow_own(obj, stream)
        capsule, pending = dlpack.capsule_of(obj, stream)
        tensor = dlpack.Tensor(capsule)
        self = cls._borrow(tensor.parse(pending), tensor, stream, BufferError)
        tensor.consume()
        return self

    @classmethod
    def _borrow(
        cls,
        memory: foreign.Foreign,
        producer: object,
        stream: StreamLike | None = None,
        error: type[Exception] = ValueError,
    ) -> Self:
        address, layout = memory.address, memory.layout
        place = foreign.locate(memory, error)
        ref, ours = stream_for(stream, place.ordinal), None
        heap = heaps[ref.gpu]
        if layout.nbytes:
            if ours := heap.block_at(address, place.start):  # the driver knows only its whole slab
                start, end = ours.address + ours.layout.low, ours.address + ours.layout.high
                place = place._replace(kind=ours.placement.kind, start=start, end=end)
            foreign.require_within(memory, place, error)
        placement = Placement(
            memory.kind or place.kind, borrowed=True, may_wait=True, due_at_wait=True
        )
        owner = producer if layout.nbytes else None
        block = Block(
            Plan(layout, _settings.OFF), placement, owner, place.start, address + layout.low
        )
        block.size, block.from_empty = place.end - place.start, bool(ours and ours.from_empty)
        if layout.nbytes and memory.pending and not holds.follow(memory.pending, ref):
            block.pending = memory.pending
        lease = heap.borrow(block, ref, callers_origin(1))
        return _bind(cls, heap, block, lease, ref, memory.readonly, owns=False)

    @classmethod
    def _borrow_own(cls, lender: "DeviceArray", stream: StreamLike | None) -> Self:
        """One of our own arrays needs no protocol: this is a view of it on another stream."""
        block, heap = lender._open(), lender._heap
        ref = stream_for(stream, heap.gpu.ordinal if block.placement.kind == CUDA else None)
        address, producer = lender.data_ptr(), lender._export_stream()
        if ref.gpu is not heap.gpu or (address and not holds.follow(producer, ref)):
            # On another device, or with a wait left for later, it needs a block of its own.
            memory = foreign.Foreign(address, lender._layout, lender._readonly, producer)
            return cls._borrow(memory, lender._view(), ref)
        self = cls._as_view(lender)
        self._stream, self._base = ref, None
        self._lease = block.lease and block.lease(), heap.keep(ref)
        return self

    # Moving

    def to_numpy(
        self, *, out: np.ndarray | None = None, stream: StreamLike | None = None
    ) -> np.ndarray:
        """Wait for `stream`, by default the whole device, then check the array and copy it."""
        __tracebackhide__ = True
        block, layout = self._open(), self._layout
        host = layout.empty() if out is None else _values.destination_for(out, layout)
        self._heap.read(block, self._stream, self._handle(stream), self._address, layout, host)
        if out is None:
            return host
        if not np.may_share_memory(out, host):
            out[...] = host
        return out

    copy_to_host = to_numpy

    def copy_from_host(self, array: ArrayLike, *, stream: StreamLike | None = None) -> None:
        """Wait for `stream`, by default the whole device, then overwrite the array."""
        self._writable()
        self._write(_values.source_for(array, self._layout, "copy_from_host"), stream)

    def fill(self, value: object) -> None:
        """Wait for the device, then overwrite the array with one value."""
        self._writable()
        element = _values.element_for(value, self.dtype, "fill")
        self._write(np.broadcast_to(element, self.shape))

    def copy(self) -> Self:
        """A writable array with its own memory, of the same kind and on the same stream."""
        return self._copy(self._layout.order, self._stream, self._open().placement.resource)

    def _copy(
        self,
        order: str,
        ref: StreamRef,
        resource: MemoryResource | None,
        after: StreamLike | None = None,
    ) -> Self:
        block, plan = self._open(), dense_plan(self.shape, self.dtype, order)
        waits.release_holds()  # or the copy itself would be made behind one
        duplicate = allocate(type(self), plan, UNFILLED, ref, resource)
        self._transfer(
            after, copies.copy, duplicate._address, plan.layout, self._address, self._layout
        )
        duplicate._open().from_empty = block.from_empty
        return duplicate

    def __setitem__(self, key: object, value: object) -> None:
        self._writable()
        target = DeviceArray.__getitem__(self, key)
        try:
            target._assign(value)
        finally:
            target._let_go()  # or a kept traceback would keep the memory

    def _assign(self, value: object) -> None:
        if (source := as_device_array(value)) is not None:
            _values.require_match(source, self._layout, "assignment")
            here, there = self._heap.gpu.ordinal, source._heap.gpu.ordinal
            if here != there:
                raise ValueError(
                    f"assignment: the source is on device {there} but the array is on device "
                    f"{here}; assign source.to_numpy()"
                )
            self._write(source)
        elif _values.is_scalar(value, self.dtype):
            DeviceArray.fill(self, value)
        else:
            self._write(_values.source_for(value, self._layout, "assignment"))

    def _write(self, source: "np.ndarray | DeviceArray", stream: StreamLike | None = None) -> None:
        """Store a source of the right shape and, but for byte order and padding, dtype."""
        block, address, layout = self._writable(), self._address, self._layout
        by_field = shares_padding(block, layout.dtype)
        if isinstance(source, DeviceArray) and (by_field or source.dtype != layout.dtype):
            source = source.to_numpy(stream=stream).astype(layout.dtype, copy=False)
        if isinstance(source, DeviceArray):
            self._transfer(stream, copies.copy, address, layout, source._address, source._layout)
        elif by_field:
            for name in layout.dtype.names or ():
                DeviceArray.__getitem__(self, name)._write(source[name], stream)
        elif not (waits.holds and holds.write_behind(block, address, layout, source)):
            self._transfer(stream, copies.upload, address, layout, source, False)
        block.from_empty = False

    def _transfer(self, stream: StreamLike | None, move: Callable[..., Any], *args: Any) -> Any:
        """Wait for `stream`, by default the whole device, then call `move(gpu, *args)`."""
        return self._heap.transfer(self._open(), self._stream, self._handle(stream), move, *args)

    def _handle(self, stream: StreamLike | None) -> int:
        return WHOLE_DEVICE if stream is None else stream_for(stream, self._heap.gpu.ordinal).handle

    # Owning

    def close(self) -> None:
        """Give the memory up. Views and capsules keep it alive; any other use is then a fault."""
        if (block := self._block) is not None:
            stream = self._stream
            self._let_go()
            self._heap.close(block, stream)

    def _let_go(self) -> None:
        self._block = self._lease = self._base = None
        self._stream = default_stream(self._heap.gpu)

    def __enter__(self) -> Self:
        self._open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open(self) -> Block:
        if (block := self._block) is None:
            raise ValueError(f"the array {self._layout} is closed; use it before close()")
        return block

    def _writable(self) -> Block:
        block = self._open()
        if self._readonly:
            raise ValueError(f"the array {self._layout} is read-only; write to a .copy() of it")
        return block

    @property
    def closed(self) -> bool:
        """Whether `close()` has been called."""
        return self._block is None

    @property
    def owns_data(self) -> bool:
        """False for views and borrowed arrays."""
        return self._owns

    @property
    def base(self) -> "DeviceArray | None":
        """The array that this is a view of."""
        return self._base

    @property
    def readonly(self) -> bool:
        """Whether devarray refuses to write to it, and exports say so."""
        return self._readonly

    def __copy__(self) -> Self:
        return self.copy()

    def __deepcopy__(self, memo: dict) -> Self:
        return self.copy()

    def __reduce__(self) -> tuple[object, ...]:
        raise TypeError("a DeviceArray cannot be pickled; pickle array.to_numpy() instead")

    # Describing

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return self._layout.shape

    @property
    def dtype(self) -> np.dtype:
        """The NumPy dtype of the elements."""
        return self._layout.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._layout.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._layout.size

    @property
    def itemsize(self) -> int:
        """The bytes in one element."""
        return self._layout.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The bytes in all elements."""
        return self._layout.nbytes

    @property
    def strides(self) -> tuple[int, ...]:
        """The step along each axis, in bytes."""
        return self._layout.strides

    @property
    def flags(self) -> Flags:
        """Contiguity, ownership and writability."""
        layout = self._layout
        return Flags(layout.c_contiguous, layout.f_contiguous, self.owns_data, not self._readonly)

    @property
    def device(self) -> Device:
        """The cuda.core.Device that the array is on."""
        self._open()
        return Device(self._heap.gpu.ordinal)

    @property
    def stream(self) -> Stream:
        """The cuda.core.Stream that consumers must order their work with."""
        self._open()
        return self._stream.public()

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object: the array is 0-d; use .size")
        return self.shape[0]

    def __repr__(self) -> str:
        if not hasattr(self, "_base"):  # pytest prints `self` when a constructor raises
            return "<DeviceArray, not initialised>"
        if self.closed:
            return f"<DeviceArray {self._layout}, closed>"
        notes = [
            f"on device {self._heap.gpu.ordinal} at {self._address:#x}",
            f"stream {self._stream.handle:#x}",
            not self.flags.c_contiguous and f"strides {self.strides}",
            self._readonly and "read-only",
            self.base is not None and "view",
            not (self if self._base is None else self._base)._owns and "borrowed",
        ]
        return f"<DeviceArray {self._layout} {', '.join(note for note in notes if note)}>"

    # Viewing

    @classmethod
    def _as_view(cls, array: "DeviceArray") -> Self:
        heap, block = array._heap, array._open()
        view = _bind(cls, heap, block, array._lease, array._stream, array._readonly, owns=False)
        view._address, view._layout = array._address, array._layout
        view._base = array if array._base is None else array._base
        return view

    def _view(self, offset: int = 0, layout: Layout | None = None) -> Self:
        view = self._as_view(self)
        view._address, view._layout = self._address + offset, layout or self._layout
        return view

    def __getitem__(self, key: object) -> Self:
        if (view := _views.index(self._layout, key)) is None:
            raise IndexError(
                f"the index {key!r} is not made of integers, slices, None, ... or field names, "
                "so it cannot give a view; index array.to_numpy() instead"
            )
        return self._view(*view)

    def __iter__(self) -> Iterator[Self]:
        return (self[index] for index in range(len(self)))

    def reshape(self, *shape: Axes, order: Literal["C", "F", "A"] = "C") -> Self:
        """A view with another shape. Raises ValueError where NumPy would copy."""
        if (layout := _views.reshaped(self._layout, shape, order)) is None:
            raise ValueError(
                f"reshaping {self._layout} with strides {self.strides} needs a copy; "
                "call .copy() first, or reshape it on the host"
            )
        return self._view(0, layout)

    def transpose(self, *axes: Axes) -> Self:
        """A view with the axes in this order, by default reversed."""
        return self._view(0, _views.transposed(self._layout, *axes))

    @property
    def T(self) -> Self:
        """A view with the axes reversed."""
        return self._view(0, _views.transposed(self._layout))

    def view(self, dtype: DTypeLike | None = None) -> Self:
        """A view of the same bytes as another dtype."""
        return self._view(
            0, None if dtype is None else _views.retyped(self._layout, parse_dtype(dtype))
        )

    # Exporting

    def data_ptr(self) -> int:
        """The address of the first element, 0 if there is none. All our work on it has ended."""
        self._heap.export(self._block or self._open(), self._stream)
        return self._address if self._layout.nbytes else 0

    def _export_stream(self) -> int:
        """The handle, never 0, of the stream that a consumer must wait for."""
        return self._stream.handle

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return array_interface.describe(
            self._layout, self.data_ptr(), self._readonly, self._export_stream()
        )

    def __dlpack_device__(self) -> tuple[int, int]:
        kind = self._open().placement.kind
        return kind, self._heap.gpu.ordinal if kind == CUDA else 0

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> dlpack.Capsule:
        own = self.__dlpack_device__()
        device, consumer, versioned = dlpack.negotiate(
            self._layout, self._readonly, own, stream, max_version, dl_device, copy
        )
        if device != own and copy is not False:
            host = self.to_numpy()
            layout = dense(host.shape, host.dtype, self._layout.order)
            return dlpack.export(layout, address_of(host), device, versioned, False, True, host)
        source = DeviceArray.copy(self) if copy else self
        gpu, producer = self._heap.gpu, self._export_stream()
        if own[0] != CUDA and stream is None:
            source._wait_for_the_host(producer)
        address = source.data_ptr()
        if consumer is not None and consumer != producer:
            waits.order(gpu, producer, consumer)
        device = source.__dlpack_device__() if copy else device
        layout, readonly = source._layout, source._readonly
        return dlpack.export(
            layout, address, device, versioned, readonly, bool(copy), address and source._lease
        )

    def _wait_for_the_host(self, producer: int) -> None:
        """The host can read pinned and managed memory, and no stream orders it."""
        block = self._open()
        if block.exported or block.placement.borrowed or waits.holds:
            if waits.is_capturing(self._heap.gpu, producer):
                raise CaptureError(DURING_CAPTURE)
            waits.for_device(self._heap.gpu)

    # Refusing

    __array_ufunc__: Any = None  # makes `host_array == device_array` reach __eq__
    __hash__ = None  # type: ignore[assignment]

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise TypeError("a device array does not convert to NumPy implicitly; call .to_numpy()")

    def __bool__(self) -> bool:
        raise TypeError("a DeviceArray has no truth value; call .to_numpy() and test that")

    def __eq__(self, other: object) -> Any:
        raise TypeError(
            "a DeviceArray cannot be compared with == or !=; "
            "call devarray.testing.assert_array_equal(), or compare .to_numpy()"
        )


def allocate(
    cls: type[Array],
    plan: Plan,
    values: Values,
    stream: StreamRef,
    resource: MemoryResource | None,
    readonly: bool = False,
) -> Array:
    """An array with memory of its own."""
    heap, origin = heaps[stream.gpu], callers_origin(2)
    if waits.holds:
        block, lease = holds.allocate(plan, values, stream, origin, resource, readonly)
    else:
        block, lease = heap.allocate(plan, values, stream, origin, resource, readonly)
    return _bind(cls, heap, block, lease, stream, readonly, True)


def _bind(
    cls: type[Array],
    heap: Heap,
    block: Block,
    lease: object,
    stream: StreamRef,
    readonly: bool,
    owns: bool,
) -> Array:
    """The array of a whole block."""
    array = object.__new__(cls)
    array._heap, array._block, array._lease = heap, block, lease
    array._stream, array._address, array._layout = stream, block.address, block.layout
    array._readonly, array._owns, array._base = readonly, owns, None
    return array


def shares_padding(block: Block, dtype: np.dtype) -> bool:
    """Whether the gaps in a record may hold other fields, as in a view of some fields."""
    return has_gaps(dtype) and (block.placement.borrowed or dtype != block.layout.dtype)


def came_from_empty(array: DeviceArray) -> bool:
    """Whether its memory came from `empty`, and devarray has not written to it since."""
    return array._open().from_empty


def made_on_hold(value: object) -> bool:
    """Whether this is one of our arrays, and its memory was allocated on a held stream."""
    return isinstance(value, DeviceArray) and value._open().made_on_hold


def as_device_array(value: Any, cls: type[Array] = DeviceArray) -> Array | None:  # type: ignore[assignment]
    """`value` if it is one, or its memory borrowed by either protocol; None for host data."""
    if isinstance(value, cls):
        value._open()
        return value
    if isinstance(value, DeviceArray):
        return cls._as_view(value)
    has_dlpack = hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] != CPU
    try:
        interface = getattr(value, "__cuda_array_interface__", None)
    except (KeyError, RuntimeError):  # torch and JAX, for a dtype or layout that it cannot name
        if not has_dlpack:
            raise
        interface = None
    if interface is not None and (not has_dlpack or array_interface.says_enough(interface)):
        return cls._borrow(array_interface.parse(interface), value)
    return cls.from_dlpack(value) if has_dlpack else None
