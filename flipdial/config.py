"""A run's settings: a preset, then a YAML file, then `--set`, each overriding the one before."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import Field, dataclass, field, fields, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml

from flipdial import settings as defaults
from flipdial.errors import UserError
from flipdial.models.card import ModelCard
from flipdial.models.registry import VARIANTS
from flipdial.presets import PRESETS, WITH_A_BASE
from flipdial.settings import Recipe

SECTIONS = ("scenes", "split", "vocab", "word2vec", "candidates", "evaluate", "mnist", "guesswhat", "guesswhich")
RECIPE_PARTS = ("model", "train", "features")
BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


@dataclass(frozen=True)
class Settings:
    scenes: defaults.SceneSettings = field(default_factory=defaults.SceneSettings)
    split: defaults.SplitSettings = field(default_factory=defaults.SplitSettings)
    vocab: defaults.VocabSettings = field(default_factory=defaults.VocabSettings)
    word2vec: defaults.Word2VecSettings = field(default_factory=defaults.Word2VecSettings)
    candidates: defaults.CandidateSettings = field(default_factory=defaults.CandidateSettings)
    evaluate: defaults.EvaluateSettings = field(default_factory=defaults.EvaluateSettings)
    mnist: defaults.MnistSettings = field(default_factory=defaults.MnistSettings)
    guesswhat: defaults.GuessWhatSettings = field(default_factory=defaults.GuessWhatSettings)
    guesswhich: defaults.GuessWhichSettings = field(default_factory=defaults.GuessWhichSettings)
    recipes: dict[str, Recipe] = field(
        default_factory=lambda: {name: Recipe(variant.defaults) for name, variant in VARIANTS.items()}
    )


def load_settings(
    preset: str, file: Path | None = None, assignments: Sequence[str] = (), saved: Iterable[ModelCard] = ()
) -> Settings:
    """saved: models to fine-tune. Their own sizes and image encoders take the place of the preset's."""
    settings = override(Settings(), _flatten(PRESETS[preset]), f"preset {preset}")
    for card in saved:
        recipe = replace(card.recipe, train=settings.recipes[card.variant].train)
        settings = _replaced(settings, ("recipes", card.variant), recipe)
    own = [(str(file), _exact_epochs(_flatten(_read_yaml(file))))] if file else []
    own.append(("--set", _exact_epochs(map(_assignment, assignments))))

    def with_own(settings: Settings) -> Settings:
        for source, changes in own:
            settings = override(settings, changes, source)
        return settings

    chosen = with_own(settings)
    transformer = chosen.recipes["transformer"].model
    if isinstance(transformer, defaults.TransformerSettings) and transformer.base:
        return with_own(override(settings, _flatten(WITH_A_BASE.get(preset, {})), f"preset {preset}"))
    return chosen


def override(settings: Settings, changes: Iterable[tuple[str, Any]], source: str) -> Settings:
    """Within one source, a setting for one variant beats the same setting for all, whichever comes first."""
    targets = _targets(settings)
    for key, value in sorted(changes, key=lambda change: change[0].split(".")[0] in VARIANTS):
        if key not in targets:
            raise UserError(f"{source}: there is no setting {key!r}. Did you mean {_nearest_key(key, targets)!r}?")
        for path, setting in targets[key]:
            try:
                settings = _replaced(settings, path, _parse(value, setting))
            except ValueError as error:
                raise UserError(f"{source}: {key} is {value!r}, but must be {error}") from None
    return settings


def nearest(word: str, choices: Iterable[str]) -> str:
    return get_close_matches(word, list(choices), n=1, cutoff=0)[0]


def _exact_epochs(changes: Iterable[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Whoever gives a number of epochs means that many, and not more on small data."""
    changes = list(changes)
    owners = [owner for owner in ("train", *VARIANTS) if f"{owner}.epochs" in dict(changes)]
    return [*((f"{owner}.min_steps", 0) for owner in owners), *changes]


def _nearest_key(key: str, known: Iterable[str]) -> str:
    if "." not in key:  # most likely meant for all variants
        return nearest(key, [name for part in RECIPE_PARTS for name in known if name == f"{part}.{key}"] or known)
    return nearest(key, [name for name in known if name.endswith(key[key.rindex(".") :])] or known)


def _targets(settings: Settings) -> dict[str, list[tuple[tuple[str, ...], Field[Any]]]]:
    """For each key, the places in `settings` that it sets."""
    targets: dict[str, list[tuple[tuple[str, ...], Field[Any]]]] = {}
    for section in SECTIONS:
        for setting in fields(getattr(settings, section)):
            targets[f"{section}.{setting.name}"] = [((section, setting.name), setting)]
    for variant, recipe in settings.recipes.items():
        for part in RECIPE_PARTS:
            for setting in fields(getattr(recipe, part)):
                for key in (f"{part}.{setting.name}", f"{variant}.{setting.name}"):
                    targets.setdefault(key, []).append((("recipes", variant, part, setting.name), setting))
    return targets


def _replaced(holder: Any, path: Sequence[str], value: Any) -> Any:
    if not path:
        return value
    if isinstance(holder, dict):
        return holder | {path[0]: _replaced(holder[path[0]], path[1:], value)}
    return replace(holder, **{path[0]: _replaced(getattr(holder, path[0]), path[1:], value)})


def _parse(value: Any, setting: Field[Any]) -> Any:
    """Raises a ValueError that says what the setting takes."""
    if isinstance(value, list):
        raise ValueError("a single value")
    text = str(value).strip()
    if setting.type is str:
        path = Path(os.path.expanduser(text))
        # Ray's workers run in another directory.
        return str(path.resolve()) if text and setting.metadata.get("path") and path.exists() else text
    if setting.type is bool:
        if text.lower() not in BOOLEANS:
            raise ValueError("true or false")
        return BOOLEANS[text.lower()]
    if get_origin(setting.type) is Literal:
        choices = {choice.lower(): choice for choice in get_args(setting.type)}
        if text.lower() not in choices:
            raise ValueError(f"one of {', '.join(get_args(setting.type))}")
        return choices[text.lower()]

    low, high, whole = setting.metadata["low"], setting.metadata.get("high", math.inf), setting.type is int
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not (math.isfinite(number) and low <= number <= high) or (whole and not number.is_integer()):
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"a {'whole ' * whole}number {bounds}")
    return int(number) if whole else number


def _assignment(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise UserError(f"--set takes KEY=VALUE, as in --set train.epochs=5, but was given {text!r}")
    return key.strip(), value


def _read_yaml(file: Path) -> dict[str, Any]:
    try:
        # Values stay text, so that each is read by its setting's type, as with --set.
        document = yaml.load(file.read_bytes(), yaml.BaseLoader)
    except OSError as error:
        raise UserError(f"{file}: {error.strerror}") from None
    except yaml.YAMLError as error:
        raise UserError(f"{file}: not valid YAML: {' '.join(str(error).split())}") from None
    if document and not isinstance(document, dict):
        raise UserError(f"{file}: expected settings by name, as in 'train: {{epochs: 5}}'")
    return document or {}


def _flatten(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        elif value != "" or prefix or "." in key:  # a section whose lines are all commented out is no error
            yield f"{prefix}{key}", value
