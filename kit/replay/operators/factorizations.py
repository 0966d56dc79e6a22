"""Factorizations and solvers, judged by the equation that their results must satisfy.

Signs and null spaces are free, and a badly conditioned matrix moves a right result far. The
residual depends on neither.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from kit.replay.operators import numbers
from kit.replay.operators.allowance import unit_of
from kit.replay.operators.calls import Call, NotComparedError
from kit.replay.operators.kinds import plain_name
from kit.replay.operators.measures import RIGHT, Reading

# What the results give, what they should give, and the size of the terms in between.
Equation = tuple[Tensor, Tensor, Tensor]
_SOLVERS = ("_linalg_solve_ex", "linalg_solve_triangular", "cholesky_solve", "linalg_inv_ex")
_FACTORIZATIONS = ("_linalg_svd", "_linalg_eigh", "linalg_qr", "linalg_cholesky_ex")


def has_equation(call: Call) -> bool:
    return call.op.namespace == "aten" and plain_name(call.op) in _SOLVERS + _FACTORIZATIONS


def residual(call: Call) -> Reading:
    """Return the worst residual. Stable methods keep it to a few roundings for each row."""
    results = [numbers.widened(tensor) for tensor in call.results.values()]
    given = {name: numbers.widened(operand.before) for name, operand in call.operands.items()}
    matrix = next(given[name] for name in ("A", "input2", "self") if name in given)
    if not matrix.numel() or not any(result.numel() for result in results):
        return RIGHT
    is_solver = plain_name(call.op) in _SOLVERS
    refused = plain_name(call.op).endswith("_ex") and results[-1].any()
    is_singular = plain_name(call.op) == "linalg_solve_triangular" and not _diagonal(matrix).all()
    if refused or is_singular or not matrix.isfinite().all():
        raise NotComparedError("Its matrix is singular or not finite, so no result is right.")
    if plain_name(call.op) == "_linalg_svd" and results[0].numel():
        shape = [*results[2].shape]
        if shape[:-2] + shape[-1:] != [*matrix.shape[:-2], matrix.shape[-1]]:
            return Reading("form", 1, 0, f"Its Vh has the shape {shape}.", "result 2")
    equations = (
        _solved(call, matrix, given, results[0]) if is_solver else _factored(call, matrix, results)
    )
    shares = [
        (_size(got - true) / (size + numbers.underflow(call.dtype) / unit_of(call.dtype))).max()
        for got, true, size in equations
    ]
    measured = float(torch.stack(shares).max().nan_to_num(torch.inf, torch.inf))
    limit = (8 + 2 * max(matrix.shape[-2:])) * unit_of(call.dtype)
    sentence = "Its results miss the equation that defines them by a share of {:.3g}."
    return Reading("residual", measured, limit, sentence, next(iter(call.results)))


def _factored(call: Call, matrix: Tensor, results: list[Tensor]) -> Iterator[Equation]:
    name, count = plain_name(call.op), min(matrix.shape[-2:])
    if name in ("_linalg_eigh", "linalg_cholesky_ex"):  # they read one half
        is_upper = call.argument("upper") or str(call.argument("UPLO")).upper() == "U"
        half = (matrix.mH if is_upper else matrix).tril(-1)
        matrix = half + half.mH + _diagonal(matrix).real.diag_embed()
    size, bases = _size(matrix), []
    if name == "linalg_cholesky_ex":
        lower = results[0].mH if call.argument("upper") else results[0]
        yield lower.tril() @ lower.mH, matrix, size
    elif name == "linalg_qr":
        basis, upper = results
        if basis.numel():
            bases = [basis]
            yield basis @ upper.triu(), matrix, size
        yield upper.mH @ upper, matrix.mH @ matrix, size**2
    elif name == "_linalg_eigh":
        values, basis = results
        yield values[..., None], torch.linalg.eigvalsh(matrix)[..., None], size
        if basis.numel():
            bases = [basis]
            yield basis * values[..., None, :] @ basis.mH, matrix, size
    else:
        left, values, right = results
        yield values[..., None], torch.linalg.svdvals(matrix)[..., None], size
        if left.numel():
            bases = [left, right.mH]
            yield left[..., :count] * values[..., None, :] @ right[..., :count, :], matrix, size
    for basis in bases:
        identity = torch.eye(basis.shape[-1], dtype=basis.dtype)
        yield basis.mH @ basis, identity, _size(identity)


def _solved(call: Call, matrix: Tensor, given: dict[str, Tensor], got: Tensor) -> list[Equation]:
    name, is_upper = plain_name(call.op), call.argument("upper")
    true = given.get("B", given.get("self") if name == "cholesky_solve" else None)
    if true is None:
        true = torch.eye(matrix.shape[-1], dtype=matrix.dtype)
    elif name == "_linalg_solve_ex" and (true.dim() == 1 or true.shape == matrix.shape[:-1]):
        got, true = got[..., None], true[..., None]
    if not true.isfinite().all():
        raise NotComparedError("Its matrix is singular or not finite, so no result is right.")
    if is_upper is not None:
        matrix = matrix.triu() if is_upper else matrix.tril()
    if call.argument("unitriangular"):
        _diagonal(matrix).fill_(1)
    if name == "cholesky_solve":
        matrix = matrix.mH @ matrix if is_upper else matrix @ matrix.mH
    product = got @ matrix if call.argument("left") is False else matrix @ got
    return [(product, true, _size(matrix) * _size(got))]


def _size(matrices: Tensor) -> Tensor:
    return matrices.abs().square().sum((-2, -1)).sqrt()


def _diagonal(matrices: Tensor) -> Tensor:
    return matrices.diagonal(0, -2, -1)
