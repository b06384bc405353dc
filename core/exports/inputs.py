"""Decide what each input of an export reads: by its name, or by a size that leaves no doubt."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, islice
from math import prod
from typing import Literal

import numpy as np

from covey.core.errors import InputError
from covey.core.exports.graph import REARRANGING, ExportedGraph, Shapes, words
from covey.core.exports.options import SignatureOptions, settle_with
from covey.core.policy.contract import Camera, PolicyContract, Term
from covey.core.policy.signature import EPISODE_STEP, WHOLE_OBSERVATION, GraphInput, readable

Reads = dict[str, tuple[str, ...]]  # for each input
_PREFIXES = "observation", "observations", "obs", "images", "image", "camera"
_STEP_NAMES = ("time", "step"), ("episode", "step")
_MOST_UNNAMED = 8
_RESAMPLING = frozenset({"Resize", "Pad", "AveragePool", "MaxPool"})
_LARGE_CONSTANT = 32  # ImageNet's deviations are about 58 of 255


def is_step(name: str) -> bool:
    return words(name) in _STEP_NAMES


def is_observation(name: str) -> bool:
    return bool({"obs", "observation", "observations"} & set(words(name)))


def named_part(name: str, contract: PolicyContract) -> Term | Camera | None:
    """The term or camera of this name. `observation.images.top` also names the camera `top`."""
    parts: list[Term | Camera] = [*contract.observation, *contract.cameras]
    matches = [part for part in parts if part.name == name]
    if not matches and _stem(name):
        matches = [part for part in parts if _stem(part.name) == _stem(name)]
    return matches[0] if len(matches) == 1 else None


def layouts(shape: Sequence[int | None]) -> list[Literal["chw", "hwc"]]:
    """The ways in which a tensor of this shape could be one RGB picture."""
    if len(shape) < 3 or any(size not in (1, None) for size in shape[:-3]):
        return []
    channel_axes: dict[Literal["chw", "hwc"], int] = {"chw": -3, "hwc": -1}
    return [layout for layout, axis in channel_axes.items() if shape[axis] == 3]


def picture_size(shape: Sequence[int | None], layout: str) -> tuple[int | None, ...]:
    """Its height and width."""
    return tuple(shape[-2:] if layout == "chw" else shape[-3:-1])


def one_robot_shapes(
    graph: ExportedGraph, options: SignatureOptions, contract: PolicyContract | None
) -> Shapes:
    """Each input's shape. An open axis is a batch, unless it is a width or a picture's side."""
    shapes = {}
    for name, declared in graph.inputs.items():
        stated, sizes = options.of_input(name), list(declared)
        picture = layouts(declared) if len(declared) > 3 else []
        if stated.shape is not None:
            sizes = list(stated.shape)
        elif picture and None in picture_size(declared, picture[0]):
            camera = _only_camera((stated.reads or [name])[0], contract)
            if camera is None:
                raise _open_shape(name)
            start = len(sizes) - (2 if picture[0] == "chw" else 3)
            sizes[start : start + 2] = camera.height, camera.width
        elif len(sizes) > 1 and sizes[-1] is None and not picture:
            if contract is None:
                raise _open_shape(name)
            part = named_part(name, contract)
            reads = stated.reads or [part.name if part else WHOLE_OBSERVATION]
            sizes[-1] = sum(readable(contract).get(read, 1) for read in reads)
        shapes[name] = tuple(size or 1 for size in sizes)
    return shapes


def infer_inputs(
    graph: ExportedGraph, shapes: Shapes, options: SignatureOptions, contract: PolicyContract
) -> tuple[GraphInput, ...]:
    """`shapes` are those of the inputs that hold no recurrent state."""
    reads: Reads = {}
    for name, shape in shapes.items():
        part = named_part(name, contract)
        if stated := options.of_input(name).reads:
            reads[name] = stated
        elif len(shapes) == 1 and prod(shape) == contract.observation_size and not layouts(shape):
            reads[name] = _whole_observation(contract)
        elif part and (isinstance(part, Camera) or part.width == prod(shape) or not layouts(shape)):
            reads[name] = _whole_observation(contract) if _is_all(part, contract) else (part.name,)
        elif is_step(name) and prod(shape) == 1:
            reads[name] = (EPISODE_STEP,)
    reads |= _cameras_by_size(shapes, reads, contract)
    reads |= _terms_by_size(shapes, reads, contract)
    cameras, tensors = {camera.name: camera for camera in contract.cameras}, []
    for name, shape in shapes.items():
        stated_input = options.of_input(name)
        tensor = GraphInput(name=name, shape=shape, reads=reads[name])
        if camera := next((cameras[read] for read in reads[name] if read in cameras), None):
            layout = stated_input.layout or _layout(tensor, camera)
            white = stated_input.white or _white(graph, name)
            tensor = tensor.model_copy(update={"layout": layout, "white": white})
        elif not stated_input.reads:
            _require_frames_in_order(tensor, contract)
        tensors.append(tensor)
    return tuple(tensors)


def _stem(name: str) -> tuple[str, ...]:
    stem = words(name)
    while stem and stem[0] in _PREFIXES:
        stem = stem[1:]
    return stem


def _only_camera(name: str, contract: PolicyContract | None) -> Camera | None:
    if contract is None:
        return None
    if isinstance(part := named_part(name, contract), Camera):
        return part
    sizes = {(camera.height, camera.width) for camera in contract.cameras}
    return contract.cameras[0] if len(sizes) == 1 else None


def _open_shape(name: str) -> InputError:
    return InputError(
        f"it leaves the size of its input {name} open", settle_with(f'set inputs."{name}".shape')
    )


def _is_all(part: Term | Camera, contract: PolicyContract) -> bool:
    return contract.observation == (part,)


def _whole_observation(contract: PolicyContract) -> tuple[str, ...]:
    names = tuple(term.name for term in contract.observation)
    return names if WHOLE_OBSERVATION in names else (WHOLE_OBSERVATION,)


def _cameras_by_size(shapes: Shapes, known: Reads, contract: PolicyContract) -> Reads:
    taken = {read for reads in known.values() for read in reads}
    reads: Reads = {}
    for name, shape in shapes.items():
        sizes = [picture_size(shape, layout) for layout in layouts(shape)]
        if name in known or not sizes:
            continue
        fitting = [
            camera.name
            for camera in contract.cameras
            if camera.name not in taken and (camera.height, camera.width) in sizes
        ]
        if len(fitting) == 1 and (fitting[0],) not in reads.values():
            reads[name] = (fitting[0],)
        elif fitting:
            raise InputError(
                f"the name and size of its input {name} do not say which camera it reads",
                settle_with(f'set inputs."{name}".reads'),
            )
        elif len(shape) > 3 and prod(shape) != contract.observation_size:
            raise InputError(
                f"its input {name} takes a picture {sizes[0][0]} high and {sizes[0][1]} wide, and "
                "the contract has no such camera; use a policy for this robot, or add the camera"
            )
    return reads


def _terms_by_size(shapes: Shapes, known: Reads, contract: PolicyContract) -> Reads:
    """Share the terms that nothing reads yet among the other inputs, if only one way does."""
    sizes = {name: prod(shape) for name, shape in shapes.items() if name not in known}
    taken = {read for reads in known.values() for read in reads}
    terms = [term for term in contract.observation if term.name not in taken]
    if list(sizes.values()) == [contract.observation_size]:
        return dict.fromkeys(sizes, _whole_observation(contract))
    if not sizes:
        return {}
    ways = list(islice(_divisions(sizes, terms), 2)) if len(sizes) <= _MOST_UNNAMED else []
    if len(ways) == 1 and WHOLE_OBSERVATION not in taken:
        return ways[0]
    if (
        len(sizes) == 1
        and len(terms) == len(contract.observation)
        and WHOLE_OBSERVATION not in taken
    ):
        ((name, size),) = sizes.items()
        raise InputError(
            f"its input {name} takes {size} values, and the contract's observation has "
            f"{contract.observation_size}",
            settle_with(f'use a policy for this robot, or set inputs."{name}".reads'),
        )
    listed = ", ".join(f"{name} ({size} values)" for name, size in sizes.items())
    offered = ", ".join(f"{term.name} ({term.width})" for term in contract.observation)
    raise InputError(
        f"names and sizes do not say what goes into {listed}; the contract has {offered}",
        settle_with("set inputs.NAME.reads, or state.NAME for recurrent state,"),
    )


def _divisions(sizes: Mapping[str, int], terms: Sequence[Term]) -> Iterator[Reads]:
    """Each way to cut the terms, in their order, into one run for each input."""
    if not sizes and not terms:
        yield {}
    ends = list(accumulate(term.width for term in terms))
    for name, size in sizes.items():
        if size in ends:
            count = ends.index(size) + 1
            others = {other: sizes[other] for other in sizes if other != name}
            for rest in _divisions(others, terms[count:]):
                yield {name: tuple(term.name for term in terms[:count])} | rest


def _layout(tensor: GraphInput, camera: Camera) -> str:
    size = camera.height, camera.width
    fitting = [way for way in layouts(tensor.shape) if picture_size(tensor.shape, way) == size]
    if len(fitting) != 1:
        raise InputError(
            f"its input {tensor.name} has shape {list(tensor.shape)}, and a picture from "
            f"{camera.name} is {size[0]} high and {size[1]} wide, with 3 colours",
            settle_with(f'correct the camera, or set inputs."{tensor.name}".layout'),
        )
    return fitting[0]


def _white(graph: ExportedGraph, name: str) -> float:
    """255 for whole numbers, and for a graph whose first arithmetic is at that scale.

    SB3 divides by 255. Others subtract 127.5, or ImageNet's means times 255.
    """
    if np.issubdtype(graph.types[name], np.integer):
        return 255.0
    for node in graph.readers(graph.reached_from([name], REARRANGING | _RESAMPLING)):
        for constant in map(graph.per_colour, node.input):
            if constant is None or not constant.all():
                continue
            sizes = np.abs(1 / constant if node.op_type == "Mul" else constant)
            if node.op_type in ("Add", "Sub", "Mul", "Div") and sizes.min() > _LARGE_CONSTANT:
                return 255.0
    return 1.0


def _require_frames_in_order(tensor: GraphInput, contract: PolicyContract) -> None:
    """A history lies term by term, which an input of [frames, values] would misread."""
    axes = tuple(size for size in tensor.shape if size > 1)
    whole = tensor.reads == (WHOLE_OBSERVATION,)
    terms = [term for term in contract.observation if whole or term.name in tensor.reads]
    if len(axes) < 2 or all(term.history == 1 for term in terms):
        return
    if len(terms) > 1 or axes != (terms[0].history, terms[0].size):
        raise InputError(
            f"its input {tensor.name} has shape {list(tensor.shape)}, and the contract keeps each "
            "term's frames together; for whole frames in a row, list each term once for each "
            "steps_ago in the contract",
            settle_with(f'if that is the order it takes, set inputs."{tensor.name}".reads'),
        )
