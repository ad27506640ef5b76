"""The stages from dialogue files and images to what a model is trained on."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from flipdial.config import Settings
from flipdial.data.folder import DataFolder
from flipdial.data.holdout import val_images, val_is_in_train
from flipdial.models.card import ModelCard
from flipdial.settings import Recipe
from flipdial.storage import absolute
from flows.stages import Source, Stages
from tasks.fingerprints import FileFacts, code_fingerprint, fingerprint
from tasks.stage import Stage
from tasks.store import Store

EXTRACTION = ("flipdial.data.encoders", "flipdial.data.shards")


class DataGraph:
    """Each stage is added when it is first asked for. Without `data`, scenes are drawn."""

    def __init__(self, data: DataFolder | None, settings: Settings, store: Store, facts: FileFacts) -> None:
        self.data, self.settings, self.store, self.facts, self.stages = data, settings, store, facts, Stages()
        self._scenes = None if data else self.stages.add("scenes", "flipdial.data.scenes", settings=settings.scenes)
        self._held_out = "test" if settings.evaluate.split == "test" else "val"
        has_train = not data or data.find_dialogues("train") or not data.find_dialogues(self._held_out)
        self._train = self._tokenize("train", "tokenize_train") if has_train else None
        self.tokens = self._tokenize(self._held_out, "tokenize_held_out", split=self._held_out, train=self._train)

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

    def _takes_precomputed(self, recipe: Recipe) -> bool:
        if recipe.train.init:
            return ModelCard.load(Path(recipe.train.init)).precomputed_features
        return bool(self.data and self.data.find_features())

    def _tokenize(self, label: str, task: str, **arguments: Any) -> Stage:
        arguments |= {"data": self.files(label), "settings": self.settings.split}
        return self.stages.add("tokenize", "flipdial.data.splits", task=f"stages:{task}", label=label, **arguments)
