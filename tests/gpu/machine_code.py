"""Reads what a compiled kernel costs off its machine code."""

import re
from typing import NamedTuple

from benchmarks.absent_gpu import dump


class Costs(NamedTuple):
    registers: int
    spilled: int
    """Bytes of stack for each thread."""
    float64: int
    """Instructions, conversions included."""
    float64_in_loop: int
    """Those in the innermost loop around the most loads in flight, if there is one."""
    in_flight: tuple[int, ...]
    """The bytes of each load that a thread has in flight, at their peak."""


def costs_of(kernel):
    return _amd(kernel.asm["amdgcn"]) if "amdgcn" in kernel.asm else _nvidia(kernel.asm["cubin"])


def _nvidia(cubin):
    text = dump(cubin, "-res-usage", "-sass")
    code = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", text)

    # A load is in flight until something reads a register that it fills. The arrays' loads are
    # told from the coefficients' by their masks.
    pending, flights, loops = [], [], []
    for at, line in enumerate(code):
        if load := re.match(r"@!?P\d LDG(\S*) R(\d+)", line):
            bits = re.search(r"16|64|128", load[1])
            size, first = int(bits[0]) // 8 if bits else 4, int(load[2])
            pending.append((size, {f"R{first + n}" for n in range(-(-size // 4))}))
        elif (jump := re.search(r"BRA .*0x([0-9a-f]+)", line)) and int(jump[1], 16) // 16 < at:
            loops.append(range(int(jump[1], 16) // 16, at))
            pending = []
        else:
            used = set(re.findall(r"\bR\d+", line))
            pending = [load for load in pending if not load[1] & used]
        flights.append(tuple(size for size, _ in pending))
    registers = int(re.search(r"REG:(\d+)", text)[1])
    spilled = sum(map(int, re.findall(r"(?:STACK|LOCAL):(\d+)", text)))
    wide = [bool(re.search(r"\bD(ADD|MUL|FMA|SETP|MNMX)|F64|64H", line)) for line in code]
    return _costs(registers, spilled, wide, flights, loops)


def _amd(text):
    code = [line.split(";")[0].strip() for line in text.splitlines()]
    labels = {line[:-1]: at for at, line in enumerate(code) if line.endswith(":")}

    # Loads return in order, and a wait says how many may still be out.
    # In a writing kernel, the coefficients' loads cannot be told apart, and count too.
    pending, flights, loops = [], [], []
    for at, line in enumerate(code):
        if load := re.match(r"(?:global|buffer)_load_(?:dword(?:x(\d))?|(\w+))", line):
            pending.append(2 if load[2] else 4 * int(load[1] or 1))
        elif wait := re.search(r"vmcnt\((\d+)\)", line):
            pending = pending[max(0, len(pending) - int(wait[1])) :]
        elif (jump := re.match(r"s_c?branch\w* (\S+)", line)) and labels[jump[1]] < at:
            loops.append(range(labels[jump[1]], at))
            pending = []
        flights.append(tuple(pending))
    if "Loop Header" in text:  # A summing kernel, whose coefficients are loaded before its loop.
        flights = [f if any(at in loop for loop in loops) else () for at, f in enumerate(flights)]
    registers = int(re.search(r"\.vgpr_count:\s*(\d+)", text)[1])
    spilled = 4 * int(re.search(r"\.vgpr_spill_count:\s*(\d+)", text)[1])
    wide = [bool(re.match(r"v_\w*f64", line)) for line in code]
    return _costs(registers, spilled, wide, flights, loops)


def _costs(registers, spilled, wide, flights, loops):
    peak = max(range(len(flights)), key=lambda at: sum(flights[at]))
    loop = min((loop for loop in loops if peak in loop), key=len, default=())
    return Costs(registers, spilled, sum(wide), sum(wide[at] for at in loop), flights[peak])
