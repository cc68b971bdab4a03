"""Finds two known faults of ptxas in Hopper machine code. The PTX is right in both, so only the cubin shows them.

ptxas before 13.3 may overwrite a register that an asynchronous `HGMMA` is still reading, which gives a wrong result
(https://github.com/triton-lang/triton/issues/9433). ptxas 12.8 may compute an operand's descriptor from a uniform
register that nothing has set, which is an illegal access (https://github.com/triton-lang/triton/issues/11366).
"""

from __future__ import annotations

import re
from dataclasses import dataclass

_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+\s+)?([A-Z][\w.]*)\s*([^;]*?)\s*;")
_MOST_GROUPS = 8  # in flight; Triton leaves one


@dataclass(frozen=True)
class _Instruction:
    address: int
    conditional: bool
    opcode: tuple[str, ...]  # with its modifiers
    operands: tuple[str, ...]

    @property
    def destination(self) -> str:
        """The first operand, or the second after a predicate that is written too."""
        both = self.opcode[0] in ("SHFL", "ATOMG", "LOP3", "ULOP3", "R2UR", "ELECT") and re.match(
            r"U?P", self.operands[0]
        )
        return self.operands[1 if both else 0]

    @property
    def written(self) -> frozenset[str]:
        name, *modifiers = self.opcode
        if name in ("BRA", "BAR", "WARPSYNC"):
            return frozenset()
        if "128" in modifiers or (name, modifiers[-1:]) == ("LDSM", ["4"]) or (name == "HMMA" and "F32" in modifiers):
            return _registers(self.destination, 4)
        wide = {"64", "WIDE"} & set(modifiers) or name in ("CS2R", "HMMA") or (name == "LDSM" and "2" in modifiers)
        return _registers(self.destination, 2 if wide else 1)


def _registers(operand: str, count: int) -> frozenset[str]:
    match = re.match(r"(U?R)(\d+)", operand)
    return frozenset(f"{match[1]}{int(match[2]) + index}" for index in range(count)) if match else frozenset()


def find_hazard(sass: str) -> str:
    """The first such fault in one kernel's listing from `cuobjdump -sass`, or an empty string."""
    if "HGMMA" not in sass:
        return ""
    code = [
        _Instruction(int(address, 16), bool(guard), tuple(opcode.split(".")), tuple(operands.split(", ")))
        for address, guard, opcode, operands in _LINE.findall(sass)
    ]
    return _unset_register(code) or _overwritten_operand(code)


def _unset_register(code: list[_Instruction]) -> str:
    """Descriptors come from uniform additions. A byte permutation may rightly read what it then throws away."""
    defined: set[str] = set()
    for each in code:
        unset = set(re.findall(r"\bUR\d+", " ".join(each.operands[1:]))) - defined
        if unset and each.opcode[0] == "UIADD3":
            return f"{each.opcode[0]} at {each.address:#x} reads {min(unset)}, which nothing has set"
        defined |= each.written
    return ""


def _overwritten_operand(code: list[_Instruction]) -> str:
    """Follows every path, with the operand registers of each committed group in flight and then of the open one."""
    places = {each.address: index for index, each in enumerate(code)}
    pending: list[tuple[int, tuple[frozenset[str], ...]]] = [(0, (frozenset(),))]
    seen = set()
    while pending:
        index, groups = state = pending.pop()
        if state in seen or index == len(code):
            continue
        seen.add(state)
        each = code[index]
        if each.opcode[0] == "HGMMA":
            groups = (*groups[:-1], groups[-1] | _registers(each.operands[1], 4))
            if "gsb0" in each.operands:
                groups = (*groups[-_MOST_GROUPS:], frozenset())
        elif each.opcode[:2] == ("WARPGROUP", "DEPBAR"):
            groups = groups[-1 - int(each.operands[1], 16) :]
        elif busy := each.written & frozenset().union(*groups):
            return f"{each.opcode[0]} at {each.address:#x} overwrites {min(busy)}, which HGMMA may still be reading"
        if each.opcode[0] == "BRA":
            pending.append((places[int(each.operands[-1], 16)], groups))
        if each.opcode[0] not in ("BRA", "EXIT", "RET") or each.conditional or len(each.operands) > 1:
            pending.append((index + 1, groups))
    return ""
