"""TensorRT variants: exported anywhere as a graph, built into an engine where they are served.

`engine` and `trtexec` also run in the Triton container, so they import only the standard library.
"""
