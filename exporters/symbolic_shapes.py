"""Translate the guards that torch.export records on symbolic sizes into size constraints.

A guard is recorded whenever traced code reads the truth value of a size expression: in a Python
branch of the model, in an operator's shape function, or in a decomposition for ONNX. Neither
torch.onnx nor a recapture of the graph enforces them.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import reduce
from pathlib import Path
from traceback import FrameSummary
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import ShapeEnv, ShapeGuard
from torch.utils._sympy import functions

from exporters.constraints import SizeConstraints, format_size, list_constrained_axes
from exporters.signature import DynamicAxes

TORCH_DIRECTORY = Path(torch.__file__).parent
MIN_DYNAMIC_SIZE = 2
"""torch.export assumes this of every dynamic size, and records no guard for it."""
MAX_SIZE = 2**31 - 1
"""Bounds from this value upwards only protect index arithmetic, and are ignored."""
# These shape functions choose strides, or validate operands that ONNX operators validate too.
# Their guards do not select what the graph computes.
NEUTRAL_PACKAGES = ("_prims_common", "_prims")
NEUTRAL_FUNCTIONS = (
    "infer_size",
    "_broadcast_shapes",
    "_reshape_view_helper",
    "_reshape_view_helper_core_alg",
    "calc_conv_nd_return_shape",
    "conv",
    "pool2d_shape_check",
    "_pad1d_common",
    "_pad2d_common",
)
INFIX_OPERATORS = {sympy.Add: "+", sympy.Mul: "*", sympy.And: "&", sympy.Or: "|"}


def get_input_values(exported: ExportedProgram) -> list[Tensor]:
    """Return the fake tensor, with symbolic sizes, of each user input."""
    names = exported.graph_signature.user_inputs
    return [n.meta["val"] for n in exported.graph.find_nodes(op="placeholder") if n.name in names]


def find_dynamic_axes(exported: ExportedProgram, input_names: list[str]) -> DynamicAxes:
    """Return the axes whose sizes tracing has not specialized."""
    return {
        name: [axis for axis, size in enumerate(value.shape) if not str(size).isdigit()]
        for name, value in zip(input_names, get_input_values(exported), strict=True)
    }


def read_size_constraints(
    exported: ExportedProgram, dynamic_axes: DynamicAxes, *, includes_ranges: bool = False
) -> SizeConstraints:
    """Return the conditions on `dynamic_axes` that tracing `exported` has assumed so far.

    `includes_ranges` adds the declared ranges, for a program from a file, which has no guards.
    """
    sizes: dict[Any, str] = {}
    example_sizes: dict[Any, int] = {}
    constraints: list[str] = []
    shape_env = None
    for name, value in zip(dynamic_axes, get_input_values(exported), strict=True):
        for axis, size in enumerate(value.shape):
            if isinstance(size, torch.SymInt):
                # Unlike `expr`, `_expr` is the symbol from before any substitution.
                shape_env, symbol = size.node.shape_env, size.node._expr
                example_sizes[symbol] = size.node.hint
                text = (
                    format_size(name, axis) if axis in dynamic_axes[name] else str(size.node.hint)
                )
                if symbol.is_Symbol:
                    sizes.setdefault(symbol, text)
                elif len(symbol.free_symbols) == 1:  # A derived dimension: factor * root + offset.
                    (root,) = symbol.free_symbols
                    factor, offset = symbol.coeff(root), symbol.subs(root, 0)
                    sizes.setdefault(root, f"(({text} + {-offset}) // {factor})")
                    constraints.append(f"{text} == {_format_expression(symbol, sizes)}")
    if shape_env is None:
        return ()
    for condition in _iterate_conditions(exported, shape_env, includes_ranges):
        if not condition.free_symbols <= sizes.keys():
            continue  # It depends on tensor values.
        if any(abs(number) >= MAX_SIZE for number in condition.atoms(sympy.Integer)):
            continue
        try:
            constraints.append(_format_expression(condition, sizes)[1:-1])
        except NotImplementedError:
            constraints += [f"{sizes[s]} == {example_sizes[s]}" for s in condition.free_symbols]
    return select_dynamic_constraints(constraints, dynamic_axes)


def select_dynamic_constraints(
    constraints: Iterable[str], dynamic_axes: DynamicAxes
) -> SizeConstraints:
    """Return the distinct `constraints` that read at least one of `dynamic_axes`."""
    return tuple(
        constraint
        for constraint in dict.fromkeys(constraints)
        if any(axis in dynamic_axes[name] for name, axis in list_constrained_axes(constraint))
    )


def get_min_traced_size(exported: ExportedProgram, input_index: int, axis: int) -> int:
    """Return the lower bound that tracing assumed for a dynamic axis, from guards of any kind."""
    size: Any = get_input_values(exported)[input_index].shape[axis]
    return max(int(size.node.shape_env.bound_sympy(size.node.expr).lower), MIN_DYNAMIC_SIZE)


def find_specializing_frame(exported: ExportedProgram, input_index: int) -> FrameSummary | None:
    """Return the line of the model that fixed the batch size of an input, if torch recorded it."""
    size = get_input_values(exported)[input_index].shape[0]
    if not isinstance(size, torch.SymInt):
        return None
    for guard in size.node.shape_env.guards:
        is_specialization = isinstance(guard.expr, sympy.Eq) and guard.expr.lhs == size.node._expr
        if is_specialization and (frame := _get_frame(guard)):
            return None if Path(frame.filename).is_relative_to(TORCH_DIRECTORY) else frame
    return None


def _iterate_conditions(
    exported: ExportedProgram, shape_env: ShapeEnv, includes_ranges: bool
) -> Iterator[Any]:
    batch_sizes: list[Any] = [value.shape[0] for value in get_input_values(exported)]
    batch_symbols = [size.node._expr for size in batch_sizes if isinstance(size, torch.SymInt)]
    yield from (guard.expr for guard in shape_env.guards if not _is_neutral(guard, batch_symbols))
    for assertions in shape_env.deferred_runtime_asserts.values():
        yield from (assertion.expr for assertion in assertions)
    target = torch.ops.aten._assert_scalar.default
    for node in exported.graph.find_nodes(op="call_function", target=target):
        for source in node.all_input_nodes:
            if isinstance(value := source.meta.get("val"), torch.SymBool):
                yield value.node.expr
    if includes_ranges:
        for symbol, bounds in exported.range_constraints.items():
            if bounds.lower > MIN_DYNAMIC_SIZE:
                yield sympy.Ge(symbol, bounds.lower, evaluate=False)
            if bounds.upper < MAX_SIZE:
                yield sympy.Le(symbol, bounds.upper, evaluate=False)


def _get_frame(guard: ShapeGuard) -> FrameSummary | None:
    frame = guard.sloc.framework_loc
    return frame if isinstance(frame, FrameSummary) else None


def _is_neutral(guard: ShapeGuard, batch_symbols: Collection[Any]) -> bool:
    """Whether a shape function of torch recorded `guard` without effect on the graph's results."""
    frame, condition = _get_frame(guard), guard.expr
    if frame is None or not Path(frame.filename).is_relative_to(TORCH_DIRECTORY):
        return False
    package = Path(frame.filename).relative_to(TORCH_DIRECTORY).parts[0]
    if package in NEUTRAL_PACKAGES or frame.name in NEUTRAL_FUNCTIONS:
        return True
    if isinstance(condition, sympy.Ne) and condition.rhs in (0, 1):
        return True  # It excludes an empty or a broadcast axis.
    if condition.subs(dict.fromkeys(batch_symbols, 1)) is sympy.false:
        return True  # Every file is run at batch size 1, which decides whether the graph holds.
    # C++ code compares strides, and affects the graph only where it specializes a size.
    is_specialization = isinstance(condition, sympy.Eq) and condition.rhs.is_Integer
    return package == "_ops.py" and not is_specialization


def _format_expression(expression: Any, sizes: Mapping[Any, str]) -> str:
    """Write a sympy expression in the constraint syntax, or raise `NotImplementedError`."""
    if expression.is_Symbol:
        return sizes[expression]
    if expression.is_Integer:
        return str(expression)
    if expression is sympy.true:
        return "(0 == 0)"
    if isinstance(expression, functions.FloorToInt | functions.TruncToInt | functions.CeilToInt):
        numerator, denominator = _as_fraction(expression.args[0])
        if isinstance(expression, functions.CeilToInt):
            numerator += denominator - 1
        return _format_expression(functions.FloorDiv(numerator, denominator), sizes)

    operands = [_format_expression(operand, sizes) for operand in expression.args]
    if expression.is_Relational:
        return f"({operands[0]} {expression.rel_op} {operands[1]})"
    if symbol := INFIX_OPERATORS.get(type(expression)):
        return f"({f' {symbol} '.join(operands)})"
    if isinstance(expression, functions.Min | functions.Max | sympy.Min | sympy.Max):
        return reduce(lambda a, b: f"{type(expression).__name__.lower()}({a}, {b})", operands)
    if isinstance(expression, functions.FloorDiv | functions.Mod | functions.PythonMod | sympy.Mod):
        # An integer division by zero can terminate the process that runs the ONNX file.
        divisor = operands[1] if expression.args[1].is_Integer else f"max({operands[1]}, 1)"
        symbol = "//" if isinstance(expression, functions.FloorDiv) else "%"
        return f"({operands[0]} {symbol} {divisor})"
    if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
        return f"({' * '.join(operands[:1] * int(expression.exp))})"
    raise NotImplementedError(type(expression).__name__)


def _as_fraction(expression: Any) -> tuple[Any, Any]:
    """Return the integer numerator and denominator of a floating-point size expression."""
    exact = expression.replace(functions.ToFloat, lambda x: x)
    for division in (functions.IntTrueDiv, functions.FloatTrueDiv):
        exact = exact.replace(division, lambda a, b: a / b)
    return exact.xreplace({x: sympy.Rational(x) for x in exact.atoms(sympy.Float)}).as_numer_denom()
