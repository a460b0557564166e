"""DeviceArray: a lease on memory, an address in it, and a layout."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, NoReturn, Self, SupportsIndex, TypeVar

import numpy as np
from cuda.core import Device, MemoryResource, Stream
from numpy.typing import ArrayLike, DTypeLike

from devarray import _layout, _settings, _values, _views
from devarray._cuda.devices import DeviceLike
from devarray._cuda.driver import DURING_CAPTURE
from devarray._cuda.pointers import CPU, CUDA
from devarray._cuda.streams import WHOLE_DEVICE, StreamLike, StreamRef, stream_for
from devarray._errors import CaptureError
from devarray._exchange import array_interface, dlpack, foreign
from devarray._layout import Layout, address_of, dense, parse_dtype, parse_shape
from devarray._memory.block import Block, Lease
from devarray._memory.heaps import heaps
from devarray._memory.placements import Loan
from devarray._memory.plan import Alignment, dense_plan, plan_for

Shape = int | tuple[int, ...] | list[int]
Axes = SupportsIndex | Sequence[SupportsIndex] | None
Array = TypeVar("Array", bound="DeviceArray")

_new = object.__new__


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
    __slots__ = ("_block", "_lease", "_address", "_layout", "_readonly", "_base", "__weakref__")

    _block: Block | None  # None once closed
    _lease: Lease | Block
    _address: int
    _layout: Layout
    _readonly: bool
    # For a view, the array that it came from. Otherwise, whether this one owns its memory.
    _base: "DeviceArray | bool"

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError(
            "make a DeviceArray with DeviceArray.from_numpy(), empty(), zeros() or full()"
        )

    def _bind(self, block: Block, readonly: bool = False, owns: bool = True) -> Self:
        """Become the array of a whole block."""
        self._block = self._lease = block
        self._address = block.address
        self._layout = block.layout
        self._readonly = readonly
        self._base = owns
        return self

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
        plan = dense_plan(host.shape, host.dtype, "F" if host.flags.fnc else "C")
        self, ref = _new(cls), stream_for(stream, device)
        block = heaps[ref.gpu].allocate(self, ref, plan, host, memory_resource, readonly)
        return self._bind(block, bool(readonly))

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
        self, ref = _new(cls), stream_for(stream, device)
        return self._bind(heaps[ref.gpu].allocate(self, ref, plan, None, memory_resource))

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
        self, ref = _new(cls), stream_for(stream, device)
        return self._bind(heaps[ref.gpu].allocate(self, ref, plan, b"\0", memory_resource))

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
        self, ref = _new(cls), stream_for(stream, device)
        return self._bind(heaps[ref.gpu].allocate(self, ref, plan, element, memory_resource))

    # Borrowing

    @classmethod
    def from_cuda_array_interface(cls, obj: Any, *, stream: StreamLike | None = None) -> Self:
        """Wrap the memory of `obj` without copying it."""
        try:
            interface = obj.__cuda_array_interface__
        except AttributeError as error:
            raise TypeError(
                f"{type(obj).__name__} has no __cuda_array_interface__; "
                "use from_dlpack(), or from_numpy() for host data"
            ) from error
        memory = array_interface.parse(interface)
        if not (isinstance(obj, DeviceArray)):
            return cls._borrow(memory, obj, stream)
        with obj._view(0, obj._layout)._temporary() as view:  # the memory must survive obj.close()
            return cls._borrow(memory, view, stream)

    @classmethod
    def from_dlpack(cls, obj: object, *, stream: StreamLike | None = None) -> Self:
        """Wrap the memory of a DLPack object or capsule without copying it."""
        capsule, pending = dlpack.capsule_of(obj, stream)
        if isinstance(obj, DeviceArray) and pending != WHOLE_DEVICE:
            pending = obj._export_stream()  # during its capture, it could not order our stream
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
        address, layout, readonly, pending, stated_kind, _ = memory
        kind, ordinal, start, end = foreign.locate(memory, error)
        self, ref, lender = _new(cls), stream_for(stream, ordinal), None
        heap = heaps[ref.gpu]
        if layout.nbytes:
            if lender := heap.block_at(address, start):
                kind, own = lender.placement.kind, lender.layout
                start, end = lender.address + own.low, lender.address + own.high
            foreign.require_within(memory, start, end, bool(lender), error)
        loan, kind = Loan(producer if layout.nbytes else None, lender), stated_kind or kind
        block = heap.borrow(self, ref, layout, address, kind, loan, (start, end), pending)
        return self._bind(block, readonly, False)

    # Moving

    def to_numpy(
        self, *, out: np.ndarray | None = None, stream: StreamLike | None = None
    ) -> np.ndarray:
        """Wait for `stream`, by default the whole device, then check the array and copy it."""
        __tracebackhide__ = True
        block, layout = self._block or self._open(), self._layout
        host = None if out is None else _values.destination_for(out, layout)
        handle = None if stream is None else stream_for(stream, block.heap.gpu.ordinal).handle
        host = block.heap.read(block, self._address, layout, host, handle)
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
        layout = self._layout
        self._write(
            _values.repeated(_values.element_for(value, layout.dtype, "fill"), layout.shape)
        )

    def copy(self) -> Self:
        """A writable array with its own memory, of the same kind and on the same stream."""
        block = self._open()
        return self._copy(self._layout.order, block.stream, block.placement.resource)

    def _copy(self, order: str, ref: StreamRef, resource: MemoryResource | None) -> Self:
        block, duplicate = self._open(), _new(type(self))
        plan = dense_plan(self._layout.shape, self._layout.dtype, order)
        source = block, self._address, self._layout
        return duplicate._bind(block.heap.copy(duplicate, ref, plan, resource, source))

    def __setitem__(self, key: object, value: object) -> None:
        self._writable()
        with DeviceArray.__getitem__(self, key)._temporary() as target:
            target._assign(value)

    def _assign(self, value: object) -> None:
        if (source := as_device_array(value)) is not None:
            _values.require_match(source, self._layout, "assignment")
            here, there = self._open().heap.gpu.ordinal, source._open().heap.gpu.ordinal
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
        block, layout = self._writable(), self._layout
        by_field = layout.is_record and shares_padding(block, layout.dtype)
        if isinstance(source, DeviceArray):
            if not by_field and source.dtype == layout.dtype:
                return block.heap.assign(
                    block, self._address, layout, source._address, source._layout
                )
            source = source.to_numpy().astype(layout.dtype, copy=False)
        if by_field:
            for name in layout.dtype.names or ():
                DeviceArray.__getitem__(self, name)._write(source[name], stream)
            return
        handle = None if stream is None else stream_for(stream, block.heap.gpu.ordinal).handle
        block.heap.write(block, self._address, layout, source, handle)

    # Owning

    def close(self) -> None:
        """Give the memory up. Views and capsules keep it alive; any other use is then a fault."""
        if (block := self._block) is not None:
            self._block, self._base = None, self._base is True
            block.heap.close(block, self._lease)

    @contextlib.contextmanager
    def _temporary(self) -> Iterator[Self]:
        """For a view of our own, which must not hold the memory from a kept traceback."""
        try:
            yield self
        except BaseException:
            self._open().heap.end(self._lease)
            self._block, self._base = None, False
            raise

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
        block = self._block or self._open()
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
        return self._base is True

    @property
    def base(self) -> "DeviceArray | None":
        """The array that this is a view of."""
        return None if isinstance(self._base, bool) else self._base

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
        return Device(self._open().heap.gpu.ordinal)

    @property
    def stream(self) -> Stream:
        """The cuda.core.Stream that consumers must order their work with."""
        return self._open().stream.public()

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object: the array is 0-d; use .size")
        return self.shape[0]

    def __repr__(self) -> str:
        if not hasattr(self, "_base"):  # pytest prints `self` when a constructor raises
            return "<DeviceArray, not initialised>"
        if (block := self._block) is None:
            return f"<DeviceArray {self._layout}, closed>"
        notes = [
            f"on device {block.heap.gpu.ordinal} at {self._address:#x}",
            f"stream {block.stream.handle:#x}",
            not self.flags.c_contiguous and f"strides {self.strides}",
            self._readonly and "read-only",
            self.base is not None and "view",
            not block.placement.owned and "borrowed",
        ]
        return f"<DeviceArray {self._layout} {', '.join(note for note in notes if note)}>"

    # Viewing

    def _view(self, offset: int, layout: Layout, cls: type[Self] | None = None) -> Self:
        block, view = self._open(), _new(cls or type(self))
        view._block = block
        view._lease = block.heap.claim(view, block)
        view._address = self._address + offset
        view._layout = layout
        view._readonly = self._readonly
        view._base = self if isinstance(self._base, bool) else self._base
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
        layout = self._layout
        return self._view(
            0, layout if dtype is None else _views.retyped(layout, parse_dtype(dtype))
        )

    # Exporting

    def data_ptr(self) -> int:
        """The address of the first element, 0 if there is none. All our work on it has ended."""
        block = self._block or self._open()
        if block.seen != block.heap.inspector.round:
            block.heap.expose(block)
        return self._address if self._layout.nbytes else 0

    def _export_stream(self) -> int:
        """The handle, never 0, of the stream that a consumer must wait for."""
        return (self._block or self._open()).stream.handle

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return array_interface.describe(
            self._layout, self.data_ptr(), self._readonly, self._export_stream()
        )

    def __dlpack_device__(self) -> tuple[int, int]:
        block = self._block or self._open()
        kind = block.placement.kind
        return kind, block.heap.gpu.ordinal if kind == CUDA else 0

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
            return dlpack.export(layout, address_of(host), device, versioned, False, True, host)[0]
        source = DeviceArray.copy(self) if copy else self
        block = source._open()
        heap = block.heap
        host_may_read = own[0] != CUDA and stream is None and heap.may_be_in_use(block)
        if host_may_read and not heap.wait_unless_capturing(self._export_stream()):
            raise CaptureError(DURING_CAPTURE)
        address, producer = source.data_ptr(), self._export_stream()
        if consumer is not None and consumer != producer:
            heap.order(producer, consumer)
        device = source.__dlpack_device__() if copy else device
        capsule, carrier = dlpack.export(
            source._layout, address, device, versioned, source._readonly, bool(copy)
        )
        if address:
            heap.claim(carrier, block)
        return capsule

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


def upload_as(
    layout: Layout,
    alignment: Alignment,
    host: np.ndarray,
    ref: StreamRef,
    resource: MemoryResource | None,
    readonly: bool,
) -> DeviceArray:
    """A new array of any layout whose elements lie in evenly spaced runs."""
    array, plan = _new(DeviceArray), plan_for(layout, _settings.policy.checks, alignment)
    block = heaps[ref.gpu].allocate(array, ref, plan, host, resource, readonly)
    return array._bind(block, readonly)


def shares_padding(block: Block, dtype: np.dtype) -> bool:
    """Whether the gaps in a record may hold other fields, as in a view of some fields."""
    return _layout.has_gaps(dtype) and not (block.placement.owned and dtype == block.layout.dtype)


def came_from_empty(array: DeviceArray) -> bool:
    """Whether its memory came from `empty`, and devarray has not written to it since."""
    return array._open().from_empty


def as_device_array(value: Any, cls: type[Array] = DeviceArray) -> Array | None:  # type: ignore[assignment]
    """`value` if it is one, or its memory borrowed by either protocol; None for host data."""
    if isinstance(value, cls):
        value._open()
        return value
    if isinstance(value, DeviceArray):
        return value._view(0, value._layout, cls)  # type: ignore[return-value]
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
