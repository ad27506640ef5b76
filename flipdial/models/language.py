"""The language model inside the transformer variant, with its tokeniser: a new small one, or a pretrained one.

Both use the ids of every batch, where 0 is padding and also ends a sentence.
"""

from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from flipdial.data.dialogues import Sentences
from flipdial.data.vectors import WordVectors
from flipdial.data.vocabulary import PAD, UNKNOWN, Vocabulary
from flipdial.errors import UserError
from flipdial.settings import TransformerSettings

VECTOR_WEIGHT = 3  # against the random part of a new embedding


class Language(Protocol):
    """network: a Hugging Face causal model. rows: the row of its embedding for each id.
    speakable: false for ids that are never written. markers: the ids that the sentence markers start out as, if any.
    """

    network: Any
    rows: torch.Tensor
    speakable: torch.Tensor
    markers: list[int]

    def encode(self, sentences: Sentences, length: int) -> np.ndarray: ...

    def decode(self, ids: list[int]) -> str: ...

    def save(self, folder: Path) -> None: ...


class NewLanguage:
    """A small Llama over the run's own vocabulary."""

    def __init__(self, settings: TransformerSettings, vocabulary: Vocabulary, vectors: WordVectors) -> None:
        from transformers import LlamaConfig, LlamaForCausalLM

        if settings.width % (2 * settings.heads):
            raise UserError(f"transformer.width is {settings.width}, but must be a multiple of twice transformer.heads")
        config = LlamaConfig(
            vocab_size=len(vocabulary),
            hidden_size=settings.width,
            intermediate_size=2 * settings.width,
            num_hidden_layers=settings.layers,
            num_attention_heads=settings.heads,
            tie_word_embeddings=True,
            initializer_range=0.5 * settings.width**-0.5,
        )
        self.network, self.vocabulary = LlamaForCausalLM(config), vocabulary
        for layer in self.network.model.layers:  # each starts out adding nothing, which learns faster
            torch.nn.init.zeros_(layer.self_attn.o_proj.weight)
            torch.nn.init.zeros_(layer.mlp.down_proj.weight)
        self.rows = torch.arange(len(vocabulary))
        self.speakable = self.rows != UNKNOWN
        _start_from_vectors(self.network.get_input_embeddings().weight, vectors.of_words(vocabulary.words))
        self.markers: list[int] = []

    def encode(self, sentences: Sentences, length: int) -> np.ndarray:
        return self.vocabulary.encode(self.vocabulary.tokenised(sentences), length)

    def decode(self, ids: list[int]) -> str:
        return self.vocabulary.decode(ids)

    def save(self, folder: Path) -> None:
        """The settings and the vocabulary say it all."""


@torch.no_grad()
def _start_from_vectors(embedding: torch.Tensor, vectors: np.ndarray) -> None:
    """Add the word vectors' main components, so that words that are alike start out alike."""
    directions = torch.nn.functional.normalize(torch.from_numpy(vectors))
    components, sizes, _ = torch.linalg.svd(directions - directions.mean(dim=0), full_matrices=False)
    start = (components * sizes.sqrt())[:, : embedding.shape[1]]
    embedding[:, : start.shape[1]] += VECTOR_WEIGHT * embedding.std() * start / start.std().clamp(min=1e-8)


class PretrainedLanguage:
    """A Llama-style model, by name or folder. A line break ends a sentence, and ids are the tokeniser's plus 1."""

    def __init__(self, base: str, saved: Path | None) -> None:
        """A saved model has its own copy of the configuration and the tokeniser, and brings its own weights."""
        from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

        try:
            self.tokeniser = AutoTokenizer.from_pretrained(saved or base, trust_remote_code=False)
            options = {"dtype": torch.float32, "trust_remote_code": False}
            if saved:
                config = AutoConfig.from_pretrained(saved, trust_remote_code=False)
                self.network = AutoModelForCausalLM.from_config(config, **options)
            else:
                self.network = AutoModelForCausalLM.from_pretrained(base, use_safetensors=True, **options)
        except (OSError, ValueError) as error:
            raise UserError(f"{saved or base}: cannot be loaded as a causal language model: {error}") from None
        line_break, mark = (tokens[-1] for tokens in self._tokens(["\n", "?"]))
        self.rows = torch.tensor([line_break, *range(len(self.tokeniser))])
        # The line break is left out too, so that the end has one id.
        self.speakable = ~torch.isin(self.rows, torch.tensor([line_break, *self.tokeniser.all_special_ids]))
        self.speakable[PAD] = True
        self.markers = [line_break + 1, line_break + 1, mark + 1]

    def encode(self, sentences: Sentences, length: int) -> np.ndarray:
        # As VisDial's text is written, so that "Is it sunny?" and "is it sunny" are one question.
        texts = [" ".join(text.replace("\u2019", "'").lower().split()).rstrip("?. ") for text in sentences.texts]
        ids = np.full((len(texts), length), PAD, dtype=np.int32)
        for row, tokens in zip(ids, self._tokens([text and f" {text}" for text in texts]), strict=True):
            row[: len(tokens)] = np.add(tokens[:length], 1)
        return ids

    def decode(self, ids: list[int]) -> str:
        return " ".join(self.tokeniser.decode([index - 1 for index in ids if index != PAD]).split())

    def save(self, folder: Path) -> None:
        self.network.config.save_pretrained(folder)
        self.tokeniser.save_pretrained(folder)

    def _tokens(self, texts: list[str]) -> list[list[int]]:
        return self.tokeniser(texts, add_special_tokens=False, split_special_tokens=True)["input_ids"]
