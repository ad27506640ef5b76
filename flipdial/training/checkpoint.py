"""Everything that training needs in order to carry on, in one safetensors file for each checkpoint."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.optim import Optimizer

from flipdial.storage import Location, copy_file, make_folder, matching, remove, replacing


@dataclass
class TrainingState:
    """sums: this epoch's objective, CE, KL and rounds so far. best: the weights after `best_epoch`."""

    step: int = 0
    sums: list[float] = field(default_factory=lambda: [0.0] * 4)
    curves: list[dict[str, float]] = field(default_factory=list)
    best_epoch: int = 0
    best: dict[str, Tensor] = field(default_factory=dict)


class Checkpoints:
    """The last two are kept, so that one that turns out damaged costs little."""

    def __init__(self, folder: Location, model: nn.Module, optimisers: list[Optimizer]) -> None:
        self.folder, self.model, self.optimisers = folder, model, optimisers
        self.latest: Location | None = None

    def save(self, state: TrainingState) -> None:
        groups = {"model": self.model.state_dict(), "best": state.best}
        for number, optimiser in enumerate(self.optimisers):
            groups |= {f"{number}.{index}": values for index, values in optimiser.state_dict()["state"].items()}
        tensors = {
            f"{group}/{name}": value.to("cpu", copy=True).contiguous()
            for group, values in groups.items()
            for name, value in values.items()
        }
        make_folder(self.folder)
        with replacing(file := self.folder / f"step-{state.step:09}.safetensors") as draft:
            save_file(tensors, draft, {"state": json.dumps(vars(state) | {"best": {}})})
        kept, self.latest = (file.name, self.latest and self.latest.name), file
        for other in self.folder.iterdir():
            if other.name not in kept:
                remove(other)

    def restore(self) -> TrainingState:
        """Load the newest whole checkpoint into the model and the optimisers. Without one, training is at its start."""
        for file in reversed(matching(self.folder, "step-*.safetensors")):
            with TemporaryDirectory() as scratch:
                if not isinstance(local := file, Path):
                    copy_file(file, local := Path(scratch, file.name))
                try:
                    state = self._load(local)
                except SafetensorError:
                    continue
            self.latest = file
            return state
        return TrainingState()

    def _load(self, file: Path) -> TrainingState:
        groups: dict[str, dict[str, Tensor]] = {"best": {}}
        with safe_open(file, "pt") as stored:
            state = TrainingState(**json.loads(stored.metadata()["state"]))
            for key in stored.keys():  # noqa: SIM118 (not a dict)
                group, name = key.split("/", 1)
                groups.setdefault(group, {})[name] = stored.get_tensor(key).clone()
        self.model.load_state_dict(groups.pop("model"))
        state.best = groups.pop("best")
        for number, optimiser in enumerate(self.optimisers):
            own = {int(group.split(".")[1]): groups[group] for group in groups if group.startswith(f"{number}.")}
            optimiser.load_state_dict(optimiser.state_dict() | {"state": own})
        return state
