"""One training step, and all the state that it changes."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from grpedge.errors import GrpEdgeError
from grpedge.graph.card import Card
from grpedge.nn.network import Network
from grpedge.training.batches import Batch
from grpedge.training.loss import DetectionLoss
from grpedge.training.machine import Machine
from grpedge.training.norm_silu import fuse_for_cpu
from grpedge.training.optimizers import Average, make_optimizers
from grpedge.training.recipe import Recipe

_LARGEST_GRADIENT_NORM = 10.0
_SMALLEST_LOSS_SCALE = 2.0**-8


class DivergedError(GrpEdgeError):
    """The loss or a gradient is not finite. The step was not applied."""


class Learner:
    """Trains `network` in place. `average.network` is the one to validate and keep."""

    def __init__(
        self, network: Network, card: Card, recipe: Recipe, machine: Machine, teacher: Network | None = None
    ) -> None:
        self._machine = machine
        self._network = _placed(network, machine).train().requires_grad_(True)
        self._teacher = None if teacher is None else _placed(teacher, machine).eval()
        self.average = Average(network, recipe.averaged)
        self.kernels = _speed_up(network, card, recipe, machine)
        self._forward = network if machine.world == 1 else nn.parallel.DistributedDataParallel(network)
        self._loss = DetectionLoss(card.heads, recipe, machine.device)
        self._norms = {
            module: module.momentum or 0 for module in network.modules() if isinstance(module, nn.BatchNorm2d)
        }
        self._weights = list(network.parameters())
        matrix_dtype = torch.bfloat16 if machine.dtype == torch.bfloat16 else torch.float32
        self._optimizers = make_optimizers(network, recipe, matrix_dtype)
        self._scaler = torch.amp.GradScaler(machine.device.type, 2.0**10, enabled=machine.dtype == torch.float16)

    def step(self, batch: Batch, step: int, rate: float) -> Tensor:
        """Learn from one batch. Returns the loss terms, averaged over the processes."""
        for norm, momentum in self._norms.items():
            # A plain mean at first, or a short run would end with the statistics that it began with.
            norm.momentum = max(momentum, 1 / (step + 1))
        batch = batch.to(self._machine.device)
        canvas = batch.canvas()
        if self._machine.on_gpu:
            canvas = canvas.contiguous(memory_format=torch.channels_last)
        with self._machine.autocast():
            outputs = self._forward(canvas)
            with torch.no_grad():
                taught = None if self._teacher is None else self._teacher(canvas)
        terms = self._loss(outputs, batch, taught)
        self._scaler.scale(terms.sum()).backward()
        for optimizer in self._optimizers:
            self._scaler.unscale_(optimizer)
        length = nn.utils.clip_grad_norm_(self._weights, _LARGEST_GRADIENT_NORM, foreach=True)
        terms = self._machine.mean(terms.detach().clone())
        if (terms.sum() + length).isfinite():
            for optimizer in self._optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = rate
                optimizer.step()
            self.average.update(step)
        elif not terms.sum().isfinite():
            raise DivergedError("the loss is not finite")
        # In float16 a gradient overflows now and then by design: the step is dropped, and the scale halves.
        elif not self._scaler.is_enabled() or self._scaler.get_scale() < _SMALLEST_LOSS_SCALE:
            raise DivergedError("a gradient is not finite")
        self._scaler.update()
        for weight in self._weights:
            weight.grad = None
        return terms

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Every tensor by name, and the loss scale's numbers."""
        tensors = {f"network/{name}": value for name, value in self._network.state_dict().items()}
        tensors |= {f"average/{name}": value for name, value in self.average.network.state_dict().items()}
        for which, optimizer in enumerate(self._optimizers):
            for index, values in optimizer.state_dict()["state"].items():
                tensors |= {f"optimizer{which}/{index}.{name}": value for name, value in values.items()}
        return tensors, self._scaler.state_dict()

    def restore(self, tensors: Mapping[str, Tensor], scaler: dict[str, Any]) -> None:
        parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, value in tensors.items():
            part, _, name = key.partition("/")
            # Fused optimizers expect their state to be laid out as the weights are.
            parts[part][name] = value.contiguous(memory_format=torch.channels_last) if value.ndim == 4 else value
        self._network.load_state_dict(parts["network"])
        self.average.network.load_state_dict(parts["average"])
        for which, optimizer in enumerate(self._optimizers):
            state: dict[int, dict[str, Tensor]] = defaultdict(dict)
            for key, value in parts[f"optimizer{which}"].items():
                index, _, name = key.partition(".")
                state[int(index)][name] = value
            optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
        if scaler:
            self._scaler.load_state_dict(scaler)


def _placed(network: Network, machine: Machine) -> Network:
    return network.to(machine.device, memory_format=torch.channels_last)  # type: ignore[call-overload, no-any-return]


def _speed_up(network: Network, card: Card, recipe: Recipe, machine: Machine) -> str:
    if not machine.on_gpu:
        return fuse_for_cpu(network)
    from grpedge.nn.ops import accelerate

    shape = recipe.batch // machine.world, 3, card.size.height, card.size.width
    canvas = torch.empty(shape, device=machine.device, memory_format=torch.channels_last)
    return accelerate(network, canvas, None if machine.dtype == torch.float32 else machine.dtype).reason
