"""How good a detector is on labelled pictures."""

from grpedge.metrics.average_precision import MeanAP, mean_ap

__all__ = ["MeanAP", "mean_ap"]
