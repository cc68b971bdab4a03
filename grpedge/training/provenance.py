"""What a model's card says of where its weights come from: credit, licence, and the pictures that it has seen."""

from collections.abc import Sequence
from dataclasses import replace

from grpedge.data import Dataset, Sample
from grpedge.data.check import leaked_samples
from grpedge.data.duplicates import find_copies
from grpedge.data.fingerprints import fingerprint_of
from grpedge.graph.card import Card
from grpedge.graph.model import Model
from grpedge.pictures import read_picture


def with_provenance(
    card: Card, dataset: Dataset, start: Model | None, teacher: Model | None, credit: str | None, bit_depth: int | None
) -> Card:
    """Reads every picture, so a damaged one stops a run before its first step."""

    def fingerprints(samples: Sequence[Sample]) -> set[str]:
        return {fingerprint_of(read_picture(sample.path, bit_depth).pixels) for sample in samples}

    roles = {"Started from": start, "Taught by": teacher}
    forebears = {role: model.card for role, model in roles.items() if model is not None}
    trained = fingerprints(dataset.split("train"))
    trained.update(*(forebear.training.get("fingerprints", ()) for forebear in forebears.values()))
    name = dataset.root.resolve().name
    facts = {
        "dataset": name,
        "bit_depth": bit_depth,
        "fingerprints": sorted(trained),
        "val_fingerprints": sorted(fingerprints(dataset.split())),
        "leaked": sorted(fingerprints(_leaked(dataset))),
    }
    origin = [f"Trained on {name}.", *([credit] if credit else [])]
    origin += [f"{role}: [{forebear.origin}]" for role, forebear in forebears.items()]
    licence = " ".join(dict.fromkeys(forebear.licence for forebear in forebears.values() if forebear.licence))
    return replace(card, origin=" ".join(origin), licence=licence, training={**card.training, **facts})


def _leaked(dataset: Dataset) -> list[Sample]:
    """A split that we drew keeps copies together already."""
    return [] if dataset.seeded_split else leaked_samples(dataset.samples, find_copies(dataset.samples))
