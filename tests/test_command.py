"""The command's help and completion, and the commands and code in the manual."""

import re
import shlex
import shutil
from pathlib import Path

import click
import pytest
from samples import SAVED
from test_saved_models import SCENE
from watching import flipdial

from flipdial.config import Settings, _targets, load_settings
from flows.cli import cli

PROJECT = Path(__file__).parents[1]
PAGES = {page.name: page.read_text() for page in [PROJECT / "README.md", *PROJECT.glob("docs/*.md")]}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.MULTILINE | re.DOTALL)


def assert_understood(line):
    name, *arguments = shlex.split(line, comments=True)[1:]
    command = cli.commands[name]
    given, left, _ = command.make_parser(click.Context(command)).parse_args(arguments)
    assert not left
    assert all(given.get(each.name) for each in command.params if each.required)
    assignments = given.get("assignments")
    load_settings("small", None, assignments if isinstance(assignments, list) else [])


@pytest.mark.parametrize("command", [cli, *cli.commands.values()], ids=lambda command: command.name)
def test_every_help_has_an_example_that_the_command_takes(command):
    assert_understood(re.search("Example: (.*)", command.epilog)[1])


def test_the_shell_completes_commands_and_choices(tmp_path):
    def completed(*words):
        variables = {
            "_FLIPDIAL_COMPLETE": "bash_complete",
            "COMP_WORDS": " ".join(words),
            "COMP_CWORD": str(len(words) - 1),
        }
        return flipdial(cwd=tmp_path, variables=variables).stdout.split()

    assert completed("flipdial", "ev") == ["plain,evaluate"]
    assert completed("flipdial", "run", "--preset", "pa") == ["plain,paper"]
    assert completed("flipdial", "rank", "models:/flipdial-a/1", "--spl") == ["plain,--split"]


def test_the_manuals_commands_and_links_are_real():
    for page, text in PAGES.items():
        for line in re.findall(r"^flipdial .*", "".join(blocks(page, "sh")).replace("\\\n", ""), re.MULTILINE):
            assert_understood(line)
        for target, heading in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", text):
            assert (file := PROJECT / ("" if page == "README.md" else "docs") / target).exists(), (page, target)
            assert not heading or heading in re.sub(r"[^\w#\n-]", "", file.read_text().lower().replace(" ", "-"))


def test_every_setting_is_in_the_manual():
    names = set(re.findall(r"`(?:\w+\.)?(\w+)`", PAGES["settings.md"] + PAGES["games.md"]))
    assert {key.partition(".")[2] for key in _targets(Settings())} <= names


@pytest.mark.parametrize(("page", "printed"), [("talking.md", ""), ("games.md", "penguin"), ("own-data.md", "")])
def test_the_manuals_code_runs(tmp_path, monkeypatch, capsys, page, printed):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(SAVED / "transformer", "runs/latest/models/transformer")
    SCENE.draw().save("photo.jpg")
    Path("album").mkdir()
    Path("album/questions.csv").write_text(
        "image,question,answer\na.jpg,Is it on?,No\na.jpg,Why?,It is late\n", "utf-8-sig"
    )
    exec("\n".join(code := blocks(page, "python")), {})
    assert code and printed in capsys.readouterr().out
