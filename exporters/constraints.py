"""Size constraints: conditions on the input shapes, outside which a captured graph is wrong.

A constraint is an integer expression in Python syntax, such as `shape['tokens'][1] <= 100`. It is
stored as text and interpreted here, never passed to `eval`, so the same constraint can be checked
on tensors, traced by torch.export, and compiled to ONNX nodes.
"""

import ast
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from exporters.errors import InputError

SizeConstraints = tuple[str, ...]
Shapes = Mapping[str, Sequence[int]]
"""The shape of each input, by name."""

# The keys are class names of the `ast` module, and the two functions that a constraint may call.
OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mult": operator.mul,
    "FloorDiv": operator.floordiv,
    "Mod": operator.mod,
    "Eq": operator.eq,
    "NotEq": operator.ne,
    "Lt": operator.lt,
    "LtE": operator.le,
    "Gt": operator.gt,
    "GtE": operator.ge,
    "BitAnd": operator.and_,
    "BitOr": operator.or_,
    "min": torch.sym_min,
    "max": torch.sym_max,
}


def format_size(input_name: str, axis: int) -> str:
    """Return the expression for the size of an input's axis."""
    return f"shape[{input_name!r}][{axis}]"


def interpret_constraint(
    constraint: str, get_size: Callable[[str, int], Any], apply: Callable[[str, Any, Any], Any]
) -> Any:
    """Compute `constraint` from `get_size(input_name, axis)` and `apply(operator_name, a, b)`."""

    def visit(node: ast.expr) -> Any:
        match node:
            case ast.Constant(int(value)):
                return value
            case ast.UnaryOp(ast.USub(), ast.Constant(int(value))):
                return -value
            case ast.Subscript(ast.Subscript(_, ast.Constant(str(name))), ast.Constant(int(axis))):
                return get_size(name, axis)
            case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]) if type(op).__name__ in OPERATORS:
                return apply(type(op).__name__, visit(a), visit(b))
            case ast.Call(ast.Name("min" | "max" as name), [a, b]):
                return apply(name, visit(a), visit(b))
        raise InputError(f"invalid size constraint {constraint!r}")

    return visit(_parse_constraint(constraint))


def evaluate_constraint(constraint: str, shapes: Shapes) -> Any:
    """Return a `bool`, or a `torch.SymBool` if `shapes` holds symbolic sizes."""
    return interpret_constraint(
        constraint, lambda name, axis: shapes[name][axis], lambda op, a, b: OPERATORS[op](a, b)
    )


def list_constrained_axes(constraint: str) -> list[tuple[str, int]]:
    """Return the input name and the axis of each size that `constraint` reads."""
    axes: list[tuple[str, int]] = []
    interpret_constraint(constraint, lambda *axis: axes.append(axis), lambda *_: None)
    return axes


def get_shapes(inputs: Mapping[str, Tensor], batch_size: int | None = None) -> Shapes:
    """Return the shapes of `inputs`, with `batch_size` on axis 0 if it is given."""
    return {name: (batch_size or x.shape[0], *x.shape[1:]) for name, x in inputs.items()}


def find_violation(constraints: Iterable[str], shapes: Shapes) -> str | None:
    """Return the first constraint that `shapes` violates, or `None`."""
    return next((c for c in constraints if not evaluate_constraint(c, shapes)), None)


def require_constraints(constraints: Iterable[str], shapes: Shapes) -> None:
    """Raise `InputError` if `shapes` violates one of `constraints`."""
    if violated := find_violation(constraints, shapes):
        axes = dict.fromkeys(list_constrained_axes(violated))
        sizes = ", ".join(f"axis {axis} of {name} is {shapes[name][axis]}" for name, axis in axes)
        raise InputError(
            f"the captured graph equals the model only where {violated}, but {sizes}; "
            "pad or crop the inputs to that range"
        )


@cache
def _parse_constraint(constraint: str) -> ast.expr:
    return ast.parse(constraint, mode="eval").body
