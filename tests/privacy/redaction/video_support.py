"""Video files, and tiny networks with the inputs and outputs of the real ones."""

from fractions import Fraction

import av
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

QUIET = {"libx265": {"x265-params": "log-level=none:pools=1"}, "libsvtav1": {"preset": "12"}}


def encode(path, frames, codec="libx264", degrees=0):
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 30, QUIET.get(codec, {"preset": "ultrafast"}))
        stream.height, stream.width = frames[0].pixels.shape[:2]
        if degrees:
            stream.set_display_rotation(degrees)
        for frame in frames:
            picture = av.VideoFrame.from_ndarray(np.ascontiguousarray(frame.pixels), "rgb24")
            picture.pts, picture.time_base = round(30 * frame.time_s), Fraction(1, 30)
            container.mux(stream.encode(picture))
        container.mux(stream.encode())
    return path


def install_people(models, score=1.0):
    """A person in the middle of every picture, a quarter of its width and height."""
    classes = np.zeros((1, 92))
    classes[0, 1] = score
    return _install(models / "detr-resnet-50", classes=classes, boxes=[[0.5, 0.5, 0.25, 0.25]])


def install_faces(models):
    """In YuNet's layout: a face of 16 pixels at (32, 16), in a picture of 64 by 64."""
    outputs = {
        f"{part}_{stride}": np.zeros((1, (64 // stride) ** 2, width))
        for part, width in {"cls": 1, "obj": 1, "bbox": 4, "kps": 10}.items()
        for stride in (8, 16, 32)
    }
    outputs["cls_16"][0, 6] = outputs["obj_16"][0, 6] = 1
    return _install(models / "yunet", **outputs)


def _install(folder, **outputs):
    arrays = {name: np.asarray(output, np.float32) for name, output in outputs.items()}
    constants = [numpy_helper.from_array(array, f"{name}_") for name, array in arrays.items()]
    nodes = [
        helper.make_node("ReduceMax", ["input"], ["most"], keepdims=0),
        helper.make_node("Sub", ["most", "most"], ["zero"]),
        *(helper.make_node("Add", [f"{name}_", "zero"], [name]) for name in arrays),
    ]
    ports = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
        for name, shape in [("input", [1, 3, "h", "w"]), *((n, a.shape) for n, a in arrays.items())]
    ]
    graph = helper.make_graph(nodes, folder.name, ports[:1], ports[1:], constants)
    folder.mkdir(parents=True)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, folder / "model.onnx")
    return folder.parent
