"""A policy as a torch module, for training, and as an ONNX file. Start with `trainable`."""
