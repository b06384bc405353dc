"""Train a user's own ONNX graph, and write the trained weights back into its file.

Start with `choice`, which says what trains, and then `module`. `structure`, `support`, `layers`,
`sharing`, `choice`, `adapters`, `clamp` and `writing` need no torch.
"""
