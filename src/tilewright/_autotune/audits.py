"""Under `tilewright check`, has each new key of a kernel or a function audited, once."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tilewright._autotune.call import Call
from tilewright._autotune.kernel import KernelDefinition, KernelTunable
from tilewright._autotune.scout import SCOUT
from tilewright._core.store.folder import entry_id
from tilewright._gpu.probe import capturing
from tilewright._torch.machinery import unobserved
from tilewright._triton.quiet import quiet_assembler
from tilewright._tuner.audit import audit
from tilewright._tuner.policy import resolve
from tilewright._tuner.tunable import Choice

if TYPE_CHECKING:  # which a program with only kernels need not import
    from tilewright._autotune.function.tunable import FunctionTunable

_functions: dict[tuple[str, str], Choice] = {}  # by their keys and configs


def audit_new_key(call: Call, definition: KernelDefinition, seen: set[tuple[Any, ...]]) -> None:
    """Check every config for a key that has not been `seen`, and put a right one in `.cache`."""
    keys, tuner = (call.key(), call.key_in_call_order()), call.tuner
    if keys[0] in seen or SCOUT.is_dry_run or capturing(call.where):
        return
    seen.add(keys[0])
    given = tuner.cache.get(keys[0]) or tuner.cache.get(keys[1])
    with unobserved(), call.on_its_gpu(), quiet_assembler():
        tunable, in_use = KernelTunable(call, definition), None
        if given:  # by fla's loader or an exported file, and perhaps not from the list
            tunable.space = replace(tunable.space, offered=[*tunable.space.offered, given])
            in_use = next(c for c, config in tunable.space.configs.items() if config == given)
        choice = audit(tunable, in_use)
    tuner.cache.update(dict.fromkeys(keys, tunable.space.config(choice.candidate)))
    if not given and len(tuner.configs) > 1:
        call.zero_what_is_asked()  # as Triton does on a key's first call


def audit_function(tunable: "FunctionTunable") -> Choice:
    if not tunable.may_search or capturing(tunable.where):
        return resolve(tunable)
    identity = entry_id(tunable.key), tunable.space.order_digest()
    if identity not in _functions or tunable.private_store:  # with no key, each call is new
        _functions[identity] = audit(tunable)
    return _functions[identity]
