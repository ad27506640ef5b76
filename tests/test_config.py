import pytest

from flipdial.config import load_settings
from flipdial.errors import UserError
from flows.commands import choose_models


def epochs(settings):
    return {name: settings.recipes[name].train.epochs for name in ("a", "b", "bar8")}


def test_set_beats_the_file_which_beats_the_preset(tmp_path):
    (tmp_path / "s.yaml").write_text("b:\n  epochs: 3\ntrain:\n  epochs: 2\n  learning_rate: 1e-4\nbar8.epochs: 4\n")
    settings = load_settings("paper", tmp_path / "s.yaml", ["bar8.epochs=5"])
    assert epochs(settings) == {"a": 2, "b": 3, "bar8": 5}
    assert settings.recipes["a"].train.learning_rate == 1e-4
    assert settings.recipes["a"].model.latent == 512


def test_a_setting_for_all_overrides_the_presets_for_one():
    assert load_settings("paper", None, ["train.batch_size=4"]).recipes["a"].train.batch_size == 4


def test_epochs_that_are_given_are_not_raised_for_small_data():
    recipes = load_settings("small", None, ["a.epochs=4"]).recipes
    assert (recipes["a"].train.min_steps, recipes["b"].train.min_steps) == (0, 600)
    assert load_settings("small", None, ["train.min_steps=9", "train.epochs=4"]).recipes["a"].train.min_steps == 9


def test_a_pretrained_base_gets_one_pass_unless_more_are_asked_for():
    def passes(*assignments):
        return load_settings("small", None, assignments).recipes["transformer"].train.epochs

    assert (passes(), passes("transformer.base=some/model")) == (3, 1)
    assert passes("train.epochs=2", "transformer.base=some/model") == 2


def test_a_file_saved_on_windows_gives_the_same_settings(tmp_path):
    (tmp_path / "s.yaml").write_text("# mine\ntrain:\n  epochs: '7'\n\nmodel:\n", "utf-8-sig", newline="\r\n")
    assert load_settings("small", tmp_path / "s.yaml") == load_settings("small", None, ["train.epochs=7"])


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("a.epoch=5", "no setting 'a.epoch'. Did you mean 'a.epochs'"),
        ("epochs=5", "Did you mean 'train.epochs'"),
        ("a.epochs=0", "a whole number of at least 1"),
        ("a.epochs=1.5", "a whole number"),
        ("model.dropout=nan", "a number from 0 to 1"),
        ("a.layout=grid", "one of maps, vectors"),
        ("a.copy=perhaps", "true or false"),
        ("a.epochs", "KEY=VALUE"),
    ],
)
def test_a_wrong_setting_says_what_would_be_right(assignment, message):
    with pytest.raises(UserError, match=message):
        load_settings("small", None, [assignment])


def test_ablations_are_named_and_never_repeat_a_model():
    def conditions(without, ablate):
        chosen = choose_models(load_settings("small"), "a", without, ablate)
        return {name: (recipe.model.image, recipe.model.caption) for name, (_, recipe) in chosen.items()}

    assert conditions(["image"], ablate=False) == {"a": (False, True)}
    assert conditions(["image"], ablate=True) == {"a": (False, True), "a-nocaption": (False, False)}
    assert conditions([], ablate=True) == {
        "a": (True, True),
        "a-noimage": (False, True),
        "a-nocaption": (True, False),
        "a-nocondition": (False, False),
    }
