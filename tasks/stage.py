"""One piece of work, and the key that says whether it has been done."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, get_args

from flipdial.storage import Location
from tasks.fingerprints import code_fingerprint, fingerprint

Kind = Literal[
    "scenes", "tokenize", "vocab", "word2vec", "candidates", "summary", "features", "train", "evaluate", "report"
]
KINDS: tuple[str, ...] = get_args(Kind)
GAME_KINDS = ("games", "relabel", "fit", "play")


@dataclass(frozen=True, eq=False)
class Stage:
    """kind: its name for --only and --force. task: its function in `tasks`, as MODULE:NAME.
    settings: arguments of the task that are part of the key. context: arguments that are not, such as paths.
    content: fingerprints of what it reads from outside the store.
    modules: the library code that it runs. inputs: the stages whose folders the task is given, by argument.
    """

    kind: str
    task: str
    modules: tuple[str, ...]
    label: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    context: dict[str, Any] = field(default_factory=dict)
    content: Any = None
    inputs: dict[str, "Stage"] = field(default_factory=dict)
    on_ray: bool = False

    @property
    def name(self) -> str:
        return f"{self.kind} {self.label}".strip()

    @property
    def needs_slot(self) -> bool:
        """Extraction has the whole cluster to itself. The other stages on Ray share it."""
        return self.on_ray and self.kind != "features"

    @cached_property
    def intent(self) -> str:
        """Covers the settings and data of this stage and the earlier ones, and none of their code."""
        return fingerprint(self.task, self.settings, self.content, {name: s.intent for name, s in self.inputs.items()})

    def key(self, inputs: dict[str, Location]) -> str:
        """inputs: the folders, which are named by their keys, that it will read."""
        version = fingerprint(code_fingerprint(self.modules), {name: folder.name for name, folder in inputs.items()})
        return f"{self.intent}-{version}"
