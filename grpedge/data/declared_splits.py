"""The split that a set's own files give each picture: by data.yaml, by folder or file name, or by a list."""

from __future__ import annotations

from collections import defaultdict
from functools import cache
from pathlib import Path

from grpedge.data.boxes import Labelled
from grpedge.data.config import Config
from grpedge.data.dataset import split_named
from grpedge.data.documents import LabelError, read_lines
from grpedge.data.formats.annotation import Annotation
from grpedge.data.pairing import PictureIndex, same_file
from grpedge.data.survey import Survey, path_parts, split_in


def read_list(index: PictureIndex, file: Path) -> list[Path]:
    """The pictures of a list of paths or bare names. Further columns are ignored."""
    try:
        lines = [line.strip('"') for line in read_lines(file) if not line.startswith("#")]
    except LabelError as error:
        index.survey.report("unreadable", "error", file, str(error))
        return []
    found = [index.at(line) or index.at(line.split()[0]) for line in lines if line.strip()]
    split = split_in(file.stem)
    pictures = []
    for namesakes in found:
        own = [path for path in namesakes if index.split_of(index.survey.folder_of[path]) == split]
        pictures += own or namesakes
    if missing := sum(not namesakes for namesakes in found):
        index.survey.report("missing_picture", "warning", file, f"{missing} of its {len(found)} pictures are not there")
    return pictures


def configured_splits(index: PictureIndex, config: Config | None) -> dict[Path, set[str]]:
    splits: dict[Path, set[str]] = defaultdict(set)
    folders: dict[Path, set[str]] = defaultdict(set)
    for split, places in config.splits.items() if config else ():
        for place in places:
            if place.is_dir():
                folders[place].add(split)
            elif place.suffix.lower() == ".txt":
                for picture in read_list(index, place):
                    splits[picture].add(split)

    @cache
    def innermost(folder: Path) -> set[str]:
        return next((folders[above] for above in (folder, *folder.parents) if above in folders), set())

    for picture in index.survey.pictures:
        if named := innermost(index.survey.folder_of[picture]):
            splits[picture] |= named
    return dict(splits)


def listed_splits(index: PictureIndex, texts: list[Path]) -> dict[Path, set[str]]:
    """Splits from train.txt and its kin. VOC's lists for other tasks and for single classes are passed over."""
    files = [file for file in texts if split_in(file.stem) and file.parent.name.lower() not in ("action", "layout")]
    files = [file for file in files if file.parent.name.lower() == "main"] or files
    files = [file for file in files if split_named(file.stem)] or files
    renamed = _darknet_names(index.survey)
    splits: dict[Path, set[str]] = defaultdict(set)
    for file in sorted(files, key=lambda file: "trainval" in file.stem.lower()):
        split = renamed.get(file.name.lower()) or split_in(file.stem) or "train"
        for picture in read_list(index, file):
            if "trainval" not in file.stem.lower() or picture not in splits:
                splits[picture].add(split)
    return dict(splits)


def _darknet_names(survey: Survey) -> dict[str, str]:
    """A Darknet .data file says which list is which, often `valid = test.txt`."""
    names: dict[str, str] = {}
    for file in survey.with_suffix(".data"):
        try:
            settings = [line.partition("=") for line in read_lines(file)]
        except LabelError:
            continue  # Checkpoints have this extension too.
        for key, _, value in settings:
            if (split := split_named(key.strip())) and (parts := path_parts(value.strip())):
                names.setdefault(parts[-1].lower(), split)
    return names


def assign_splits(
    index: PictureIndex,
    entries: list[Labelled],
    claims: dict[Path, list[Annotation]],
    configured: dict[Path, set[str]],
    listed: dict[Path, set[str]],
) -> list[Labelled]:
    """Set each entry's split where the files give one. Returns the entries that belong to the set."""
    survey = index.survey

    def by_name(entry: Labelled) -> set[str]:
        annotations = claims.get(entry.path, [])
        if stated := {each.split for each in annotations if each.split}:
            return stated
        folders = [survey.folder_of[path] for path in (entry.path, *(each.file for each in annotations))]
        return set([split for folder in folders if (split := index.split_of(folder))][:1])

    splits = {entry.path: by_name(entry) for entry in entries}
    if covered := set().union(*(configured.get(path, ()) for path in splits)):
        outside = [path for path, named in splits.items() if path not in configured and (named or {"train"}) & covered]
        if outside:
            message = f"{len(outside)} pictures are in no split of the YAML file and are left out"
            survey.report("left_out", "warning", None, f"{message}: {survey.examples(outside)}")
        gone = set(outside)
        splits = {path: configured.get(path, named) for path, named in splits.items() if path not in gone}
    elif listed and len(set().union(*splits.values())) < 2:
        splits = {path: listed.get(path, named) for path, named in splits.items()}
    _drop_sources(survey, splits)
    _report_overlap(survey, splits)
    for entry in entries:
        entry.split = next((name for name in ("val", "test", "train") if name in splits.get(entry.path, ())), None)
    return [entry for entry in entries if entry.path in splits]


def _drop_sources(survey: Survey, splits: dict[Path, set[str]]) -> None:
    """A script that copied pictures into train and val often leaves the whole set lying beside them."""
    placed = {path.name: path for path, named in splits.items() if named}
    loose = [path for path, named in splits.items() if not named and path.name in placed]
    if copied := [path for path in loose if same_file(path, placed[path.name])]:
        message = f"{len(copied)} pictures are in no split but have a copy in one, and are left out"
        survey.report("left_out", "warning", None, f"{message}: {survey.examples(copied)}")
    for path in copied:
        del splits[path]


def _report_overlap(survey: Survey, splits: dict[Path, set[str]]) -> None:
    trained = [path for path, named in splits.items() if "train" in named]
    both = [path for path in trained if len(splits[path]) > 1]
    if both and len(both) == len(trained):
        survey.report("split_overlap", "warning", None, "it validates on its training pictures, so a split is drawn")
        splits.update({path: {"train"} for path in both})
    elif both:
        message = f"{len(both)} pictures are listed for training and held out too; they are only held out"
        survey.report("split_overlap", "warning", None, f"{message}: {survey.examples(both)}")
    if (loose := [path for path, named in splits.items() if not named]) and len(loose) < len(splits):
        message = f"{len(loose)} pictures are in no split and count as training pictures"
        survey.report("no_split", "warning", None, f"{message}: {survey.examples(loose)}")
