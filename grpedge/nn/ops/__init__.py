"""The fused kernels as torch ops, and drop-in modules on them. Importing this registers `torch.ops.grpedge`."""

from grpedge.nn.ops.choice import Choice, accelerate
from grpedge.nn.ops.library import interpreting
from grpedge.nn.ops.modules import ConvUnit, Gamma, PConv, Res2Block, ResC2Net, use_fused_ops

__all__ = [
    "Choice",
    "ConvUnit",
    "Gamma",
    "PConv",
    "Res2Block",
    "ResC2Net",
    "accelerate",
    "interpreting",
    "use_fused_ops",
]
