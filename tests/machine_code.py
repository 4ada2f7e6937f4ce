"""A Hopper matmul reads its operand's registers while later code runs, and Triton may let that write them.

The error is small and comes and goes, so the machine code is searched for it.
"""

import re
import subprocess
import tempfile
from pathlib import Path

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+\s+)?([\w.]+)([^;]*);")
_WIDTHS = ((r"\.128|LDSM.*\.4|^HMMA", 4), (r"\.64|\.WIDE|LDSM.*\.2|^CS2R", 2), ("", 1))


def sass_of(built):
    import triton

    with tempfile.NamedTemporaryFile() as binary:
        Path(binary.name).write_bytes(built.kernel)
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", binary.name], text=True)


def written(opcode, operands):
    if not (first := re.match(r"\s*(?:P\w+, )?R(\d+)", operands)) or opcode.startswith(
        ("ST", "RED", "HGMMA")
    ):
        return set()
    count = next(count for pattern, count in _WIDTHS if re.search(pattern, opcode))
    return {int(first[1]) + i for i in range(count)}


def overwrites_an_operand(sass):
    """On any path. Its state is the registers that each unfinished group of matmuls reads."""
    code = [(int(address, 16), *rest) for address, *rest in _INSTRUCTION.findall(sass)]
    position = {address: i for i, (address, *_) in enumerate(code)}
    waiting, seen = [(0, (frozenset(),))], set()
    while waiting:
        i, groups = state = waiting.pop()
        if state in seen or i == len(code):
            continue
        seen.add(state)
        _, condition, opcode, operands = code[i]
        if any(group & written(opcode, operands) for group in groups):
            return True
        if opcode.startswith("HGMMA"):
            left = re.match(r"\s*R\d+, R(\d+)", operands)
            read = groups[-1].union(range(int(left[1]), int(left[1]) + 4) if left else ())
            groups = (*groups[:-1], read, *[frozenset()] * ("gsb0" in operands))[-16:]
        elif opcode.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(operands.split(",")[1], 16) :]
        if opcode.startswith("BRA"):
            waiting.append((position[int(operands.split()[-1], 16)], groups))
        if condition or "," in operands or not opcode.startswith(("BRA", "EXIT")):
            waiting.append((i + 1, groups))
    return False
