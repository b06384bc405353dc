"""Run a policy's graph step by step, with onnxruntime and without torch. Start with `actor`."""
