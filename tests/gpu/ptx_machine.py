"""Runs a compiled kernel's PTX on the CPU, with NumPy arrays of [programs, threads] as registers.

Triton's interpreter runs a kernel's source, and so misses whatever the compiler does to it. This
runs what the compiler made. It also refuses any access that is misaligned or outside the kernel's
tensors. Threads go in lockstep, so it cannot show a race.
"""

import ctypes
import re
from functools import cache
from typing import NamedTuple

import numpy as np

from tests.gpu.ptx_arithmetic import TYPES, compute

WARP, PROGRAMS_AT_ONCE = 32, 64
_TOGETHER = {"bar", "shfl", "redux", "ldmatrix", "stmatrix"}


class Instruction(NamedTuple):
    guard: str | None
    name: str
    modifiers: list[str]
    operands: list[str]


@cache
def blocks_of(ptx):
    """(the basic blocks in order, the place of each label among them)."""
    body = ptx[ptx.index("{", ptx.index(".entry")) + 1 :].partition("\n}")[0]
    body = re.sub(r"//.*|\.loc\s.*|\$L__(tmp|func_\w+?)\d+:", "", body)
    blocks, labels = [[]], {}
    for label, guard, opcode, operands in re.findall(
        r"(\$\w+):|(?:@(!?\S+)\s+)?([.\w][.:\w]*)\s*([^;]*);", body
    ):
        name, *modifiers = opcode.split(".")
        if name:
            operands = re.findall(r"\{.*?\}|\[.*?\]|[^,]+", re.sub(r"\s", "", operands))
            blocks[-1].append(Instruction(guard or None, name, modifiers, operands))
        if label or name in ("bra", "ret"):
            blocks.append([])
            labels[label] = len(blocks) - 1
    return blocks, labels


def run(ptx, programs, threads, shared_bytes, parameters, tensors):
    """`parameters` are the kernel's own, each as a Python integer or float."""
    memory = [
        (start, np.frombuffer((ctypes.c_byte * size).from_address(start), np.uint8))
        for start, size in {(tensor.data_ptr(), tensor.nbytes) for tensor in tensors}
        if size
    ]
    for first in range(0, programs, PROGRAMS_AT_ONCE):
        batch = np.arange(first, min(first + PROGRAMS_AT_ONCE, programs), dtype=np.uint32)
        with np.errstate(all="ignore"):
            Machine(batch, programs, threads, shared_bytes, parameters, memory).run(ptx)


def _literal(operand):
    """Its bits. A register that nothing has written is all ones, which is NaN."""
    return -1 if operand[0] == "%" else int(re.sub("^0[fd]", "0x", operand).rstrip("U"), 0)


class Machine:
    """Some of a launch's programs. A method that is named after an instruction carries it out."""

    def __init__(self, batch, programs, threads, shared_bytes, parameters, memory):
        self.shape, self.parameters, self.memory = (len(batch), threads), parameters, memory
        self.shared = np.full((len(batch), shared_bytes), 255, np.uint8)  # NaN, if read too soon.
        self.program, self.thread = np.indices(self.shape, np.uint32)
        self.registers = {
            "%tid.x": self.thread,
            "%laneid": self.thread % WARP,
            "%ctaid.x": batch[self.program],
            "%nctaid.x": np.full(self.shape, programs, np.uint32),
            "global_smem": np.zeros(self.shape, np.uint32),
        }

    def run(self, ptx):
        blocks, labels = blocks_of(ptx)
        end, places = len(blocks), np.zeros(self.shape, int)
        while (places < end).any():
            for place in np.unique(places[places < end]):
                active = places == place
                if any(instruction.name in _TOGETHER for instruction in blocks[place]):
                    active &= (active | (places == end)).all(1, keepdims=True)
                if active.any():
                    break
            assert active.any(), "a program's threads wait at different barriers"
            places[active], everyone = place + 1, active.all()
            for guard, name, modifiers, operands in blocks[place]:
                self.mask = active & self.read(guard, "pred") if guard else active
                self.unmasked = everyone and not guard
                if name in ("bra", "ret"):
                    places[self.mask] = labels[operands[0]] if operands else end
                else:
                    getattr(self, f"_{name}", self._arithmetic)(name, modifiers, *operands)

    def read(self, operand, kind):
        dtype = TYPES[kind]
        if operand[0] == "!":
            return ~self.read(operand[1:], kind)
        if operand[0] == "{":
            pieces = operand[1:-1].split(",")
            pieces = [self.read(piece, f"b{8 * dtype.itemsize // len(pieces)}") for piece in pieces]
            return np.stack(pieces, -1).view(dtype)[..., 0]
        if (bits := self.registers.get(operand)) is None:
            bits = np.full(self.shape, _literal(operand) % 2**64, np.uint64)
        if kind == "pred":
            return bits != 0
        return bits.astype(f"u{dtype.itemsize}", copy=False).view(dtype)

    def write(self, operand, values):
        if operand[0] == "{":
            names = operand[1:-1].split(",")
            pieces = values[..., None].copy().view(f"u{values.itemsize // len(names)}")
            for at, name in enumerate(names):
                self.write(name, pieces[..., at])
            return
        bits = values.view(f"u{values.itemsize}")
        if not self.unmasked and operand in self.registers:
            bits = np.where(self.mask, bits, self.registers[operand])
        self.registers[operand] = bits

    def _arithmetic(self, name, modifiers, target, *sources):
        kinds = [modifiers[-1]] * len(sources)
        if name == "selp":
            kinds[2] = "pred"
        elif name == "mad" and modifiers[0] == "wide":
            kinds[2] = f"{kinds[0][0]}{2 * int(kinds[0][1:])}"
        values = list(map(self.read, sources, kinds))
        if name == "setp" and "|" in target:
            halves = [value[..., None].copy().view(TYPES[kinds[0][:-2]]) for value in values]
            results = compute(name, modifiers, halves)
            for at, half in enumerate(target.split("|")):
                self.write(half, results[..., at])
        else:
            self.write(target, compute(name, modifiers, values))

    def _address(self, operand, kind):
        base, _, offset = operand[1:-1].partition("+")
        return self.read(base, kind) + int(offset or 0)

    def _cells(self, space, operand, size):
        """For each array that is reached: (its cells, the threads that reach it, their places)."""
        address = self._address(operand, "s32" if space == "shared" else "s64")
        assert not (address[self.mask] % size).any(), f"a misaligned access of {size} bytes"
        arrays, missing = self.memory, self.mask
        if space == "shared":
            limit = self.shared.shape[1]
            address = np.where(
                (address >= 0) & (address + size <= limit), address + self.program * limit, -1
            )
            arrays = [(0, self.shared.reshape(-1))]
        for start, array in arrays:
            here = missing & (address >= start) & (address + size <= start + len(array))
            if here.any():
                cells = np.ndarray(len(array) - size + 1, f"V{size}", array, strides=1)
                yield cells, here, address[here] - start
                missing = missing & ~here
        assert not missing.any(), f"an access outside the kernel's {space} memory"

    def _load(self, space, operand, dtype, count):
        loaded = np.zeros(self.shape, f"V{dtype.itemsize * count}")
        for cells, here, places in self._cells(space, operand, loaded.itemsize):
            loaded[here] = cells[places]
        return loaded[..., None].view(dtype)

    def _ld(self, name, modifiers, targets, address):
        if modifiers[0] == "param":
            value = self.parameters[int(address[1:-1].rpartition("_")[2])]
            bits = np.full(self.shape, value, float if type(value) is float else np.int64)
            return self.write(targets, bits.view("u8").astype(f"u{TYPES[modifiers[-1]].itemsize}"))
        names = targets.strip("{}").split(",")
        loaded = self._load(modifiers[0], address, TYPES[modifiers[-1]], len(names))
        for at, target in enumerate(names):
            self.write(target, loaded[..., at])

    def _st(self, name, modifiers, address, sources):
        pieces = [self.read(source, modifiers[-1]) for source in sources.strip("{}").split(",")]
        values = np.stack(pieces, -1).view(f"V{pieces[0].itemsize * len(pieces)}")[..., 0]
        for cells, here, places in self._cells(modifiers[0], address, values.itemsize):
            cells[places] = values[here]

    def _atom(self, name, modifiers, *operands):
        assert modifiers[-2:] == ["add", "u64"], modifiers
        for cells, here, places in self._cells("global", operands[-2], 8):
            np.add.at(cells.view("u8"), places, self.read(operands[-1], "u64")[here])

    _red = _atom

    def _from_lanes(self, values, lanes):
        return values[self.program, self.thread - self.thread % WARP + lanes % WARP]

    def _shfl(self, name, modifiers, target, source, lane, clamp, members):
        assert clamp == "31"
        lanes = self.read(lane, "b32") ^ {"bfly": self.thread, "idx": 0}[modifiers[1]]
        self.write(target, self._from_lanes(self.read(source, "b32"), lanes))

    def _redux(self, name, modifiers, target, source, members):
        assert (self.read(members, "s32") == -1).all()
        values = self.read(source, modifiers[-1])
        for distance in (1, 2, 4, 8, 16):
            others = self._from_lanes(values, self.thread ^ distance)
            values = compute(modifiers[1], modifiers, (values, others))
        self.write(target, values)

    def _matrix_cells(self, modifiers, address, matrix):
        """Shared memory in 16-bit cells, and the two of an 8 by 8 matrix that each thread holds."""
        rows, lane = self._address(address, "s32") // 2, self.thread % WARP
        cells = self.shared.view(np.uint16)
        pairs = [(lane // 4, lane % 4 * 2 + half) for half in range(2)]
        pairs = [pair[::-1] for pair in pairs] if "trans" in modifiers else pairs
        places = [self._from_lanes(rows, 8 * matrix + row) + column for row, column in pairs]
        return cells, (self.program[..., None], np.stack(places, -1))

    def _ldmatrix(self, name, modifiers, targets, address):
        for matrix, target in enumerate(targets[1:-1].split(",")):
            cells, (program, places) = self._matrix_cells(modifiers, address, matrix)
            loaded = cells[program, np.where(self.mask[..., None], places, 0)]
            self.write(target, loaded.view(np.uint32)[..., 0])

    def _stmatrix(self, name, modifiers, address, sources):
        for matrix, source in enumerate(sources[1:-1].split(",")):
            cells, (program, places) = self._matrix_cells(modifiers, address, matrix)
            values = self.read(source, "b32")[self.mask][:, None].view(np.uint16)
            cells[program[self.mask], places[self.mask]] = values

    def _bar(self, *_):
        pass
