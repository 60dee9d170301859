"""A kernel leaves marks in its PTX where it wants an instruction that Triton 3.6 cannot emit.

Each feature's `rewrite` edits the marked PTX on its way to the assembler.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

BODY = re.compile(r"\.entry [^{]*\{")


@gluon.constexpr_function
def _with_result(instructions: str) -> str:
    return f"{instructions} mov.b32 $0, 0;"


@gluon.jit
def emit(INSTRUCTIONS: gl.constexpr) -> None:
    gl.inline_asm_elementwise(_with_result(INSTRUCTIONS), "=r", [], gl.int32, False, 1)


class Instruction(NamedTuple):
    opcode: str  # which every form of it starts with
    form: re.Pattern[str]  # the one that can be rewritten


def replace_marked(ptx: str, name: str, instruction: Instruction, template: str) -> str:
    """The marks are `/* name begins */` and `/* name ends */`. `template` takes named groups."""

    def rewritten(marked: re.Match[str]) -> str:
        return replace_all(marked[0], instruction, template.format)

    return re.sub(rf"/\* {name} begins \*/.*?/\* {name} ends \*/", rewritten, ptx, flags=re.DOTALL)


def replace_all(ptx: str, instruction: Instruction, replacement: Callable[..., str]) -> str:
    """One that was left as it is would compile, and compute something else."""
    edited, count = instruction.form.subn(lambda found: replacement(**found.groupdict("")), ptx)
    if not count or count != ptx.count(instruction.opcode):
        raise RuntimeError(f"this Triton emits {instruction.opcode} in a new way")
    return edited


def at_entry(ptx: str, instructions: str, directives: str = "") -> str:
    """Every warp runs `instructions` first, before it is given a role."""

    def opened(header: Any) -> str:
        return f"{header[0][:-1]}{directives}\n{{\n{instructions}"

    return BODY.sub(opened, ptx, count=1)
