"""The FLOPs of x86 instructions, read from the files that they were run from."""

import re
from collections import Counter
from functools import cache
from typing import Any

import iced_x86
from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from torchflops.names import Precision

_VECTOR = re.compile(r"V?(?:(FN?M(?:ADD|SUB)+\d*|DP)|H?ADD|H?SUB|ADDSUB|MUL|DIV|SQRT)([PS])([SD])$")
_X87 = re.compile(r"FI?(ADD|SUBR?|MUL|DIVR?|SQRT)P?$")
_MNEMONICS = {number: name for name, number in vars(iced_x86.Mnemonic).items() if name.isupper()}
_LONGEST = 15


def flops_in(file: str, executed: Counter[int]) -> Counter[Precision] | None:
    """From how often each address ran. None if the file is gone or is no x86-64 program."""
    try:
        with open(file, "rb") as stream:
            elf = ELFFile(stream)
            segments = [(each["p_vaddr"], each.data()) for each in elf.iter_segments("PT_LOAD") if each["p_flags"] & 1]
    except (OSError, ELFError):
        return None
    flops = Counter[Precision]()
    for start, code in segments:
        for address, times in executed.items():
            if 0 <= (at := address - start) < len(code):
                instruction = iced_x86.Decoder(64, code[at : at + _LONGEST]).decode()
                if arithmetic := _arithmetic(instruction.mnemonic, instruction.op0_register):
                    flops[arithmetic[0]] += times * arithmetic[1]
    return flops if elf.elfclass == 64 else None


@cache
def _arithmetic(mnemonic: int, result: Any) -> tuple[Precision, int] | None:
    """Additions, multiplications, divisions and square roots count; comparisons and conversions do not."""
    if not (found := _VECTOR.match(_MNEMONICS[mnemonic])):
        return ("fp64", 1) if _X87.match(_MNEMONICS[mnemonic]) else None
    lanes = iced_x86.RegisterExt.size(result) // (8 if found[3] == "D" else 4) if found[2] == "P" else 1
    return "fp64" if found[3] == "D" else "fp32", lanes * (2 if found[1] else 1)
