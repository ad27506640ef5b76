"""Everything that training needs in order to carry on, in one safetensors file."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.optim import Optimizer

FILE = "state.safetensors"


@dataclass
class TrainingState:
    """sums: this epoch's objective, CE, KL and rounds so far. best: the weights after `best_epoch`."""

    step: int = 0
    sums: list[float] = field(default_factory=lambda: [0.0] * 4)
    curves: list[dict[str, float]] = field(default_factory=list)
    best_epoch: int = 0
    best: dict[str, Tensor] = field(default_factory=dict)


def save_checkpoint(folder: Path, state: TrainingState, model: nn.Module, optimisers: list[Optimizer]) -> None:
    groups = {"model": model.state_dict(), "best": state.best}
    for number, optimiser in enumerate(optimisers):
        groups |= {f"{number}.{index}": values for index, values in optimiser.state_dict()["state"].items()}
    tensors = {
        f"{group}/{name}": value.to("cpu", copy=True).contiguous()
        for group, values in groups.items()
        for name, value in values.items()
    }
    save_file(tensors, folder / FILE, {"state": json.dumps(vars(state) | {"best": {}})})


def load_checkpoint(folder: Path, model: nn.Module, optimisers: list[Optimizer]) -> TrainingState:
    groups: dict[str, dict[str, Tensor]] = {"best": {}}
    with safe_open(folder / FILE, "pt") as stored:
        state = TrainingState(**json.loads(stored.metadata()["state"]))
        for key in stored.keys():  # noqa: SIM118 (not a dict)
            group, name = key.split("/", 1)
            groups.setdefault(group, {})[name] = stored.get_tensor(key).clone()
    model.load_state_dict(groups.pop("model"))
    state.best = groups.pop("best")
    for number, optimiser in enumerate(optimisers):
        own = {int(group.split(".")[1]): groups[group] for group in groups if group.startswith(f"{number}.")}
        optimiser.load_state_dict(optimiser.state_dict() | {"state": own})
    return state
