from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch
from samples import TINY, prepare, write_colour_data

from flipdial.config import load_settings
from flipdial.training.job import TrainingJob
from flipdial.training.loop import Trainer
from tasks.environment import keep_private

keep_private()
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the samples of real data are not at ../shared/data")
    return folder


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return write_colour_data(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def prepared(data, tmp_path_factory):
    """One folder with the results of every stage before training."""
    return prepare(data, tmp_path_factory.mktemp("prepared"))


@pytest.fixture(scope="session")
def make_job(prepared, tmp_path_factory):
    def make(variant, *assignments, preset="quick"):
        settings = load_settings(preset, None, [*(TINY if preset == "quick" else []), *assignments])
        recipe, (out, checkpoints) = settings.recipes[variant], map(tmp_path_factory.mktemp, (variant, "checkpoints"))
        job = TrainingJob(
            variant, recipe, settings.split, prepared, prepared, prepared, prepared, True, out, checkpoints
        )
        return job if recipe.model.image else replace(job, features=None)

    return make


@pytest.fixture(scope="session")
def make_trainer(make_job):
    return lambda *arguments, **options: Trainer(make_job(*arguments, **options), torch.device("cpu"))


@pytest.fixture(scope="session")
def trained(make_trainer):
    """A trainer that has finished, for each variant that is asked for."""

    @cache
    @torch.enable_grad()
    def get(variant, *assignments):
        trainer = make_trainer(variant, "train.epochs=25", "train.learning_rate=0.005", *assignments)
        trainer.run()
        trainer.model.eval()
        return trainer

    return get
