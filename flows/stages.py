"""Collecting a command's stages, and what each one reads. Nothing heavy is imported, and nothing is run."""

from dataclasses import dataclass
from typing import Any

from flipdial.storage import Location
from tasks.stage import Stage


@dataclass(frozen=True)
class Source:
    """What stages read: an earlier stage's result, or the user's files with a fingerprint of their content."""

    origin: Stage | Location | dict[str, Location]
    content: Any = None


class Stages(list[Stage]):
    """In the order that they were added, which is one that they can run in."""

    def add(
        self,
        kind: str,
        *modules: str,
        task: str = "",
        label: str = "",
        on_ray: bool = False,
        content: Any = None,
        context: dict[str, Any] | None = None,
        **arguments: Any,
    ) -> Stage:
        """arguments: those of the stage's task. Stages and sources are its inputs, and the rest its settings."""
        settings, inputs, contents, context = {}, {}, {"": content}, dict(context or {})
        for name, argument in arguments.items():
            origin = argument.origin if isinstance(argument, Source) else argument
            if isinstance(origin, Stage):
                inputs[name] = origin
            elif isinstance(argument, Source):
                context[name], contents[name] = origin, argument.content
            else:
                settings[name] = argument
        self.append(Stage(kind, task or f"stages:{kind}", modules, label, settings, context, contents, inputs, on_ray))
        return self[-1]
