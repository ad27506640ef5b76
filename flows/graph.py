"""The stages from dialogues and images to models, scores and a report."""

from dataclasses import asdict, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from flipdial.config import Settings
from flipdial.data.folder import DataFolder
from flipdial.data.holdout import val_images, val_is_in_train
from flipdial.models.card import ModelCard
from flipdial.models.registry import VARIANTS
from flipdial.settings import FeatureSettings, ModelSettings, Recipe
from flipdial.storage import absolute
from flows.stages import Source, Stages
from tasks.fingerprints import FileFacts, code_fingerprint, fingerprint
from tasks.stage import KINDS, Stage
from tasks.store import Store, result_files

EXTRACTION = ("flipdial.data.encoders", "flipdial.data.shards")


class Graph:
    """Each stage is added when it is first asked for. Without `data`, scenes are drawn."""

    def __init__(self, data: DataFolder | None, settings: Settings, store: Store, facts: FileFacts) -> None:
        self.data, self.settings, self.store, self.facts, self.stages = data, settings, store, facts, Stages()
        self._scenes = None if data else self.stages.add("scenes", "flipdial.data.scenes", settings=settings.scenes)
        self._held_out = "test" if settings.evaluate.split == "test" else "val"
        has_train = not data or data.find_dialogues("train") or not data.find_dialogues(self._held_out)
        self._train = self._tokenize("train", "tokenize_train") if has_train else None
        self.tokens = self._tokenize(self._held_out, "tokenize_held_out", split=self._held_out, train=self._train)

    def in_order(self) -> list[Stage]:
        return sorted(self.stages, key=lambda stage: KINDS.index(stage.kind))

    @property
    def train_split(self) -> Stage:
        if self.data:
            self.data.dialogues("train")  # the error, if there is none
        assert self._train
        return self._train

    @cached_property
    def vocabulary(self) -> Stage:
        settings = self.settings.vocab
        if settings.numbers == "auto":  # a user's own text need not be English
            settings = replace(settings, numbers="digits" if self.data and self.data.own_files() else "words")
        return self.stages.add("vocab", "flipdial.data.vocabulary", tokens=self.train_split, settings=settings)

    @cached_property
    def vectors(self) -> Stage:
        settings = self.settings.word2vec
        file = settings.file and self.facts.digest(Path(settings.file))
        tokens = self.tokens if file else self.train_split
        return self.stages.add("word2vec", "flipdial.data.word2vec", content=file, tokens=tokens, settings=settings)

    def add_model(self, name: str, variant: str, recipe: Recipe, tokens: Stage | None = None) -> Stage:
        """tokens: what it is trained on, if not the train split."""
        precomputed = self._takes_precomputed(recipe)
        if precomputed or not recipe.model.image:  # then no encoder is used, and changing it retrains nothing
            recipe = replace(recipe, features=FeatureSettings())
        upstream = {section: asdict(getattr(self.settings, section)) for section in ("split", "vocab", "word2vec")}
        return self.stages.add(
            "train",
            "flipdial.training.loop",
            VARIANTS[variant].module,
            label=name,
            on_ray=True,
            content=self._named_folders(recipe.model),
            context={"upstream": upstream},
            variant=variant,
            recipe=replace(recipe, train=replace(recipe.train, init="")),  # it counts by its content
            split=self.settings.split,
            precomputed_features=precomputed,
            tokens=tokens or self.train_split,
            vocabulary=self.vocabulary,
            vectors=self.vectors,
            init=self._start(recipe),
            **self.features(recipe),
        )

    def add_training(self, recipes: dict[str, tuple[str, Recipe]]) -> None:
        """recipes: each model's variant and settings, by the model's name."""
        models = {
            name: (variant, Source(self.add_model(name, variant, recipe)), self.features(recipe))
            for name, (variant, recipe) in recipes.items()
        }
        starts = {f"model {name}": init for name, (_, recipe) in recipes.items() if (init := self._start(recipe))}
        trained = {name: recipe.model for name, (_, recipe) in recipes.items()}
        self._add_results(models, Source(self.vectors), self._summary(trained, vocabulary=self.vocabulary, **starts))

    def add_saved(self, folders: dict[str, Path]) -> None:
        """Evaluate saved models. S_w2v uses the first one's word vectors for all, so that they can be compared."""
        models = {}
        splits = ("train" if self.settings.evaluate.split == "dev" else self._held_out,)
        for name, folder in folders.items():
            card = ModelCard.load(folder)
            models[name] = (
                card.variant,
                self.saved(folder),
                self.features(card.recipe, card.precomputed_features, splits),
            )
        summary = self._summary({}, **{f"model {name}": model for name, (_, model, _) in models.items()})
        self._add_results(models, next(iter(models.values()))[1], summary)

    def saved(self, model: Path) -> Source:
        return Source(model.absolute(), self._digests(model))

    def files(self, split: str) -> Source:
        """The data folder, as far as one split's dialogues and annotations go."""
        if self.data is None:
            assert self._scenes
            return Source(self._scenes)
        split = self._file_of(split)
        files = [self.data.dialogues(split), None if split == "train" else self.data.dense_annotations(split)]
        content: list[Any] = [file and self.facts.digest(file) for file in files]
        if split == "train" and self._file_of("val") == "train":
            content.append(self._val_images)
        return Source(self.data.path, content)

    def _file_of(self, split: str) -> str:
        return "train" if split == "val" and self.data and val_is_in_train(self.data, self.settings.split) else split

    @cached_property
    def _val_images(self) -> str:
        assert self.data
        image_ids = self.facts.image_ids(self.data.dialogues("train"))
        return fingerprint(sorted(val_images(self.data, self.settings.split, image_ids)))

    def _start(self, recipe: Recipe) -> Source | None:
        return self.saved(Path(recipe.train.init)) if recipe.train.init else None

    def _takes_precomputed(self, recipe: Recipe) -> bool:
        if recipe.train.init:
            return ModelCard.load(Path(recipe.train.init)).precomputed_features
        return bool(self.data and self.data.find_features())

    def _digests(self, folder: Path) -> list[str]:
        return [self.facts.digest(file) for file in result_files(folder) if file.is_file()]

    def _named_folders(self, settings: ModelSettings) -> list[list[str]]:
        """The content of the folders that a model's settings name, such as a pretrained base."""
        names = [getattr(settings, setting.name) for setting in fields(settings) if setting.metadata.get("path")]
        return [self._digests(Path(name)) for name in names if name and Path(name).is_dir()]

    def _tokenize(self, label: str, task: str, **arguments: Any) -> Stage:
        arguments |= {"data": self.files(label), "settings": self.settings.split}
        return self.stages.add("tokenize", "flipdial.data.splits", task=f"stages:{task}", label=label, **arguments)

    def _summary(self, trained: dict[str, ModelSettings], **folders: Any) -> Stage:
        """It reads a model's lengths alone, so other settings are left out of its key."""
        lengths = {name: type(settings)(length=settings.length) for name, settings in trained.items()}
        return self.stages.add("summary", "flipdial.data.summary", tokens=self.tokens, trained=lengths, **folders)

    def _add_results(
        self, models: dict[str, tuple[str, Source, dict[str, Any]]], vectors: Source, summary: Stage
    ) -> None:
        candidates = self.stages.add(
            "candidates",
            "flipdial.data.candidates",
            tokens=self.tokens,
            split=self._held_out,
            settings=self.settings.candidates,
        )
        shared: dict[str, Any] = {"tokens": self.tokens, "candidates": candidates, "vectors": vectors}
        scoring: dict[str, Any] = shared | {"settings": self.settings.evaluate}
        for name, (variant, model, features) in models.items():
            modules = "flipdial.evaluation.evaluator", VARIANTS[variant].module
            shared[f"model {name}"] = model
            shared[f"evaluation {name}"] = self.stages.add(
                "evaluate", *modules, label=name, on_ray=True, model=model, **scoring, **features
            )
        if self._train:
            shared["evaluation baselines"] = self.stages.add(
                "evaluate", "flipdial.evaluation.baselines", task="stages:baselines", label="baselines", **scoring
            )
        title = absolute(self.data.path).name if self.data else "drawn scenes"
        self.stages.add(
            "report",
            "flipdial.evaluation.report",
            content=list(models),
            title=title,
            split=self.settings.evaluate.split,
            data=self.files(self._held_out),
            summary=summary,
            **shared,
        )

    def features(self, recipe: Recipe, precomputed: bool | None = None, splits: tuple[str, ...] = ()) -> dict[str, Any]:
        """The `features` argument of a model's stages, if it takes images. By default, the data's own if it has any."""
        precomputed = self._takes_precomputed(recipe) if precomputed is None else precomputed
        if not recipe.model.image:
            return {}
        label = "precomputed" if precomputed else f"{recipe.features.encoder} {recipe.features.image_size}px"
        if made := [stage for stage in self.stages if (stage.kind, stage.label) == ("features", label)]:
            return {"features": made[0]}

        # Keyed by the images and not by the dialogues about them, so that editing text extracts nothing.
        own = self.data.own_files() if self.data else {}
        splits = tuple(dict.fromkeys(map(self._file_of, splits or ("train", "val", *own))))
        images = self.files(splits[0])
        if self.data:
            wanted = {file: self.facts.image_ids(file) for file in map(self.data.dialogues, splits)}
            ids = sorted({image_id for ids in wanted.values() for image_id in ids})
            if precomputed:
                images = Source(self.data.path, fingerprint(ids, [*map(self.facts.digest, self.data.features())]))
            else:
                stamps = sorted(map(self.data.stamp, self.data.images(set(ids)).values()))
                images = Source(self.data.path, fingerprint(ids, stamps))
        if precomputed:
            stage = self.stages.add(
                "features",
                "flipdial.data.precomputed",
                task="stages:precomputed_features",
                label=label,
                data=images,
                splits=splits,
            )
        else:
            place = str(absolute(self.data.path)) if self.data else self.settings.scenes
            shards = self.store.shards(fingerprint(place, recipe.features, code_fingerprint(EXTRACTION)))
            stage = self.stages.add(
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
