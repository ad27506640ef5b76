"""The word2vec stage: vectors trained on the training text, or taken from the user's file."""

from collections.abc import Iterable
from pathlib import Path

from gensim.models import KeyedVectors, Word2Vec

from flipdial.data.dialogues import Dialogues, Sentences
from flipdial.data.text import normalise
from flipdial.data.vectors import WordVectors
from flipdial.errors import UserError
from flipdial.settings import Word2VecSettings

ENOUGH_WORDS = 10_000_000  # over all epochs; a large text needs fewer of them


def provide_vectors(tokens: Path, settings: Word2VecSettings) -> WordVectors:
    if not settings.file:
        return train_vectors(Dialogues.load(tokens, "train"), settings)
    # Every split's words, since nothing is learnt here and a word without a vector could not be compared.
    tables = [*tokens.glob("*.sentences.parquet"), *tokens.glob("*.options.parquet")]
    return load_vectors(Path(settings.file), (words for t in tables for words in Sentences.load(t).words))


def train_vectors(train: Dialogues, settings: Word2VecSettings) -> WordVectors:
    words = [sentence.split() for sentence in train.sentences.words]
    # A round is one text: "yes" alone has no neighbours to learn from.
    texts = [words[question] + words[answer] for question, answer in train.pairs()]
    texts += [words[caption] for caption in train.captions.tolist()]
    if not any(texts):
        raise UserError("the training dialogues hold no words")
    epochs = max(1, min(settings.epochs, ENOUGH_WORDS // sum(map(len, texts))))
    # One worker, because gensim's threads race and the vectors would differ from run to run.
    trained = Word2Vec(texts, vector_size=settings.size, epochs=epochs, min_count=1, workers=1, seed=0).wv
    return WordVectors(trained.index_to_key, trained.vectors, "trained on this data's training text")


def load_vectors(file: Path, sentences: Iterable[str]) -> WordVectors:
    """The file's vectors for the words of `sentences`. A name that holds `.bin` means the binary format."""
    binary = ".bin" in [suffix.lower() for suffix in file.suffixes]
    try:
        loaded = KeyedVectors.load_word2vec_format(
            str(file.absolute()), binary=binary, encoding="utf-8-sig", unicode_errors="replace"
        )
    except (OSError, EOFError, ValueError) as error:
        raise UserError(
            f"{file}: not in word2vec's {'binary' if binary else 'text'} format ({error}). A binary file's name "
            "must end in .bin or .bin.gz, and both formats begin with the number of words and their size."
        ) from None

    wanted = {word for sentence in sentences for word in sentence.split()}
    spelling = {word: word for word in wanted if word in loaded}
    for key in loaded.index_to_key:  # "don't" or "Paris" stands in where the tokenised spelling is missing
        if key and key.replace("'", "").isalpha() and (word := normalise(key)) in wanted:
            spelling.setdefault(word, key)
    if not spelling:
        raise UserError(f"{file}: it has a vector for none of the dialogues' words")
    words = sorted(spelling)
    return WordVectors(words, loaded[[spelling[word] for word in words]], f"loaded from {file.name}")
