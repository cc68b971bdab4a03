"""A run's folder: its settings, checkpoint, history and model. Each file is replaced whole."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from grpedge.errors import InputError, UsageError
from grpedge.files import write_whole

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Epoch:
    """The times count from the first step, over every resume. The scores are None without a validation."""

    epoch: int
    box_loss: float
    object_loss: float
    class_loss: float
    seconds: float
    cpu_seconds: float
    map50: float | None = None
    map50_95: float | None = None

    @property
    def fitness(self) -> float:
        return -1.0 if self.map50 is None or self.map50_95 is None else self.map50 + self.map50_95


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """`digest` stands for the labels, the card and the recipe: all that must stay the same for a resume to be exact."""

    digest: str
    history: list[Epoch]
    tensors: Mapping[str, Tensor]
    scaler: dict[str, Any]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings = path / "run.json"
        self.checkpoint = path / "checkpoint.safetensors"
        self.history = path / "history.json"
        self.plot = path / "losses.png"
        self.model = path / "model.grp"

    @classmethod
    def numbered(cls, path: Path) -> RunFolder:
        """Claim the first of `path`, `path-2`, `path-3`... that does not exist."""
        for number in count(1):
            candidate = path if number == 1 else path.with_name(f"{path.name}-{number}")
            try:
                candidate.mkdir(parents=True)
            except FileExistsError:
                continue
            return cls(candidate)
        raise AssertionError

    def refuse_used(self) -> None:
        for file in (self.settings, self.checkpoint, self.history, self.plot, self.model):
            if file.exists():
                raise UsageError(
                    f"{file} already exists: continue that run with --resume {self.path}, choose another --out, "
                    "or pass --overwrite"
                )

    def begin(self, settings: Mapping[str, Any]) -> None:
        self.checkpoint.unlink(missing_ok=True)
        write_whole(self.settings, json.dumps({"format_version": FORMAT_VERSION, **settings}, indent=2))

    def read_settings(self) -> dict[str, Any]:
        if not self.settings.is_file():
            raise InputError(f"{self.path} is not the folder of a run: it has no {self.settings.name}")
        return _versioned(self.settings.read_bytes(), self.settings)

    def write_history(self, history: Sequence[Epoch]) -> None:
        epochs = [asdict(epoch) for epoch in history]
        write_whole(
            self.history, json.dumps({"format_version": FORMAT_VERSION, "epochs": epochs}, indent=1), durable=False
        )

    def write_checkpoint(self, checkpoint: Checkpoint) -> None:
        facts = {
            "digest": checkpoint.digest,
            "history": list(map(asdict, checkpoint.history)),
            "scaler": checkpoint.scaler,
        }
        tensors = {name: value.cpu().contiguous() for name, value in checkpoint.tensors.items()}
        write_whole(
            self.checkpoint, save(tensors, {"grpedge_run": json.dumps({"format_version": FORMAT_VERSION, **facts})})
        )

    def read_checkpoint(self) -> Checkpoint | None:
        if not self.checkpoint.exists():
            return None
        try:
            with safe_open(self.checkpoint, "pt") as file:
                facts = _versioned(file.metadata()["grpedge_run"], self.checkpoint)
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            return Checkpoint(facts["digest"], [Epoch(**epoch) for epoch in facts["history"]], tensors, facts["scaler"])
        except (SafetensorError, KeyError, TypeError) as error:
            raise InputError(
                f"{self.checkpoint} is damaged ({error}): start a new run with --from {self.model}"
            ) from error


def _versioned(text: str | bytes, file: Path) -> dict[str, Any]:
    try:
        fields: dict[str, Any] = json.loads(text)
        version = fields.pop("format_version")
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise InputError(f"{file} is damaged: {error}") from error
    if version != FORMAT_VERSION:
        raise InputError(f"{file} has format {version}, and this grpedge reads {FORMAT_VERSION}: upgrade grpedge")
    return fields
