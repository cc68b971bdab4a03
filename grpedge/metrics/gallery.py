"""The worst misses and false alarms, each as a close-up."""

from __future__ import annotations

from dataclasses import dataclass

import cv2
import numpy as np

from grpedge.geometry import box_areas
from grpedge.metrics.evaluation import part_indices
from grpedge.metrics.matching import Matches
from grpedge.pictures import read_picture

_CASES, _SIDE = 12, 320
LABELLED_RGB, DETECTED_RGB = (40, 200, 80), (255, 140, 0)


@dataclass(frozen=True, eq=False)
class Case:
    picture: int
    box_xyxy: np.ndarray
    caption: str
    missed: bool


def worst_misses(matches: Matches) -> list[Case]:
    """Defects on parts that raised no alarm come first, then those with the lowest score, then the largest."""
    parts, _ = part_indices(matches)
    boxes = np.concatenate([sample.boxes_xyxy for sample in matches.samples])
    alarmed = np.isin(parts[matches.truth_pictures], parts[matches.pictures[matches.alarms]])
    order = np.lexsort((-box_areas(boxes), matches.truth_scores, alarmed))
    cases = []
    for truth in _one_a_picture(order[~matches.found[order]], matches.truth_pictures):
        score = matches.truth_scores[truth]
        caption = matches.class_names[matches.truth_class_ids[truth]]
        caption += f": scored only {score:.3f}" if score > -np.inf else ": not found"
        cases.append(
            Case(matches.truth_pictures[truth], boxes[truth], caption + ("" if alarmed[truth] else ", escaped"), True)
        )
    return cases


def worst_false_alarms(matches: Matches) -> list[Case]:
    """Alarms on good parts come first, then the most confident."""
    parts, good = part_indices(matches)
    pictures = matches.pictures[matches.alarms]
    order = np.lexsort((-matches.scores[matches.alarms], ~good[parts[pictures]]))
    return [
        Case(
            pictures[at],
            matches.alarm_boxes_xyxy[at],
            _alarm_text(matches, at) + (" on a good part" if good[parts[pictures[at]]] else ""),
            False,
        )
        for at in _one_a_picture(order[matches.wrong[order]], pictures)
    ]


def _one_a_picture(order: np.ndarray, pictures: np.ndarray) -> np.ndarray:
    return np.asarray(order[np.sort(np.unique(pictures[order], return_index=True)[1])][:_CASES])


def _alarm_text(matches: Matches, at: int) -> str:
    row = matches.alarms[at]
    return f"{(*matches.class_names, 'another class')[matches.class_ids[row]]} {matches.scores[row]:.2f}"


def close_up(matches: Matches, case: Case, bit_depth: int | None) -> np.ndarray:
    """An RGB square around the case, with every label and alarm in it."""
    sample = matches.samples[case.picture]
    pixels = read_picture(sample.path, bit_depth).to_8_bits()
    size = np.array(pixels.shape[1::-1])
    window = np.minimum(size, max(96, round(2.5 * (case.box_xyxy[2:] - case.box_xyxy[:2]).max())))
    corner = np.clip((case.box_xyxy[:2] + case.box_xyxy[2:] - window) / 2, 0, size - window).astype(int)
    zoom = _SIDE / window.max()
    crop = pixels[corner[1] : corner[1] + window[1], corner[0] : corner[0] + window[0]]
    width, height = np.maximum(1, (window * zoom).astype(int)).tolist()
    crop = cv2.resize(crop, (width, height), interpolation=cv2.INTER_AREA if zoom < 1 else cv2.INTER_CUBIC)
    tile = np.full((_SIDE, _SIDE, 3), 255, np.uint8)
    tile[:height, :width] = crop.reshape(height, width, -1)[:, :, ::-1]
    detected = matches.alarm_boxes_xyxy[matches.pictures[matches.alarms] == case.picture]
    marks = [(box, LABELLED_RGB, 1) for box in sample.boxes_xyxy] + [(box, DETECTED_RGB, 1) for box in detected]
    for box, colour, thickness in [*marks, (case.box_xyxy, LABELLED_RGB if case.missed else DETECTED_RGB, 2)]:
        x1, y1, x2, y2 = np.clip((box - np.tile(corner, 2)) * zoom, -9, _SIDE + 9).round().astype(int).tolist()
        cv2.rectangle(tile[:height, :width], (x1, y1), (x2 - 1, y2 - 1), colour, thickness)
    return tile
