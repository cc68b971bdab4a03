"""The Triton kernels. They take pointers and compile-time shapes, and import no torch."""
