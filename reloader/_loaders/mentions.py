"""The names and constants that stand in a class's methods."""

import dis
import inspect
import types

from reloader._caching import cached


@cached
def constants_in_constructor(cls: type) -> frozenset[object]:
    """The numbers and strings that are written out in the constructors of `cls`."""
    definitions = _definitions(cls, "__init__")
    found = [constant for code in definitions for constant in code.co_consts]
    # Integers below 256 are operands of an instruction, and not in `co_consts`.
    instructions = [instruction for code in definitions for instruction in dis.get_instructions(code)]
    found += [instruction.argval for instruction in instructions if instruction.opname == "LOAD_SMALL_INT"]
    found += [key for constant in found if type(constant) is tuple for key in constant if type(key) is str]
    return frozenset(constant for constant in found if type(constant) in (int, float, str))


def names_in_constructor(cls: type) -> frozenset[str]:
    return names_in(cls, "__init__") | names_in(cls, "__post_init__")


@cached
def parameter_names(cls: type) -> frozenset[str]:
    return frozenset(name for code in _definitions(cls, "__init__") for name in _arguments(code))


def _arguments(code: types.CodeType) -> tuple[str, ...]:
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


@cached
def names_in(cls: type, method: str) -> frozenset[str]:
    """The names that a method of `cls` mentions, and those that the methods it names mention in turn."""
    names: set[str] = set()
    pending = _definitions(cls, method)
    while pending:
        code = pending.pop()
        pending += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
        for name in {*code.co_names, *code.co_varnames} - names:
            names.add(name)
            pending += _definitions(cls, name)
    return frozenset(names)


def _definitions(cls: type, name: str) -> list[types.CodeType]:
    """The code of every method called `name` in `cls` and its bases, torch's own aside."""
    members = [vars(base).get(name) for base in cls.__mro__ if not base.__module__.startswith("torch.utils.data")]
    functions = [inspect.unwrap(member) for member in members if inspect.isfunction(member)]
    return [function.__code__ for function in functions if inspect.isfunction(function)]
