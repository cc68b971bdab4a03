"""The torch side: the modules, folding them into a Graph, and the fused kernels as torch ops."""
