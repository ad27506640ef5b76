"""The Gradio page. A conversation lives in its visitor's own state, and is shown as plain text."""

import html
from collections.abc import Callable
from functools import wraps
from random import randrange
from typing import Any

import gradio as gr

from flipdial.errors import UserError
from flipdial.evaluation.page import render
from flipdial.evaluation.pictures import thumbnail
from flipdial.limits import CHARACTERS, UPLOAD_BYTES
from flipdial.serving.service import MOST_SAMPLES, Said, Service
from flipdial.serving.upload import photo_upload

CARD = (160, 160)
# Unqueued, since a queue's polling would take longer than an answer.
ON_PAGE: dict[str, Any] = {"api_visibility": "private", "queue": False, "show_progress": "hidden"}


def build_page(service: Service) -> gr.Blocks:
    with gr.Blocks(title="FlipDial", analytics_enabled=False, delete_cache=(600, 3600)) as page:
        _api(service)  # first, so that its functions get the plain names
        gr.Markdown(f"# FlipDial\nTalk about a picture with a saved `{service.model.card.variant}` model.")
        with gr.Tab("Talk"), gr.Row():
            with gr.Column(scale=2):
                photo = photo_upload(
                    label=f"Photo, up to {UPLOAD_BYTES // 10**6} MB", height=320, elem_id="photo", visible=service.sees
                )
                caption = gr.Textbox(label="Caption, if you like", max_length=CHARACTERS)
            with gr.Column(scale=3):
                with gr.Tab("You ask"):
                    _you_ask(service, photo, caption)
                if service.model.can_ask:
                    with gr.Tab("It asks"):
                        _it_asks(service, photo, caption)
                    with gr.Tab("It imagines"):
                        _it_imagines(service, photo, caption)
                else:
                    gr.Markdown(
                        "This model only answers. A block model or the transformer also asks, imagines and guesses."
                    )
        if service.plays:
            with gr.Tab("Guessing game"):
                _game(service)
    return page


def _you_ask(service: Service, photo: gr.Image, caption: gr.Textbox) -> None:
    said, shown = gr.State([]), gr.HTML(_dialogue([]), elem_id="answers", autoscroll=True, max_height=420)
    question = _line("Your question")
    with gr.Row(equal_height=True):
        samples = gr.Slider(0, MOST_SAMPLES, value=0, step=1, label="Sampled answers", scale=3, buttons=[])
        again = gr.Button("Start again")

    def answer(photo: str | None, question: str, caption: str, said: Said, samples: int) -> tuple[Said, str, str]:
        said = [*said, service.answer(photo, question, caption, said, samples)]
        return said, _dialogue(said), ""

    question.submit(_explained(answer), [photo, question, caption, said, samples], [said, shown, question], **ON_PAGE)
    gr.on([again.click, photo.change], lambda: ([], _dialogue([])), None, [said, shown], **ON_PAGE)


def _it_asks(service: Service, photo: gr.Image, caption: gr.Textbox) -> None:
    said, shown = gr.State([]), gr.HTML(_dialogue([]), elem_id="questions", autoscroll=True, max_height=420)
    reply, start = _line("Your answer"), gr.Button("Let it ask", variant="primary")

    def ask(photo: str | None, caption: str, said: Said, reply: str) -> tuple[Said, str, str]:
        said = _answered(said, reply)
        said.append({"question": service.ask(photo, caption, said, randrange(2**31))})
        return said, _dialogue(said), ""

    start.click(
        _explained(lambda *scene: ask(scene[0], scene[1], [], "")), [photo, caption], [said, shown, reply], **ON_PAGE
    )
    reply.submit(_explained(ask), [photo, caption, said, reply], [said, shown, reply], **ON_PAGE)
    photo.change(lambda: ([], _dialogue([])), None, [said, shown], **ON_PAGE)


def _it_imagines(service: Service, photo: gr.Image, caption: gr.Textbox) -> None:
    start, shown = gr.Button("Imagine a dialogue", variant="primary"), gr.HTML(elem_id="imagined")

    def imagine(photo: str | None, caption: str) -> str:
        imagined = service.imagine(photo, caption, randrange(2**31))
        return _dialogue(imagined["dialog"], imagined["caption"])

    start.click(_explained(imagine), [photo, caption], shown, **ON_PAGE)


def _game(service: Service) -> None:
    cards = [thumbnail(picture, CARD) for picture in service.pool.pictures]

    def pool(belief: list[float]) -> str:
        return render("serving/page.pool.j2", cards=cards, belief=belief)

    gr.Markdown(
        "Choose a picture and keep it to yourself. The model asks whatever should tell it most, in a few words."
    )
    with gr.Row():
        with gr.Column(scale=3):
            pictures = gr.HTML(pool([1 / len(cards)] * len(cards)), elem_id="pool")
        with gr.Column(scale=2):
            said, shown = gr.State([]), gr.HTML(_dialogue([]), elem_id="game", autoscroll=True, max_height=380)
            reply, start = _line("Your answer about it"), gr.Button("New game", variant="primary")

    def turn(said: Said, reply: str) -> tuple[Said, str, str, str]:
        said = _answered(said, reply)
        guessed = service.guess(said)
        said.append({"question": guessed["question"]})
        return said, _dialogue(said), pool(guessed["belief"]), ""

    start.click(_explained(lambda: turn([], "")), None, [said, shown, pictures, reply], **ON_PAGE)
    reply.submit(_explained(turn), [said, reply], [said, shown, pictures, reply], **ON_PAGE)


def _api(service: Service) -> None:
    """The same functions for programs, which pass the history themselves."""
    with gr.Row(visible=False):
        photo, question, caption, history = photo_upload(), gr.Textbox(), gr.Textbox(""), gr.JSON([])
        number, result = gr.Number(0, precision=0), gr.JSON()
    calls: dict[str, tuple[Callable[..., Any], list[Any], Any]] = {
        "answer": (service.answer, [photo, question, caption, history, number], result),
        "ask": (service.ask, [photo, caption, history, number], question),
        "imagine": (service.imagine, [photo, caption, number], result),
        "guess": (service.guess, [history], result),
    }
    for name, (function, inputs, output) in calls.items():
        gr.Button(visible=False).click(_explained(function), inputs, output, api_name=name)


def _line(label: str) -> gr.Textbox:
    return gr.Textbox(label=label, max_lines=1, max_length=CHARACTERS, submit_btn=True)


def _answered(said: Said, reply: str) -> Said:
    """The conversation, with the model's last question answered."""
    if said and not reply.strip():
        raise UserError("type an answer first")
    return [*said[:-1], said[-1] | {"answer": reply}] if said else []


def _dialogue(said: Said, caption: str = "") -> str:
    return render("serving/page.dialogue.j2", said=said, caption=caption)


def _explained(function: Callable[..., Any]) -> Callable[..., Any]:
    """A visitor's mistake is shown to them. Gradio takes a message as HTML."""

    @wraps(function)
    def call(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except UserError as error:
            without_paths = str(error).removeprefix(f"{arguments[0]}: " if arguments else "")
            raise gr.Error(html.escape(without_paths, quote=False), print_exception=False) from None

    return call
