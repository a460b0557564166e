"""An interpreter for the PTX of simple kernels. It knows nothing of the simulator.

Each register is a NumPy array with an element for each thread. The threads that are furthest
behind run next, all together, so those that a branch parted meet again. That is one of the orders
that a GPU may choose, and a kind one: a race, such as a missing __syncthreads, seldom shows.
"""

import math
import re
from collections import Counter
from typing import NamedTuple

import numpy as np

_BATCH = 32768  # threads at a time, so that their registers stay in the processor's cache
_AT_BARRIER, _FINISHED = 1 << 20, 1 << 21  # positions beyond any kernel's code
_INDICES = [f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"]
_TYPES = {"pred": np.dtype(bool), "f32": np.dtype("f4"), "f64": np.dtype("f8")} | {
    f"{letter}{8 * size}": np.dtype(f"{kind}{size}")
    for letter, kind in ("bu", "uu", "si")
    for size in (1, 2, 4, 8)
}
# Parts of an instruction's name that change nothing here. NumPy rounds to nearest (rn) anyway.
_IGNORED = {"rn", "uni", "volatile", "nc", "v2", "v4"}
_NUMBER = re.compile(r"-?\d+|0[xfd][0-9A-Fa-f]+")


class IllegalAddress(Exception):
    pass


class MisalignedAddress(Exception):
    pass


def _divide(a, b):
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b  # towards zero, as in C


def _widen(a):
    return a.astype(f"{a.dtype.kind}{2 * a.itemsize}" if a.itemsize < 8 else object)


def _insert_bits(field, base, start, length):
    mask = ((1 << length) - 1) << start
    return base & ~mask | (field << start) & mask


def _extract_bits(a, start, length):
    bits = 8 * a.itemsize
    return a << (bits - start - length) >> (bits - length)


# Each takes its operands in the instruction's type.
_ARITHMETIC = {
    "mov": lambda a: a,
    "cvta.global": lambda a: a,
    "cvta.to.global": lambda a: a,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "mul.lo": np.multiply,
    "mul.hi": lambda a, b: (_widen(a) * b >> 8 * a.itemsize).astype(a.dtype),
    "mul.wide": lambda a, b: _widen(a) * b,
    "mad.lo": lambda a, b, c: a * b + c,
    "fma": lambda a, b, c: (a.astype("f8") * b + c).astype(a.dtype),  # float64 is rounded twice
    "div": _divide,
    "rem": np.fmod,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "bfi": _insert_bits,
    "bfe": _extract_bits,
    "selp": lambda a, b, condition: np.where(condition, a, b),
    "setp.eq": np.equal,
    "setp.ne": lambda a, b: (a < b) | (a > b),
    "setp.lt": np.less,
    "setp.le": np.less_equal,
    "setp.gt": np.greater,
    "setp.ge": np.greater_equal,
    # These are true of NaN, where those above are false.
    "setp.equ": lambda a, b: ~((a < b) | (a > b)),
    "setp.neu": np.not_equal,
    "setp.ltu": lambda a, b: ~(a >= b),
    "setp.leu": lambda a, b: ~(a > b),
    "setp.gtu": lambda a, b: ~(a <= b),
    "setp.geu": lambda a, b: ~(a < b),
    "setp.nan": lambda a, b: np.isnan(a) | np.isnan(b),
}
_ROUNDINGS = {"cvt": lambda a: a, "cvt.rzi": np.trunc, "cvt.rmi": np.floor, "cvt.rpi": np.ceil}
_LOADS = {"ld", "ld.global", "ld.shared"}
_STORES = {"st", "st.global", "st.shared"}
_ATOMICS = {"atom.add", "atom.global.add", "atom.shared.add"}
_JUMPS = {"bra", "bar.sync", "ret"}
_KNOWN = {*_ARITHMETIC, *_ROUNDINGS, *_LOADS, *_STORES, *_ATOMICS, *_JUMPS, "ld.param"}


class Instruction(NamedTuple):
    """`@!%p1 ld.shared.v2.f32 {%f1, %f2}, [%r1+8]` has the operands %f1, %f2, %r1 and 8."""

    guard: str | None  # %p1
    negated: bool
    name: str  # ld.shared
    types: list[np.dtype]
    operands: list[str]


class Kernel:
    """One entry of a PTX module. Making it refuses whatever the interpreter lacks."""

    def __init__(self, ptx, name):
        ptx = re.sub(r"//.*", "", ptx)
        entry = re.search(rf"\.entry {re.escape(name)}\((.*?)\).*?^\{{(.*?)^\}}", ptx, re.S | re.M)
        if not entry:
            raise LookupError(f"there is no kernel named {name}")
        header, body = entry.groups()
        self.name, self.mentions = name, Counter(re.findall(r"[%\w]+", body))
        kinds = re.findall(r"\.param \.(\w+)", header)
        if "align" in kinds:
            raise self._lacks("structs as parameters")
        self.parameters = {f"{name}_param_{n}": _TYPES[kind] for n, kind in enumerate(kinds)}
        self.registers = dict.fromkeys(_INDICES, _TYPES["u32"])
        for kind, prefix, count in re.findall(r"\.reg \.(\w+)\s+(%\w+)<(\d+)>", body):
            self.registers |= {f"{prefix}{n}": _TYPES[kind] for n in range(int(count))}
        self._place_shared_variables(ptx)
        self.code, self.labels = [], {}
        for label, statement in re.findall(r"(\$\w+):|([^\s{}][^;]*);", body):
            if label:
                self.labels[label] = len(self.code)
            elif not statement.startswith((".reg", ".shared", ".pragma")):
                self.code.append(self._parse(statement))

    def _place_shared_variables(self, ptx):
        self.shared_offsets, self.shared_size = {}, 0
        for bits, name, count in re.findall(r"\.shared .* \.\w(\d+) (\w+)(?:\[(\d+)\])?;", ptx):
            if name in self.mentions:
                self.shared_offsets[name] = str(self.shared_size)
                self.shared_size += _round_up(int(bits) // 8 * int(count or 1))
        for name in re.findall(r"\.extern \.shared .* (\w+)\[\];", ptx):
            self.shared_offsets[name] = str(self.shared_size)

    def _parse(self, statement):
        pattern = r"(?:@(!?)(\S+)\s+)?(\S+)(.*)"
        negated, guard, opcode, rest = re.match(pattern, statement, re.S).groups()
        parts = [part for part in opcode.split(".") if part not in _IGNORED]
        name = ".".join(part for part in parts if part not in _TYPES)
        if name not in _KNOWN or (name == "mov" and "{" in rest):
            raise self._lacks(f"the instruction `{' '.join(statement.split())}`")
        rest = re.sub(r"\[([^+]*?)\]", r"[\1+0]", rest)  # so that every address has an offset
        operands = [self.shared_offsets.get(o, o) for o in re.findall(r"[-%$.\w]+", rest)]
        for operand in operands:
            declared = operand in self.registers or operand in self.parameters
            if not (declared or name == "bra" or _NUMBER.fullmatch(operand)):
                raise self._lacks(f"the operand {operand} of {opcode}")
        types = [_TYPES[part] for part in parts if part in _TYPES]
        return Instruction(guard, bool(negated), name, types, operands)

    def _lacks(self, what):
        return NotImplementedError(f"the kernel {self.name} needs {what}; add it to tests/ptx.py")

    def run(self, grid, block, shared_size, arguments, memory_at):
        """Run a launch. `arguments` has the bytes of each parameter.

        `memory_at(address, writing)` gives an array of the bytes from `address` to the end of its
        allocation, or raises IllegalAddress.
        """
        arguments = dict(zip(self.parameters, arguments, strict=True))
        total = math.prod(grid)
        batch = min(total, _BATCH // math.prod(block))
        threads = _Threads(self, grid, block, batch, shared_size, arguments, memory_at)
        with np.errstate(all="ignore"):
            for first in range(0, total, batch):
                threads.run(np.arange(first, min(first + batch, total)))


class _Threads:
    """Room for `batch` blocks at a time. An instruction acts on the threads in `active`."""

    def __init__(self, kernel, grid, block, batch, shared_size, arguments, memory_at):
        self.kernel, self.arguments, self.global_memory_at = kernel, arguments, memory_at
        self.grid, self.block_size = grid, math.prod(block)
        self.everyone = np.arange(batch * self.block_size)
        self.registers = {}
        indices = np.unravel_index(np.arange(self.block_size), block, order="F")
        for n, axis in enumerate("xyz"):
            self.register(f"%tid.{axis}")[:] = np.tile(indices[n], batch)
            self.register(f"%ntid.{axis}")[:] = block[n]
            self.register(f"%nctaid.{axis}")[:] = grid[n]
        self.shared_size = _round_up(kernel.shared_size + shared_size)
        self.shared = np.empty(batch * self.shared_size, "u1")
        self.shared_starts = (self.everyone // self.block_size * self.shared_size).astype("u8")

    def run(self, blocks):
        for axis, index in zip("xyz", np.unravel_index(blocks, self.grid, order="F"), strict=True):
            by_block = self.register(f"%ctaid.{axis}").reshape(-1, self.block_size)
            by_block[: len(blocks)] = index[:, None]
        self.shared.fill(0xFF)  # not zeros, which a GPU does not promise
        code, labels = self.kernel.code, self.kernel.labels
        positions = np.zeros(len(blocks) * self.block_size, "i4")
        while (at := int(positions.min())) < _FINISHED:
            if at >= _AT_BARRIER:  # and so is every thread that has not finished
                positions[positions < _FINISHED] -= _AT_BARRIER
                continue
            threads = np.flatnonzero(positions == at)
            # Up to a jump, or to a label, where other threads may be waiting.
            while True:
                instruction, at = code[at], at + 1
                anyone = self.activate(threads, instruction)
                if anyone and instruction.name not in _JUMPS:
                    self.execute(instruction)
                if instruction.name in _JUMPS or at in labels.values():
                    break
            positions[_as_slice(threads)] = at
            if instruction.name == "bra":
                positions[self.active] = labels[instruction.operands[0]]
            elif instruction.name == "bar.sync":
                positions[self.active] += _AT_BARRIER
            elif instruction.name == "ret":
                positions[self.active] = _FINISHED

    def activate(self, threads, instruction):
        """Select those of `threads` that pass the instruction's guard, and count them."""
        if instruction.guard:
            guard = self.register(instruction.guard)[_as_slice(threads)]
            threads = threads[guard != instruction.negated]
        self.active, self.active_count = _as_slice(threads), len(threads)
        return len(threads)

    def execute(self, instruction):
        name, operands, dtype = instruction.name, instruction.operands, instruction.types[-1]
        if name in _ARITHMETIC:
            values = [self.read(operand, dtype) for operand in operands[1:]]
            self.write(operands[0], _ARITHMETIC[name](*values))
        elif name in _ROUNDINGS:
            value = _ROUNDINGS[name](self.read(operands[1], dtype))
            self.write(operands[0], _convert(value, instruction.types[0]))
        elif name == "ld.param":
            target, parameter, offset = operands
            self.write(target, np.frombuffer(self.arguments[parameter], dtype, 1, int(offset)))
        elif name in _LOADS:
            *targets, base, offset = operands
            values = np.empty((len(targets), self.active_count), dtype)
            for chosen, memory, index in self.locate(name, base, offset, dtype, len(targets)):
                for n, value in enumerate(values):
                    value[chosen] = memory[n:][index]
            for target, value in zip(targets, values, strict=True):
                self.write(target, value)
        elif name in _STORES:
            base, offset, *sources = operands
            for chosen, memory, index in self.locate(name, base, offset, dtype, len(sources)):
                for n, source in enumerate(sources):
                    memory[n:][index] = self.read_each(source, dtype)[chosen]
        else:
            self.add_atomically(name, *operands, dtype)

    def add_atomically(self, name, target, base, offset, source, dtype):
        amounts, before = self.read_each(source, dtype), np.empty(self.active_count, dtype)
        for chosen, memory, index in self.locate(name, base, offset, dtype, 1):
            if self.kernel.mentions[target] == 1:  # nothing reads the result, so take the quick way
                np.add.at(memory, index, amounts[chosen])
                continue
            for thread, at in zip(np.arange(self.active_count)[chosen], index, strict=True):
                before[thread] = memory[at]
                memory[at] += amounts[thread]
        self.write(target, before)

    def locate(self, name, base, offset, dtype, length):
        """For each allocation: the active threads that use it, its elements, and their indices."""
        size = dtype.itemsize * length
        addresses = self.read_each(base, _TYPES["u64"]) + np.uint64(int(offset) % 2**64)
        if np.bitwise_or.reduce(addresses) % size:
            raise MisalignedAddress
        if "shared" in name:
            addresses &= 2**32 - 1
            if int(addresses.max()) + size > self.shared_size:
                raise IllegalAddress
            addresses += self.shared_starts[self.active]
            yield slice(None), self.shared.view(dtype), _elements(addresses, dtype)
            return
        left = self.everyone[: self.active_count]
        while True:
            start = int(addresses.min())
            memory = self.global_memory_at(start, name not in _LOADS)
            if not (room := len(memory) // size * size):
                raise IllegalAddress
            memory, inside = memory[:room].view(dtype), addresses < start + room
            if inside.all():
                yield _as_slice(left), memory, _elements(addresses - start, dtype)
                return
            yield left[inside], memory, _elements(addresses[inside] - start, dtype)
            left, addresses = left[~inside], addresses[~inside]

    def register(self, name):
        if name not in self.registers:
            self.registers[name] = np.zeros(len(self.everyone), self.kernel.registers[name])
        return self.registers[name]

    def read(self, operand, dtype):
        """A register's value in each active thread, or a constant as an array of one element."""
        if operand in self.kernel.registers:
            return _recast(self.register(operand)[self.active], dtype)
        is_float = operand.startswith(("0f", "0d"))  # given by its bits
        bits = int(operand[2:], 16) if is_float else int(operand, 0) % 2**64
        return _recast(np.array([bits], "u8"), dtype)

    def read_each(self, operand, dtype):
        return np.broadcast_to(self.read(operand, dtype), self.active_count)

    def write(self, name, value):
        register = self.register(name)
        register[self.active] = _recast(value, register.dtype)


def _recast(value, dtype):
    """The same bits in another type, cut or extended to its size. Signed values keep their sign."""
    if dtype.kind == "b":
        return value.astype(bool, copy=False)
    if value.itemsize != dtype.itemsize:
        bits = value.view(f"u{value.itemsize}") if value.dtype.kind == "f" else value
        value = bits.astype(f"u{dtype.itemsize}")
    return value.view(dtype)


def _convert(value, dtype):
    result = value.astype(dtype)
    if value.dtype.kind == "f" and dtype.kind != "f":  # a GPU saturates, where NumPy is undefined
        limits = np.iinfo(dtype)
        result[value <= limits.min], result[value >= limits.max] = limits.min, limits.max
        result[np.isnan(value)] = 0
    return result


def _elements(offsets, dtype):
    return (offsets // dtype.itemsize).view("i8")


def _as_slice(indices):
    """Ascending indices as a slice if they have no gaps, since NumPy then copies nothing."""
    if len(indices) and indices[-1] - indices[0] == len(indices) - 1:
        return slice(indices[0], indices[-1] + 1)
    return indices


def _round_up(size):
    return -(-size // 16) * 16  # the alignment of the widest access
