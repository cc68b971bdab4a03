"""Which picture an annotation belongs to. Names decide, and where a name occurs twice, the folders do."""

from __future__ import annotations

import filecmp
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from urllib.parse import unquote

from grpedge.data.formats.annotation import Annotation, Labels
from grpedge.data.survey import Survey, folded, holds_masks, holds_pictures, path_parts, split_in


@dataclass(eq=False)
class Pairing:
    """`claims` holds each picture's annotations, those of the nearest folder only."""

    labels: Labels
    claims: dict[Path, list[Annotation]] = field(default_factory=dict)
    orphans: list[Annotation] = field(default_factory=list)
    ambiguous: list[tuple[Annotation, list[Path]]] = field(default_factory=list)
    overruled: list[Annotation] = field(default_factory=list)


class PictureIndex:
    """Pictures by name, however the name's case, folder or extension was written."""

    def __init__(self, survey: Survey) -> None:
        self.survey = survey
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        for picture in survey.pictures:
            self._by_stem[folded(picture.stem)].append(picture)
        self.split_of = cache(survey.split_of)
        self.distance = cache(self._distance)
        self._role = cache(self._folder_role)

    def named(self, name: str) -> list[Path]:
        """Pictures called `name`, which may lack its extension or have another."""
        name = folded(name)
        stem = name.rpartition(".")[0]
        exact = [picture for picture in self._by_stem.get(stem, ()) if folded(picture.name) == name]
        if exact or name in self._by_stem:
            return exact or self._by_stem[name]
        suffix = name[len(stem) + 1 :]
        return self._by_stem.get(stem, []) if suffix.isalpha() and len(suffix) <= 4 else []

    def at(self, written: str) -> list[Path]:
        """The pictures whose paths end most like a path that may be stale."""
        parts = path_parts(written)
        found = (self.named(parts[-1]) or self.named(unquote(parts[-1]))) if parts else []
        if len(found) < 2 or len(parts) < 2:
            return found
        shared = [_shared_tail(parts[:-1], picture.parts[:-1]) for picture in found]
        most = max(shared)
        return [picture for picture, length in zip(found, shared, strict=True) if length == most]

    def _distance(self, first: Path, second: Path) -> int:
        """How many folder names two paths do not share, in any order."""
        one, other = (
            Counter(split_in(name) or folded(name) for name in self.survey.folder_names(path))
            for path in (first, second)
        )
        return ((one - other) + (other - one)).total()

    def _folder_role(self, folder: Path) -> tuple[bool, bool]:
        names = self.survey.folder_names(folder)
        return any(map(holds_masks, names)), not any(holds_pictures(Path(name)) for name in names)

    def pair(self, labels: Labels) -> Pairing:
        pairing, folder_of = Pairing(labels), self.survey.folder_of
        pairs: list[tuple[Annotation, Path]] = []
        for annotation, found in self._candidates(labels):
            best = self._best(annotation, found) if len(found) > 1 else found
            if not best:
                pairing.orphans.append(annotation)
            elif all(same_file(best[0], other) for other in best[1:]):
                pairs += [(annotation, picture) for picture in (best if labels.one_file_a_picture else best[:1])]
            else:
                pairing.ambiguous.append((annotation, best))
        links = {(folder_of[annotation.file], folder_of[picture]) for annotation, picture in pairs}
        nearest_pictures: dict[Path, int] = {}
        nearest_labels: dict[Path, int] = {}
        for source, target in sorted(links, key=lambda link: -self.distance(*link)):
            nearest_pictures[source] = nearest_labels[target] = self.distance(source, target)
        for annotation, picture in pairs:
            source, target = folder_of[annotation.file], folder_of[picture]
            if self.distance(source, target) > max(nearest_pictures[source], nearest_labels[target]):
                # Both folders have a closer partner: this is a namesake in another batch.
                pairing.orphans.append(annotation)
            else:
                pairing.claims.setdefault(picture, []).append(annotation)
        if labels.one_file_a_picture:
            self._keep_nearest(pairing)
        else:
            self._keep_own_split(pairing)
        return pairing

    def _candidates(self, labels: Labels) -> list[tuple[Annotation, list[Path]]]:
        if not labels.one_file_a_picture:
            return [(annotation, self.at(annotation.picture)) for annotation in labels.annotations]
        # The name inside a file goes stale when files are renamed or copied, so the file's own name comes first.
        by_file = [(each, self._in_split(each, self.named(each.file.stem))) for each in labels.annotations]
        taken = {picture for _, found in by_file for picture in found}
        return [
            (
                each,
                found or [picture for picture in self._in_split(each, self.at(each.picture)) if picture not in taken],
            )
            for each, found in by_file
        ]

    def _in_split(self, annotation: Annotation, found: list[Path]) -> list[Path]:
        folder_of = self.survey.folder_of
        split = self.split_of(folder_of[annotation.file])
        return [picture for picture in found if split is None or self.split_of(folder_of[picture]) in (None, split)]

    def _best(self, annotation: Annotation, found: list[Path]) -> list[Path]:
        source = self.survey.folder_of[annotation.file]
        split = annotation.split or self.split_of(source)
        written = [folded(part) for part in path_parts(annotation.picture)[-1:]]

        def rank(picture: Path) -> tuple[int, ...]:
            folder = self.survey.folder_of[picture]
            masks, unnamed = self._role(folder)
            elsewhere = split is not None and self.split_of(folder) != split
            return masks, elsewhere, self.distance(source, folder), [folded(picture.name)] != written, unnamed

        ranks = [rank(picture) for picture in found]
        best = min(ranks)
        return [picture for picture, each in zip(found, ranks, strict=True) if each == best]

    def _keep_nearest(self, pairing: Pairing) -> None:
        folder_of = self.survey.folder_of
        for picture, claims in pairing.claims.items():
            if len(claims) > 1:
                distances = [self.distance(folder_of[each.file], folder_of[picture]) for each in claims]
                nearest = [each for each, far in zip(claims, distances, strict=True) if far == min(distances)]
                pairing.overruled += [
                    each for each in claims if not same_shapes(each, nearest[0]) and each not in nearest
                ]
                pairing.claims[picture] = nearest

    def _keep_own_split(self, pairing: Pairing) -> None:
        """val/1.jpg is not the 1.jpg that train.json lists, if val.json lists it too and labels it differently."""
        for picture, claims in pairing.claims.items():
            split = self.split_of(self.survey.folder_of[picture])
            if len(claims) > 1 and split and (own := [each for each in claims if each.split == split]):
                strays = [each for each in claims if each.split not in (None, split) and not same_shapes(each, own[0])]
                pairing.orphans += strays
                pairing.claims[picture] = [each for each in claims if each not in strays]


def _shared_tail(first: list[str], second: tuple[str, ...]) -> int:
    alike = [folded(one) == folded(other) for one, other in zip(reversed(first), reversed(second), strict=False)]
    return [*alike, False].index(False)


def same_file(first: Path, second: Path) -> bool:
    return first.is_file() and second.is_file() and filecmp.cmp(first, second, shallow=False)


def same_shapes(first: Annotation, second: Annotation) -> bool:
    tolerance = 1e-3 if first.relative else 0.51
    return len(first.shapes) == len(second.shapes) and all(
        one.name == other.name
        and all(abs(a - b) <= tolerance for a, b in zip(one.box_xyxy, other.box_xyxy, strict=True))
        for one, other in zip(sorted(first.shapes), sorted(second.shapes), strict=True)
    )
