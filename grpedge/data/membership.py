"""Which pictures make up the set, and which labels each gets. A picture never becomes a good part by mistake."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
from pathlib import Path

from grpedge.data.boxes import Labelled
from grpedge.data.formats.annotation import Annotation
from grpedge.data.pairing import Pairing, same_shapes
from grpedge.data.survey import Survey, folded, holds_good_parts, holds_masks


def merge_claims(survey: Survey, main: Pairing, others: list[Pairing]) -> dict[Path, list[Annotation]]:
    """The main format's claims. A picture that it skips gets another format's, as when a tool was switched midway."""
    claims = dict(main.claims)
    folders = {survey.folder_of[picture] for picture in claims}
    for other in others:
        extra = {
            picture: found
            for picture, found in other.claims.items()
            if picture not in claims and survey.folder_of[picture] in folders and (found[0].shapes or found[0].fault)
        }
        claims |= extra
        readable = [picture for picture, found in other.claims.items() if not found[0].fault]
        if not readable:
            continue
        differing = [
            picture
            for picture in readable
            if picture in main.claims and len(main.claims[picture][0].shapes) != len(other.claims[picture][0].shapes)
        ]
        message = f"{main.labels.format} labels are read, and there are {other.labels.format} labels too"
        if extra:
            message += f"; those are used for {len(extra)} pictures that have no other ({survey.examples(extra)})"
        if differing:
            message += f"; the two differ on {len(differing)} pictures ({survey.examples(differing)})"
        survey.report("several_formats", "warning", None, message)
    return claims


def labelled_pictures(survey: Survey, claims: dict[Path, list[Annotation]]) -> list[Labelled]:
    entries = []
    for picture, found in claims.items():
        if faulty := [each for each in found if each.fault]:
            survey.report("unreadable", "error", faulty[0].file, faulty[0].fault)
        elif rival := next((each for each in found[1:] if not same_shapes(found[0], each)), None):
            both = f"{survey.show(found[0].file)} and {survey.show(rival.file)}"
            both = f"two entries of {survey.show(rival.file)}" if rival.file == found[0].file else both
            survey.report("ambiguous", "error", picture, f"{both} label it differently: remove one")
        else:
            entries.append(Labelled(picture, next((each for each in found if each.split), found[0])))
    return entries


def unlabelled_pictures(
    survey: Survey, main: Pairing, claims: dict[Path, list[Annotation]], listed: Container[Path], neighbours: bool
) -> list[Labelled]:
    """Pictures without labels are good parts among labelled pictures, in a list, or in a folder such as `good`.

    A COCO or CVAT file lists its good pictures itself. Without `neighbours`, labelled neighbours are not enough.
    """
    by_folder: dict[Path, list[Path]] = defaultdict(list)
    disputed = {picture for _, pictures in main.ambiguous for picture in pictures}
    twins = {(survey.folder_of[picture], folded(picture.stem)) for picture in claims}
    for picture in survey.pictures:
        if picture not in claims and picture not in disputed:
            by_folder[survey.folder_of[picture]].append(picture)
    covered = {folder for folder, _ in twins}
    good: list[Path] = []
    for folder, pictures in by_folder.items():
        names = survey.folder_names(folder)
        if any(map(holds_good_parts, names)) and not any(map(holds_masks, names)):
            good += pictures
            continue
        chosen = [
            picture
            for picture in pictures
            if main.labels.one_file_a_picture
            and ((neighbours and folder in covered) or picture in listed)
            and not _derived(picture, folder, twins)
        ]
        good += chosen
        if chosen:
            message = f"{len(chosen)} pictures have no label file and count as good parts"
            survey.report("no_label_file", "warning", folder, f"{message}: {survey.examples(chosen)}")
        if rest := sorted(set(pictures) - set(chosen)):
            message = (
                f"{len(rest)} pictures have no labels and are left out ({survey.examples(rest)}). "
                "If they are good parts, put them in a folder called `good`"
            )
            survey.report("left_out", "warning", folder, message)
    return [Labelled(picture, None) for picture in good]


def _derived(picture: Path, folder: Path, labelled: set[tuple[Path, str]]) -> bool:
    """Whether this is a labelled picture's mask or converted copy: `7.png` or `7_mask.png` beside `7.jpg`."""
    stem = folded(picture.stem)
    original, _, ending = stem.replace("-", "_").rpartition("_")
    is_mask = ending in ("mask", "gt", "label", "seg") and (folder, stem[: len(original)]) in labelled
    return is_mask or (folder, stem) in labelled


def report_strays(survey: Survey, main: Pairing, unlabelled: int) -> None:
    """Report the labels that found no picture, or several."""
    for file, message in main.labels.warnings:
        survey.report("missing_picture", "warning", file, message)
    for annotation, pictures in main.ambiguous:
        message = f"it could label any of {survey.examples(pictures)}: rename or remove the others"
        survey.report("ambiguous", "error", annotation.file, message)
    for annotation in main.overruled:
        survey.report("ambiguous", "warning", annotation.file, "it is not used: a nearer file labels its picture")
    for annotation in main.orphans:
        name = annotation.file.stem if main.labels.one_file_a_picture else annotation.picture
        survey.report("missing_picture", "warning", annotation.file, f"the picture {name} is not there")
    lost = sum(bool(annotation.shapes) for annotation in main.orphans)
    if min(lost, unlabelled) >= max(3, 0.2 * len(main.claims)):
        message = (
            f"{lost} label files have no picture while {unlabelled} pictures have no label file, so their names "
            f"probably differ ({survey.examples(each.file for each in main.orphans)}): rename or remove them"
        )
        survey.report("unmatched", "error", None, message)
