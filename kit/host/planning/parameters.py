"""A notebook's parameters: their types, from its own cell, and values as people type them."""

from __future__ import annotations

import ast
import json
import math
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cache
from typing import Annotated, Any

from pydantic import BeforeValidator, FiniteFloat, TypeAdapter

from kit.errors import InputError, unknown_name

MAX_VALUE_CHARACTERS = 100_000
MAX_NESTING = 20

_MINIMUMS = dict.fromkeys(["steps", "batch_size", "ranks", "nodes", "layers"], 1)
_MINIMUMS |= dict.fromkeys(["seed", "loader_workers"], 0)
_NONE = type(None)
# In the order in which a text is tried as each type of a union.
_KINDS: dict[type, str] = {
    _NONE: "none",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a JSON list",
    dict: "a JSON object",
    str: "text",
}
_ANNOTATIONS = {kind.__name__: kind for kind in _KINDS} | {"tuple": list, "sequence": list}
_BAD_LITERAL = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


@dataclass(frozen=True)
class Parameter:
    """With neither `kinds` nor `choices`, the notebook does not say what it takes."""

    name: str
    default: Any = None
    kinds: frozenset[type] = frozenset()
    choices: tuple[Any, ...] = ()
    computed: bool = False  # the default is an expression, which only the kernel can evaluate
    minimum: float = -math.inf

    def parse(self, text: str) -> Any:
        """The value that `-p NAME=text` means."""
        if len(text) > MAX_VALUE_CHARACTERS:
            raise InputError(f"{self.name} is over {MAX_VALUE_CHARACTERS:,} characters long.")
        if not self.kinds and not self.choices:
            return self.check(_guess(text))
        for spell in (str, str.lower):
            for choice in self.choices:
                if spell(str(choice)) == spell(text.strip()):
                    return self.check(choice)
        for kind in (kind for kind in _KINDS if kind in self.kinds):
            with suppress(*_BAD_LITERAL):
                return self.check(_convert(text, kind))
        raise self._refusal(text)

    def check(self, value: Any) -> Any:
        """A value that already has a type, such as one from the catalog."""
        if type(value) is int and float in self.kinds and int not in self.kinds:
            value = float(value)
        chosen = any(type(value) is type(choice) and value == choice for choice in self.choices)
        if (self.kinds or self.choices) and not chosen and type(value) not in self.kinds:
            raise self._refusal(value)
        if type(value) in (int, float) and value < self.minimum:
            raise InputError(f"{self.name} must be at least {self.minimum}, not {value}.")
        return value

    def _refusal(self, value: Any) -> InputError:
        if self.choices:
            return unknown_name(self.name, str(value), map(str, self.choices))
        wanted = " or ".join(_KINDS[kind] for kind in reversed(_KINDS) if kind in self.kinds)
        remedy = f"If it may have a fraction, write `{self.name}: float` in the notebook."
        is_fraction = self.kinds == {int} and re.fullmatch(r"-?\d*\.\d+|\d+e-\d+", str(value))
        return InputError(f"{self.name} takes {wanted}, not {value!r}.", remedy * bool(is_fraction))


def split_assignments(assignments: Iterable[str]) -> dict[str, str]:
    """`NAME=VALUE` texts by name. The last of a name counts."""
    typed = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        if not equals or not name.strip():
            raise InputError(f"-p takes NAME=VALUE, not {assignment!r}.", "Example: -p steps=20")
        # A value read from a file with Windows line ends brings its carriage return along.
        typed[name.strip().replace("-", "_")] = text.removesuffix("\r")
    return typed


def declared_parameters(source: str, is_kits: bool = True) -> dict[str, Parameter]:
    """What a `parameters` cell assigns. Raises SyntaxError.

    Only in the kit's own notebooks does a name say what it means: a user's `steps` may be -1.
    """
    tree = _parse_cell(source)
    found: dict[str, Parameter] = {}
    for statement in tree.body:
        if isinstance(statement, ast.AnnAssign):
            pairs = _assigned(statement.target, statement.value)
            found |= {name: _declare(name, value, statement.annotation) for name, value in pairs}
        elif isinstance(statement, ast.Assign):
            pairs = [
                pair for target in statement.targets for pair in _assigned(target, statement.value)
            ]
            found |= {name: _declare(name, value, None) for name, value in pairs}
    for name in found.keys() & _MINIMUMS.keys() if is_kits else ():
        found[name] = replace(found[name], minimum=_MINIMUMS[name])
    return found


def _parse_cell(source: str) -> ast.Module:
    with suppress(SyntaxError):
        return ast.parse(source)
    # Slow to import, and needed only for magics and shell commands, as in `files = !ls`.
    from IPython.core.inputtransformer2 import TransformerManager

    body = re.sub(r"\A(\s*)%%.*", r"\1", source)  # as one string, a cell magic's body would hide
    return ast.parse(TransformerManager().transform_cell(body))


def _assigned(target: ast.expr, value: ast.expr | None) -> list[tuple[str, ast.expr | None]]:
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        pairs = zip(target.elts, value.elts, strict=False)
        return [found for pair in pairs for found in _assigned(*pair)]
    return [(target.id, value)] if isinstance(target, ast.Name) else []


def _declare(name: str, value: ast.expr | None, annotation: ast.expr | None) -> Parameter:
    try:
        default, computed = _plain(ast.literal_eval(value or "?")), False
    except _BAD_LITERAL:
        default, computed = None, True
    options = _options(annotation) if annotation else []
    kinds = {option for option in options if isinstance(option, type)}
    choices = tuple(option for option in options if not isinstance(option, type))
    if not choices and kinds <= {_NONE}:
        kinds = set() if default is None else kinds | {type(default)}
    elif default is None and not computed:
        kinds.add(_NONE)
    return Parameter(name, default, frozenset(kinds), choices, computed)


def _options(annotation: ast.expr) -> list[Any]:
    """The types and literal values that an annotation allows, as far as they are plain ones."""
    match annotation:
        case ast.Constant(value=None):
            return [_NONE]
        case ast.Constant(value=str(quoted)):
            with suppress(SyntaxError):
                return _options(ast.parse(quoted, mode="eval").body)
        case ast.BinOp(left=left, right=right):
            return _options(left) + _options(right)
        case ast.Name(id=name) | ast.Attribute(attr=name) if name.lower() in _ANNOTATIONS:
            return [_ANNOTATIONS[name.lower()]]
        case ast.Subscript(value=ast.Name(id=name) | ast.Attribute(attr=name) as base, slice=inner):
            items = inner.elts if isinstance(inner, ast.Tuple) else [inner]
            if name == "Literal":
                with suppress(*_BAD_LITERAL):
                    return [ast.literal_eval(item) for item in items]
            if name in ("Optional", "Union"):
                options = [option for item in items for option in _options(item)]
                return [*options, _NONE] if name == "Optional" else options
            return _options(base)
    return []


def _convert(text: str, kind: type) -> Any:
    return text if kind is str else _reader(kind).validate_python(text.strip())


@cache
def _reader(kind: type) -> TypeAdapter[Any]:
    """Patterns keep pydantic from taking 1.000 for 1, 0-1 for -1, or the text y for true."""
    types: dict[type, Any] = {
        _NONE: Annotated[None, _spelt("none|null", lambda _: None)],
        int: Annotated[int, _spelt(r"[+-]?\d+(_\d+)*|\d+e\d\d?", Decimal)],
        float: FiniteFloat,
        bool: Annotated[bool, _spelt(r"[01]|\w\w+", str)],
        list: Annotated[list[Any], BeforeValidator(_literal)],
        dict: Annotated[dict[str, Any], BeforeValidator(_literal)],
    }
    return TypeAdapter(types[kind])


def _spelt(pattern: str, convert: Callable[[str], Any]) -> BeforeValidator:
    def read(text: str) -> Any:
        if not re.fullmatch(pattern, text, re.IGNORECASE):
            raise ValueError(text)
        return convert(text)

    return BeforeValidator(read)


def _literal(text: str) -> Any:
    try:
        return _plain(json.loads(text))
    except ValueError:
        return _plain(ast.literal_eval(text))


def _guess(text: str) -> Any:
    """With no type to go by, convert only what reads back as typed: 3, but not 2.10 or 007."""
    for kind in _KINDS:
        with suppress(*_BAD_LITERAL):
            value = _convert(text, kind)
            if kind in (list, dict) or str(value).lower() == text.lower():
                return value
    return text


def _plain(value: Any, depth: int = 0) -> Any:
    """The value as JSON holds it. Raises ValueError for one that JSON cannot hold."""
    if depth > MAX_NESTING:
        raise ValueError("nested too deeply")
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise ValueError(value)
