"""Every operator that the interpreter runs, by its name in ONNX."""

from covey.core.model.graph.operators import (
    attention,
    convolution,
    dense,
    elementwise,
    indexing,
    normalisation,
    recurrent,
    reductions,
    resizing,
    shapes,
)
from covey.core.model.graph.operators.tensors import Operators

OPERATORS: Operators = {
    **attention.OPERATORS,
    **convolution.OPERATORS,
    **dense.OPERATORS,
    **elementwise.OPERATORS,
    **indexing.OPERATORS,
    **normalisation.OPERATORS,
    **recurrent.OPERATORS,
    **reductions.OPERATORS,
    **resizing.OPERATORS,
    **shapes.OPERATORS,
}
