"""Forward and backward kernels for training, where BatchNorm needs the whole batch between two convolutions.

A tensor is rows of pixels (the batch's pictures one after another) whose channels lie side by side, `PITCH` elements
from one pixel to the next. So a slice of a channels-last tensor needs no copy. Channel counts are compile-time and
picture sizes are not, so another input size compiles nothing. Sums are float32 and in a fixed order.
"""
