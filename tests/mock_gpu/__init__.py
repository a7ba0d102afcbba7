"""The compiled kernels on a CPU. It needs gcc and Python's headers, and a process of its own.

`libcuda.c` and `card.py` run Triton's real driver and launcher on a stand-in for NVIDIA's, and `ptx.py` runs
what they launch in NumPy. That does not cover ptxas, cuBLAS, sm_100's `tcgen05`, races or speed.
"""
