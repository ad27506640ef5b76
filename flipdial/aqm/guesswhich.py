"""GuessWhich: find one image of a pool from its caption and a dialogue, by the top-K approximation of AQM+.

One transformer proposes questions, without any image, and models the answerer. It has no image tokens, so its network
reads a dialogue once, however many candidate images there are.
"""

from collections import Counter
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from flipdial.api import Dialogue, Model
from flipdial.aqm.belief import AnswerTable
from flipdial.aqm.prior import CaptionPrior
from flipdial.aqm.questioners import Aqm, Offer, Questioner, in_order
from flipdial.aqm.results import Progress
from flipdial.aqm.scoreboard import Scoreboard
from flipdial.data.batches import ANSWER, QUESTION, Batch
from flipdial.data.dialogues import Dialogues, Sentences
from flipdial.data.features import load_features
from flipdial.data.text import normalise
from flipdial.data.vocabulary import PAD
from flipdial.evaluation.baselines import question_type
from flipdial.models.base import Sampling
from flipdial.models.packing import sentence_number
from flipdial.models.reader import Reading
from flipdial.models.saved import best_device, load_model
from flipdial.models.transformer import TransformerModel
from flipdial.settings import GuessWhichSettings

CPU_GAMES, GPU_GAMES = 8, 64
# Pairs of an image and an answer that are scored at once.
CPU_PAIRS, GPU_PAIRS = 2_000, 200_000
COVERED = 0.98


class LikelyAnswers:
    """The answers worth weighing for a question: the usual ones to it in training, or else to questions of its type."""

    FEWEST_SEEN = 5

    def __init__(self, train: Dialogues, most: int) -> None:
        words, self.most = train.sentences.words, most
        self._counts: dict[tuple[str, ...], Counter[str]] = {}
        for question, answer in train.pairs():
            for key in self._keys(words[question]):
                self._counts.setdefault(key, Counter())[train.sentences.texts[answer]] += 1
        self._usual = cache(self._most_of)

    def __call__(self, question: str) -> list[str]:
        keys = self._keys(normalise(question))
        return self._usual(
            next((key for key in keys if self._counts.get(key, Counter()).total() >= self.FEWEST_SEEN), ())
        )

    def _most_of(self, key: tuple[str, ...]) -> list[str]:
        answers, counts = zip(*self._counts[key].most_common(self.most), strict=True)
        return sorted(answers[: 1 + int(np.searchsorted(np.cumsum(counts), COVERED * self._counts[key].total()))])

    @staticmethod
    def _keys(question: str) -> list[tuple[str, ...]]:
        return [(question,), (question_type(question), ""), ()]


class ImageGame:
    """views: (images, size), the pool as the model sees it. answerer: given each game's question, its answer."""

    most_evidence = 6.0  # a model of sentences is often sure and wrong

    def __init__(
        self,
        model: TransformerModel,
        views: Tensor,
        likely: LikelyAnswers,
        captions: Batch,
        prior: Tensor,
        answerer: Callable[[list[str]], list[str]],
        sampling: Sampling,
    ) -> None:
        self.model, self.views, self.likely, self.prior = model, views, likely, prior
        self._answerer, self._sampling, self._seeds = answerer, sampling, captions.seeds
        self._reading = model.read_up_to(captions, sentence_number(0, QUESTION))
        self._games = torch.arange(len(prior), device=prior.device)
        self._history: list[tuple[list[str], list[str]]] = []
        self._asked = captions.words[:, :0, QUESTION]

    def offer(self, belief: Tensor) -> Offer:
        """K questions sampled from the language model, less those that it repeats."""
        reader, top, length = self.model.reader, self.likely.most, self.model.shape.length
        each = self._reading.branch(self._games.repeat_interleave(top))
        keys = torch.column_stack([self._seeds, torch.full_like(self._seeds, len(self._history))])
        words = reader.sample(each, self._sampling.normal(keys, top, length).flatten(0, 1), temperature=1.0)
        self._offered = offered = words.view(-1, top, length)
        said = (offered[:, :, None] == torch.cat([self._asked, offered], dim=1)[:, None]).all(dim=3)
        allowed = ~said.tril(self._asked.shape[1] - 1).any(dim=2)
        allowed[:, 0] |= ~allowed.any(dim=1)  # better a repeat than an end, since the next samples may be new

        def fluency() -> Tensor:
            return reader.likelihood(self._reading, offered).exp()

        return Offer(allowed, lambda: self._foresee(each, words, belief), fluency)

    def ask(self, questions: Tensor) -> Tensor:
        words, reader = self._offered[self._games, questions], self.model.reader
        repeated = (words[:, None] == self._asked).all(dim=2).any(dim=1, keepdim=True)
        self._asked = torch.cat([self._asked, words[:, None]], dim=1)
        self._history.append((asked := self.model.decode(words), self._answerer(asked)))
        answers = self._encode(self._history[-1][1])
        reader.hear(self._reading, words, ANSWER)
        pool = self.views.expand(len(words), -1, -1)
        evidence = self._likelihood(self._reading, answers[:, None], pool)[..., 0]
        reader.hear(self._reading, answers, QUESTION)
        return evidence * ~repeated

    def exchange(self, game: int, turn: int) -> tuple[str, str]:
        return self._history[turn][0][game], self._history[turn][1][game]

    def _foresee(self, each: Reading, questions: Tensor, belief: Tensor) -> tuple[AnswerTable, Tensor]:
        """The table over the K likeliest images and each question's likely answers, with one more for "any other"."""
        top = self.likely.most
        leading, images = belief.topk(min(top, belief.shape[1]), dim=1)
        self.model.reader.hear(each, questions, ANSWER)
        likely = [self.likely(question) for question in self.model.decode(questions)]
        most = max(map(len, likely))
        options = self._encode([own[min(place, len(own) - 1)] for own in likely for place in range(most)]).view(
            len(likely), most, -1
        )
        logs = self._likelihood(each, options, self.views[images].repeat_interleave(top, dim=0))
        # Texts that differ may be the same tokens, and a short list was filled with its last answer.
        again = (options[:, :, None] == options[:, None]).all(dim=3).tril(-1).any(dim=2)
        logs = logs.masked_fill(again[:, None], -torch.inf)
        return AnswerTable.with_any_other(logs.unflatten(0, (-1, top))), leading.log_softmax(dim=1)

    def _likelihood(self, reading: Reading, options: Tensor, views: Tensor) -> Tensor:
        """(rows, views, options), a few rows of like size at a time, so that little is spent on padding."""
        sizes = (options != PAD).sum(dim=2) * (options != options[:, -1:]).any(dim=2)
        order = (sizes.sum(dim=1) + (options[:, -1] != PAD).sum(dim=1)).argsort()
        rows = max(1, (CPU_PAIRS if options.is_cpu else GPU_PAIRS) // (views.shape[1] * options.shape[1]))
        parts = [
            self.model.reader.likelihood_by_view(reading.branch(own), options[own], views[own])
            for own in order.split(rows)
        ]
        return torch.cat(parts)[order.argsort()]

    def _encode(self, texts: list[str]) -> Tensor:
        distinct, place = np.unique(texts, return_inverse=True)
        sentences = Sentences.of(distinct.tolist())
        return torch.as_tensor(
            self.model.encode(sentences, self.model.shape.length)[place], device=self.prior.device
        ).long()


class SavedAnswerer:
    """A saved model of any variant, which sees each game's target and keeps its history."""

    def __init__(self, model: Model, features: np.ndarray, captions: list[str]) -> None:
        self._model, self._dialogues = model, [Dialogue(*each) for each in zip(features, captions, strict=True)]

    def __call__(self, questions: list[str]) -> list[str]:
        answers = self._model.answer_batch(self._dialogues, questions)
        self._dialogues = [
            Dialogue(each.image, each.caption, [*each.history, exchange])
            for each, exchange in zip(self._dialogues, zip(questions, answers, strict=True), strict=True)
        ]
        return answers


@torch.no_grad()
def play(
    out: Path,
    progress: Progress,
    settings: GuessWhichSettings,
    tokens: Path,
    features: Path,
    prior: Path,
    answer_model: Path,
    answer_tokens: Path,
    answerer: Path,
    answerer_features: Path,
) -> None:
    """The pool is the val split's images. answer_tokens: what the model of the answerer was trained on."""
    val = Dialogues.load(tokens, "val")
    pool = val.select(np.sort(np.unique(val.image_ids, return_index=True)[1]))
    model, saved, caption_prior = load_model(answer_model, best_device()), Model(answerer), CaptionPrior.load(prior)
    assert isinstance(model, TransformerModel) and model.reader.sight
    corpus, seen = (
        model.corpus(pool, load_features(features, pool.image_ids)),
        load_features(answerer_features, pool.image_ids),
    )
    views, likely = (
        model.reader.sight(corpus.images())[1][:, 0],
        LikelyAnswers(Dialogues.load(answer_tokens, "train"), settings.top),
    )
    captions = pool.texts_of(pool.captions)

    targets = np.resize(np.random.default_rng(settings.seed).permutation(len(pool)), settings.games)
    board = Scoreboard(settings, lambda game, image: {"label": captions[image], "image_id": int(pool.image_ids[image])})
    # The offer is of sampled questions, so taking the first is asking at random.
    questioners: dict[str, Questioner] = {"aqm": Aqm(fluency=settings.fluency), "random": in_order}
    size = CPU_GAMES if views.is_cpu else GPU_GAMES
    for start in range(0, len(targets), size):
        own = targets[start : start + size]
        told = corpus.batch(own).blank(1)
        numbers = torch.arange(start, start + len(own), device=model.device)
        # The questioner is told the captions, and nothing else that could name a target.
        blind = Batch(torch.full_like(told.image, torch.nan), told.caption, told.words, told.present, numbers)
        logits = caption_prior(caption_prior.encode(pool.texts_of(pool.captions[own])), corpus.images())
        for name, questioner in questioners.items():
            speaker = SavedAnswerer(saved, seen[own], [captions[target] for target in own])
            game = ImageGame(model, views, likely, blind, logits, speaker, Sampling(settings.seed))
            board.play((name, settings.answer_model, "sampled"), game, questioner, torch.as_tensor(own))
        progress(start + len(own), len(targets))
    facts = f"The target is one of {len(pool):,} images. A saved {saved.card.variant} answers, and K is {settings.top}."
    board.write(out, [facts, "Turn 0 is the caption alone."], by_percentile=True)
