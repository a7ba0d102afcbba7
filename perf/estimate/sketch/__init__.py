"""A sketch of what PyTorch does in one iteration, in sizes alone: each kind of block is followed once.

It is written after transformers, PEFT and perf/dora. A test holds it equal to a dry run of their real code.
"""
