"""ONNX operators as torch functions, by family. Start with `table`.

A function takes a node's inputs by position and its attributes by keyword, so an attribute that it
lacks is an error. The inputs in `support.SETTINGS` come as plain numbers. It may also ask for the
graph's `opset` and for the number of the node's `outputs`. It must work under `torch.vmap`.
"""
