"""DeviceArray: a lease on memory, an address in it, and a layout."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, NoReturn, Self, TypeAlias

import numpy as np
from cuda.core import Device, MemoryResource, Stream
from numpy.typing import DTypeLike

from devarray import (
    _access,
    _array_interface,
    _borrow,
    _dlpack,
    _layout,
    _memory,
    _transfer,
    _values,
)
from devarray._context import CPU, CUDA, PINNED, Lane, StreamLike, lane_for
from devarray._layout import Layout, address_of, dense, parse_dtype, parse_shape
from devarray._memory import Lease

Shape = int | tuple[int, ...] | list[int]
DeviceLike: TypeAlias = Device | int | None


class Flags(NamedTuple):
    c_contiguous: bool
    f_contiguous: bool
    owndata: bool
    writeable: bool

    def __getitem__(self, name: Any) -> bool:  # type: ignore[override]
        short = {"C": "c_contiguous", "F": "f_contiguous", "O": "owndata", "W": "writeable"}
        return self._asdict()[short.get(name) or str(name).lower()]


class DeviceArray:
    """An array in CUDA memory. It moves data and hands out pointers; NumPy does the arithmetic."""

    __module__ = "devarray"
    __slots__ = ("_lease", "_address", "_layout", "_readonly", "_base", "_owns", "__weakref__")

    _lease: Lease | None
    _address: int
    _layout: Layout
    _readonly: bool
    _base: "DeviceArray | None"
    _owns: bool

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError(
            "make a DeviceArray with DeviceArray.from_numpy(), empty(), zeros() or full()"
        )

    @classmethod
    def _wrap(cls, lease: Lease, readonly: bool = False) -> Self:
        self = object.__new__(cls)
        block = lease.block
        self._lease = lease
        self._address = block.address
        self._layout = block.layout
        self._readonly = readonly
        self._base = None
        self._owns = block.owned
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
        layout = dense(host.shape, host.dtype, "F" if host.flags.fnc else "C")
        lease = _memory.allocate(lane_for(stream, device), layout, host, memory_resource, readonly)
        return cls._wrap(lease, bool(readonly))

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
        layout = dense(parse_shape(shape), parse_dtype(dtype), order)
        lease = _memory.allocate(lane_for(stream, device), layout, None, memory_resource)
        lease.block.from_empty = True
        return cls._wrap(lease)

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
        layout = dense(parse_shape(shape), parse_dtype(dtype), order)
        source = bytes(1)
        return cls._wrap(
            _memory.allocate(lane_for(stream, device), layout, source, memory_resource)
        )

    @classmethod
    def full(
        cls,
        shape: Shape,
        fill_value: Any,
        dtype: DTypeLike,
        *,
        order: Literal["C", "F"] = "C",
        device: DeviceLike = None,
        stream: StreamLike | None = None,
        memory_resource: MemoryResource | None = None,
    ) -> Self:
        layout = dense(parse_shape(shape), parse_dtype(dtype), order)
        source = _values.element_for(fill_value, layout.dtype, "full").tobytes()
        return cls._wrap(
            _memory.allocate(lane_for(stream, device), layout, source, memory_resource)
        )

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
        # A view, so that the memory survives obj.close().
        producer = (obj, obj[...]) if isinstance(obj, DeviceArray) else obj
        return cls._from_foreign(_array_interface.parse(interface), producer, stream)

    @classmethod
    def _from_foreign(
        cls, foreign: _borrow.Foreign, producer: object, stream: StreamLike | None = None
    ) -> Self:
        lane, kind = _borrow.vet(foreign, stream, ValueError)
        return cls._wrap(_borrow.adopt(foreign, lane, kind, producer), foreign.readonly)

    @classmethod
    def from_dlpack(cls, obj: Any, *, stream: StreamLike | None = None) -> Self:
        """Wrap the memory of a DLPack object or capsule without copying it."""
        capsule, pending = _dlpack.capsule_of(obj, stream)
        foreign, ordinal = _dlpack.parse(capsule, pending)
        lane, kind = _borrow.vet(foreign, stream, BufferError, ordinal)
        lease = _borrow.adopt(foreign, lane, kind, _dlpack.Consumed(capsule))
        return cls._wrap(lease, foreign.readonly)

    # Moving

    def to_numpy(
        self, *, out: np.ndarray | None = None, stream: StreamLike | None = None
    ) -> np.ndarray:
        """Wait for `stream`, by default the whole device, then check the array and copy it."""
        __tracebackhide__ = True
        lease, layout = self._open(), self._layout
        if out is None:
            host = np.empty(layout.shape, layout.dtype, layout.order)
        else:
            host = _values.destination_for(out, layout)
        block = lease.block
        heap = block.heap
        with heap.gpu.current():
            heap.wait(None if stream is None else lane_for(stream, heap.gpu.ordinal).handle)
            _access.read(block, self._address, layout, host)
        if out is None:
            return host
        if not np.may_share_memory(out, host):
            out[...] = host
        return out

    copy_to_host = to_numpy

    def copy_from_host(self, array: Any, *, stream: StreamLike | None = None) -> None:
        """Wait for `stream`, by default the whole device, then overwrite the array."""
        self._writable()
        self._write(_values.source_for(array, self._layout, "copy_from_host"), stream)

    def fill(self, value: Any) -> None:
        self._writable()
        element = _values.element_for(value, self.dtype, "fill")
        self._write(_values.repeated(element, self.shape))

    def copy(self) -> Self:
        """A writable array with its own memory, of the same kind and on the same stream."""
        block = self._open().block
        layout = dense(self.shape, self.dtype, self._layout.order)
        duplicate = self._wrap(_memory.allocate(block.lane, layout, None, block.resource))
        duplicate._write(self)
        return duplicate

    def __setitem__(self, key: Any, value: Any) -> None:
        self._writable()
        target = DeviceArray.__getitem__(self, key)
        if (source := as_device_array(value)) is not None:
            _values.require_match(source, target._layout, "assignment")
            here, there = (array._open().block.heap.gpu.ordinal for array in (self, source))
            if here != there:
                raise ValueError(
                    f"assignment: the source is on device {there} but the array is on device "
                    f"{here}; assign source.to_numpy()"
                )
            target._write(source)
        elif _values.is_scalar(value, target.dtype):
            target.fill(value)
        else:
            target._write(_values.source_for(value, target._layout, "assignment"))

    def _write(self, source: "np.ndarray | DeviceArray", stream: StreamLike | None = None) -> None:
        """Store a source of the right shape and, but for byte order and padding, dtype."""
        lease, layout = self._writable(), self._layout
        block = lease.block
        block.from_empty = False
        # In a view of some fields of a record, the gaps hold the other fields.
        by_field = _layout.has_gaps(layout.dtype) and not (
            block.owned and layout.dtype == block.layout.dtype
        )
        if isinstance(source, DeviceArray) and (by_field or source.dtype != layout.dtype):
            source = source.to_numpy().astype(layout.dtype, copy=False)
        if by_field:
            for name in layout.dtype.names or ():
                self[name]._write(source[name], stream)
            return
        gpu = block.heap.gpu
        handle = None if stream is None else lane_for(stream, gpu.ordinal).handle
        with gpu.current():
            if isinstance(source, np.ndarray):
                return _access.write(block, self._address, layout, source, handle)
            block.heap.wait(handle)
            if layout.nbytes:
                _transfer.copy(gpu, self._address, layout, source._address, source._layout)

    # Owning

    def close(self) -> None:
        """Give the memory up. Views and capsules keep it alive; any other use is then a fault."""
        if self._lease is not None:
            holder = [self._lease, self._base]
            self._lease = self._base = None
            _memory.close(holder)

    def __enter__(self) -> Self:
        self._open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open(self) -> Lease:
        if (lease := self._lease) is None:
            raise ValueError(f"the array {self._layout} is closed; use it before close()")
        return lease

    def _writable(self) -> Lease:
        lease = self._open()
        if self._readonly:
            raise ValueError(f"the array {self._layout} is read-only; write to a .copy() of it")
        return lease

    @property
    def closed(self) -> bool:
        return self._lease is None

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
        return self._readonly

    def __copy__(self) -> Self:
        return self.copy()

    def __deepcopy__(self, memo: dict) -> Self:
        return self.copy()

    def __reduce__(self) -> Any:
        raise TypeError("a DeviceArray cannot be pickled; pickle array.to_numpy() instead")

    # Describing

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def dtype(self) -> np.dtype:
        return self._layout.dtype

    @property
    def ndim(self) -> int:
        return len(self._layout.shape)

    @property
    def size(self) -> int:
        return self._layout.template.size

    @property
    def itemsize(self) -> int:
        return self._layout.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self._layout.nbytes

    @property
    def strides(self) -> tuple[int, ...]:
        """In bytes."""
        return self._layout.strides

    @property
    def flags(self) -> Flags:
        flags = self._layout.template.flags
        return Flags(flags.c_contiguous, flags.f_contiguous, self._owns, not self._readonly)

    @property
    def device(self) -> Device:
        return Device(self._open().block.heap.gpu.ordinal)

    @property
    def stream(self) -> Stream:
        return self._open().block.lane.public_stream()

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d array has no len(); use .size")
        return self.shape[0]

    def __repr__(self) -> str:
        if not hasattr(self, "_owns"):  # pytest prints `self` when a constructor raises
            return "<DeviceArray, not initialised>"
        if (lease := self._lease) is None:
            return f"<DeviceArray {self._layout}, closed>"
        block = lease.block
        notes = [
            f"on device {block.heap.gpu.ordinal} at {self._address:#x}",
            f"stream {block.lane.handle:#x}",
            not self.flags.c_contiguous and f"strides {self.strides}",
            self._readonly and "read-only",
            self._base is not None and "view",
            not block.owned and "borrowed",
        ]
        return f"<DeviceArray {self._layout} {', '.join(note for note in notes if note)}>"

    # Viewing

    def _view(self, template: np.ndarray, cls: Any = None) -> Self:
        """The view that `template` is of this array's placeholder."""
        view = (cls or type(self))._wrap(self._open(), self._readonly)
        view._address = self._address + address_of(template) - self._layout.origin
        view._layout, view._owns = Layout(template), False
        view._base = self if self._base is None else self._base
        return view

    def __getitem__(self, key: Any) -> Self:
        if (index := _layout.basic_index(key)) is None:
            raise IndexError(
                f"the index {key!r} is not made of integers, slices, None, ... or field names, "
                "so it cannot give a view; index array.to_numpy() instead"
            )
        return self._view(self._layout.template[index])

    def __iter__(self) -> Iterator[Self]:
        return (self[index] for index in range(len(self)))

    def reshape(self, *shape: Any, order: Literal["C", "F", "A"] = "C") -> Self:
        try:
            return self._view(self._layout.template.reshape(*shape, order=order, copy=False))
        except ValueError as error:
            if "copy" not in str(error):
                raise
        raise ValueError(
            f"reshaping {self._layout} with strides {self.strides} needs a copy; "
            "call .copy() first, or reshape it on the host"
        )

    def transpose(self, *axes: Any) -> Self:
        return self._view(self._layout.template.transpose(*axes))

    @property
    def T(self) -> Self:
        return self.transpose()

    def view(self, dtype: DTypeLike | None = None) -> Self:
        return self._view(
            self._layout.template.view(self.dtype if dtype is None else parse_dtype(dtype))
        )

    # Exporting

    def data_ptr(self) -> int:
        """The address of the first element, 0 if there is none. All our work on it has ended."""
        block = (self._lease or self._open()).block
        if block not in block.heap.watched:
            block.heap.expose(block)
        return self._address if self._layout.nbytes else 0

    def _export_lane(self) -> Lane:
        return (self._lease or self._open()).block.lane

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return _array_interface.describe(
            self._layout, self.data_ptr(), self._readonly, self._export_lane().handle
        )

    def __dlpack_device__(self) -> tuple[int, int]:
        block = self._open().block
        return block.kind, block.heap.gpu.ordinal if block.kind == CUDA else 0

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        own = self.__dlpack_device__()
        device, consumer, versioned = _dlpack.negotiate(
            self._layout, self._readonly, own, stream, max_version, dl_device, copy
        )
        if device != own and copy is not False:
            host = self.to_numpy()
            return _dlpack.export(
                Layout(host), address_of(host), host, device, versioned, copied=True
            )
        source = DeviceArray.copy(self) if copy else self
        address, lease = source.data_ptr(), source._open()
        if device[0] in (CPU, PINNED) and stream is None:  # the consumer may be the host
            with lease.block.heap.gpu.current():
                lease.block.heap.wait()
        elif consumer is not None:
            self._export_lane().precede(consumer)
        return _dlpack.export(
            source._layout,
            address,
            lease,
            source.__dlpack_device__() if copy else device,
            versioned,
            source._readonly,
            bool(copy),
        )

    # Refusing

    __array_ufunc__: Any = None  # makes `host_array == device_array` reach __eq__
    __hash__ = None  # type: ignore[assignment]

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        raise TypeError("a device array does not convert to NumPy implicitly; call .to_numpy()")

    def __bool__(self) -> bool:
        raise TypeError("a DeviceArray has no truth value; call .to_numpy() and test that")

    def __eq__(self, other: object) -> Any:
        raise TypeError(
            "a DeviceArray cannot be compared with == or !=; "
            "call devarray.testing.assert_array_equal(), or compare .to_numpy()"
        )


def came_from_empty(array: DeviceArray) -> bool:
    """Whether its memory came from `empty`, and devarray has not written to it since."""
    return array._open().block.from_empty


def as_device_array(value: Any, cls: Any = DeviceArray) -> Any:
    """`value` if it is one, or its memory borrowed by either protocol; None for host data."""
    if isinstance(value, cls):
        value._open()
        return value
    if isinstance(value, DeviceArray):
        return value._view(value._layout.template, cls)
    has_dlpack = hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] != CPU
    try:
        interface = getattr(value, "__cuda_array_interface__", None)
    except (KeyError, RuntimeError):  # torch and JAX, for a dtype or layout that it cannot name
        if not has_dlpack:
            raise
        interface = None
    if interface is not None and (not has_dlpack or _array_interface.says_enough(interface)):
        return cls._from_foreign(_array_interface.parse(interface), value)
    return cls.from_dlpack(value) if has_dlpack else None
