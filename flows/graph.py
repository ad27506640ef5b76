"""Which stages a command consists of, and what each one reads. Nothing heavy is imported, and nothing is run."""

from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from flipdial.config import Settings
from flipdial.data.folder import DataFolder
from flipdial.models.card import ModelCard
from flipdial.models.registry import VARIANTS
from flipdial.settings import FeatureSettings, ModelSettings, Recipe
from flipdial.storage import Location, absolute
from tasks.fingerprints import FileFacts, code_fingerprint, fingerprint
from tasks.stage import KINDS, Stage
from tasks.store import Store, result_files

EXTRACTION = ("flipdial.data.encoders", "flipdial.data.shards")


@dataclass(frozen=True)
class Source:
    """A folder that stages read: an earlier stage's result, or one of the user's with a fingerprint of its content."""

    origin: Stage | Location
    content: Any = None


@dataclass
class Graph:
    """The stages of one command. Without `data`, it draws scenes."""

    data: DataFolder | None
    settings: Settings
    store: Store
    facts: FileFacts
    stages: list[Stage] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._scenes = None if self.data else self._add("scenes", "flipdial.data.scenes", settings=self.settings.scenes)
        has_train = not self.data or self.data.find_dialogues("train")
        self._train = self._tokenize("train", dev=self.settings.dev) if has_train else None
        self._tokens = self._tokenize("val", train=self._train)
        self._candidates = self._add(
            "candidates", "flipdial.data.candidates", tokens=self._tokens, settings=self.settings.candidates
        )

    def in_order(self) -> list[Stage]:
        return sorted(self.stages, key=lambda stage: KINDS.index(stage.kind))

    def add_training(self, recipes: dict[str, tuple[str, Recipe]]) -> None:
        """recipes: each model's variant and settings, by the model's name."""
        settings, precomputed = self.settings, bool(self.data and self.data.has_precomputed_features())
        if self.data:
            self.data.dialogues("train")  # the error, if there is none
        train = self._train
        vocabulary = self._add("vocab", "flipdial.data.vocabulary", tokens=train, settings=settings.vocab)
        file = settings.word2vec.file and self.facts.digest(Path(settings.word2vec.file))
        vectors = self._add(
            "word2vec",
            "flipdial.data.word2vec",
            content=file,
            tokens=self._tokens if file else train,
            settings=settings.word2vec,
        )
        upstream = {section: asdict(getattr(settings, section)) for section in ("dev", "vocab", "word2vec")}

        models = {}
        for name, (variant, recipe) in recipes.items():
            if precomputed or not recipe.model.image:  # then no encoder is used, and changing it retrains nothing
                recipe = replace(recipe, features=FeatureSettings())
            features = self._features(recipe, precomputed, ("train", "val"))
            trained = self._add(
                "train",
                "flipdial.training.loop",
                VARIANTS[variant].module,
                label=name,
                on_ray=True,
                content=self._named_folders(recipe.model),
                context={"upstream": upstream},
                variant=variant,
                recipe=recipe,
                dev=settings.dev,
                precomputed_features=precomputed,
                tokens=train,
                vocabulary=vocabulary,
                vectors=vectors,
                **features,
            )
            models[name] = variant, Source(trained), features
        self._add_results(models, Source(vectors))

    def add_saved(self, folders: dict[str, Path]) -> None:
        """Evaluate saved models. S_w2v uses the first one's word vectors for all, so that they can be compared."""
        models = {}
        splits = ("val",) if self.settings.evaluate.split == "val" else ("train",)
        for name, folder in folders.items():
            card = ModelCard.load(folder)
            saved = Source(folder.absolute(), self._digests(folder))
            models[name] = card.variant, saved, self._features(card.recipe, card.precomputed_features, splits)
        self._add_results(models, next(iter(models.values()))[1])

    def _files(self, split: str) -> Source:
        """The data folder, as far as one split's dialogues and annotations go."""
        if self.data is None:
            assert self._scenes
            return Source(self._scenes)
        files = [self.data.dialogues(split), self.data.dense_annotations(split) if split == "val" else None]
        return Source(self.data.path, [file and self.facts.digest(file) for file in files])

    def _digests(self, folder: Path) -> list[str]:
        return [self.facts.digest(file) for file in result_files(folder) if file.is_file()]

    def _named_folders(self, settings: ModelSettings) -> list[list[str]]:
        """The content of the folders that a model's settings name, such as a pretrained base."""
        names = [getattr(settings, setting.name) for setting in fields(settings) if setting.metadata.get("path")]
        return [self._digests(Path(name)) for name in names if name and Path(name).is_dir()]

    def _tokenize(self, split: str, **arguments: Any) -> Stage:
        return self._add(
            "tokenize",
            "flipdial.data.splits",
            task=f"tokenize_{split}",
            label=split,
            data=self._files(split),
            **arguments,
        )

    def _add_results(self, models: dict[str, tuple[str, Source, dict[str, Any]]], vectors: Source) -> None:
        shared: dict[str, Any] = {"tokens": self._tokens, "candidates": self._candidates, "vectors": vectors}
        scoring: dict[str, Any] = shared | {"settings": self.settings.evaluate}
        for name, (variant, model, features) in models.items():
            modules = "flipdial.evaluation.evaluator", VARIANTS[variant].module
            shared[f"model {name}"] = model
            shared[f"evaluation {name}"] = self._add(
                "evaluate", *modules, label=name, on_ray=True, model=model, **scoring, **features
            )
        if self._train:
            shared["evaluation baselines"] = self._add(
                "evaluate", "flipdial.evaluation.baselines", task="baselines", label="baselines", **scoring
            )
        title = absolute(self.data.path).name if self.data else "drawn scenes"
        self._add(
            "report",
            "flipdial.evaluation.report",
            content=list(models),
            title=title,
            split=self.settings.evaluate.split,
            data=self._files("val"),
            **shared,
        )

    def _features(self, recipe: Recipe, precomputed: bool, splits: tuple[str, ...]) -> dict[str, Any]:
        """The `features` argument of a model's stages, if it takes images."""
        if not recipe.model.image:
            return {}
        label = "precomputed" if precomputed else f"{recipe.features.encoder} {recipe.features.image_size}px"
        if made := [stage for stage in self.stages if (stage.kind, stage.label) == ("features", label)]:
            return {"features": made[0]}

        # Keyed by the images and not by the dialogues about them, so that editing text extracts nothing.
        images = self._files("val")
        if self.data:
            wanted = {file: self.facts.image_ids(file) for file in map(self.data.dialogues, splits)}
            ids = sorted({image_id for ids in wanted.values() for image_id in ids})
            if precomputed:
                images = Source(self.data.path, fingerprint(ids, self.facts.digest(self.data.precomputed_features())))
            else:
                stamps = sorted(map(self.data.stamp, self.data.images(set(ids)).values()))
                images = Source(self.data.path, fingerprint(ids, stamps))
        if precomputed:
            stage = self._add(
                "features",
                "flipdial.data.features",
                task="precomputed_features",
                label=label,
                data=images,
                splits=splits,
            )
        else:
            place = str(absolute(self.data.path)) if self.data else self.settings.scenes
            shards = self.store.shards(fingerprint(place, recipe.features, code_fingerprint(EXTRACTION)))
            stage = self._add(
                "features",
                *EXTRACTION,
                label=label,
                on_ray=True,
                context={"shards": shards},
                data=images,
                splits=splits,
                settings=recipe.features,
            )
        return {"features": stage}

    def _add(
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
        self.stages.append(Stage(kind, task or kind, modules, label, settings, context, contents, inputs, on_ray))
        return self.stages[-1]
