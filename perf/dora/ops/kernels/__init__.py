"""Triton kernels. Each launcher mirrors the method of the same name in `TorchBackend`.

Block sizes are fixed and token counts are not specialised, so a new sequence length never recompiles.
"""
