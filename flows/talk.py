"""`flipdial ask` and `flipdial imagine`."""

import json
from pathlib import Path

import click

from flipdial.api import Dialogue, Model, Round
from flipdial.data.images import open_image


def ask(
    folder: Path, image: Path, questions: tuple[str, ...], caption: str, samples: int, seed: int, as_json: bool
) -> None:
    model, photo = Model(folder), open_image(image)
    features = model.features([photo])[0]
    history: list[Round] = []
    dialog = []
    for question in questions:
        answer = model.answer(features, question, caption, history)
        sampled = model.sample_answers(Dialogue(features, caption, history), question, samples, seed)
        history.append(Round(question, answer))
        dialog.append({"question": question, "answer": answer, "samples": sampled})
        if not as_json:
            click.echo("\n".join([f"Q: {question}", f"A: {answer}", *(f"   or: {text}" for text in sampled)]))
    if as_json:
        click.echo(json.dumps({"dialog": dialog}))


def imagine(folder: Path, image: Path, caption: str, samples: int, seed: int, as_json: bool) -> None:
    model, photo = Model(folder), open_image(image)
    imagined = model.imagine_batch([Dialogue(model.features([photo])[0], caption)] * samples, seed=seed)
    if as_json:
        dialogs = [
            {"caption": each.caption, "dialog": [{"question": q, "answer": a} for q, a in each.history]}
            for each in imagined
        ]
        click.echo(json.dumps({"dialogs": dialogs}))
        return
    for number, each in enumerate(imagined):
        lines = [f"Caption: {each.caption}"] * bool(each.caption) + [f"Q: {q}?\nA: {a}" for q, a in each.history]
        click.echo("\n" * bool(number) + "\n".join(lines))
