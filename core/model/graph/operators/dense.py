"""Products of matrices."""

import torch
from torch import Tensor
from torch.nn import functional

from covey.core.model.graph.operators.tensors import Operators, bounded


def _gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    trans_a: int = 0,
    trans_b: int = 0,
) -> Tensor:
    a, b = a.T if trans_a else a, b if trans_b else b.T
    if alpha == beta == 1 and (c is None or c.shape == b.shape[:1]):
        return functional.linear(a, b, c)
    product = alpha * functional.linear(a, b)
    return product if c is None else product + beta * c


def _einsum(*operands: Tensor, equation: str) -> Tensor:
    """torch multiplies from the left, and each product keeps the axes that are still needed."""
    terms, arrow, result = equation.replace(" ", "").replace("...", ".").partition("->")
    labels, sizes = terms.split(","), dict[str, int]()
    for count, (term, operand) in enumerate(zip(labels, operands, strict=True), start=1):
        head, dots, tail = term.partition(".")
        end = operand.ndim - len(tail)
        own = dict(zip(head + tail, operand.shape[: len(head)] + operand.shape[end:], strict=True))
        if dots:
            own |= {
                f".{axis}": size for axis, size in enumerate(operand.shape[len(head) : end][::-1])
            }
        sizes |= {label: max(size, sizes.get(label, 1)) for label, size in own.items()}
        once = "".join(label for label in terms if terms.count(label) == 1)
        needed = "".join(labels[count:]) + (result if arrow else f".{once}")
        bounded(size for label, size in sizes.items() if label[0] in needed)
    return torch.einsum(equation, *operands)


OPERATORS: Operators = {"Einsum": _einsum, "Gemm": _gemm, "MatMul": lambda a, b: a @ b}
