"""What each defect was taken for, and where the false alarms fall."""

import numpy as np

from grpedge.geometry import box_iou
from grpedge.metrics.evaluation import part_indices
from grpedge.metrics.matching import IOU_THRESHOLDS, Matches


def confusion(matches: Matches) -> np.ndarray:
    """Counts as [truth, detected] above the confidence threshold.

    Rows are the classes, then the rest of defective parts, then good parts. Columns are the classes, then classes that
    only the model has, then nothing. The last cell counts the good parts with no alarm.
    """
    classes = len(matches.class_names)
    table = np.zeros((classes + 2, classes + 2), np.int64)
    parts, good = part_indices(matches)
    false, false_boxes = matches.alarms[matches.wrong], matches.alarm_boxes_xyxy[matches.wrong]
    false_pictures, false_ids = matches.pictures[false], matches.class_ids[false] % (classes + 1)
    taken_for = np.where(matches.found, matches.truth_class_ids, classes + 1)
    spare = np.ones(len(false), bool)
    truth_boxes = np.concatenate([sample.boxes_xyxy for sample in matches.samples])
    for truth in np.flatnonzero(~matches.found):
        first, end = np.searchsorted(false_pictures, matches.truth_pictures[truth] + np.arange(2, dtype=np.int32))
        if first < end:
            overlap = box_iou(truth_boxes[truth : truth + 1], false_boxes[first:end])[0] >= IOU_THRESHOLDS[0]
            for row in first + np.flatnonzero(overlap & spare[first:end])[:1]:
                taken_for[truth], spare[row] = false_ids[row], False
    np.add.at(table, (matches.truth_class_ids, taken_for), 1)
    np.add.at(table, (classes + good[parts[false_pictures[spare]]], false_ids[spare]), 1)
    table[-1, -1] = good.sum() - good[np.unique(parts[false_pictures])].sum()
    return table
