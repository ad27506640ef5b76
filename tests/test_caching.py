"""Which stages a change reruns. Stages are marked as finished here, and never run."""

import os
import shutil

import pytest

from flipdial.config import load_settings
from flipdial.data.folder import DataFolder
from flipdial.data.scenes import write_scenes
from flipdial.errors import UserError
from flows.commands import choose_models
from flows.graph import Graph
from flows.plan import make_plan
from tasks import fingerprints
from tasks.locks import locked
from tasks.store import SCRATCH, Store, is_finished
from tasks.workspace import Workspace

A, B = {"train a", "evaluate a", "report"}, {"train b", "evaluate b", "report"}
FEATURES, BASELINES = {"features vgg16 224px"}, {"evaluate baselines"}
TEXT = {"tokenize train", "tokenize val", "vocab", "word2vec", "candidates", "summary"}


class Project:
    def __init__(self, folder):
        self.data, self.workspace, self.library = folder / "data", Workspace(folder / "runs"), folder / "library"

    def plan(self, *assignments, only=None, force=()):
        fingerprints._read_module.cache_clear()
        settings, facts = load_settings("small", None, assignments), fingerprints.FileFacts(self.workspace.file_facts)
        graph = Graph(DataFolder(self.data), settings, self.workspace.store, facts)
        graph.add_training(choose_models(settings, "a,b", [], ablate=False))
        self.workspace.store.create()
        facts.save()
        return make_plan(graph.in_order(), self.workspace.store, only, force)

    def finish(self, *assignments):
        plan = self.plan(*assignments)
        for stage in plan.to_run:
            with self.workspace.store.writing(plan.folders[stage]):
                (plan.folders[stage] / "result").write_text("whole")
        return plan

    def to_run(self, *assignments, **flags):
        return {stage.name for stage in self.plan(*assignments, **flags).to_run}

    def edit(self, file, old, new):
        assert old in file.read_text()
        file.write_text(file.read_text().replace(old, new, 1))


@pytest.fixture
def project(tmp_path, monkeypatch):
    project = Project(tmp_path)
    write_scenes(project.data, train=3, val=1, seed=0)
    monkeypatch.setattr(fingerprints, "LIBRARY", shutil.copytree(fingerprints.LIBRARY, project.library))
    project.finish()
    yield project
    fingerprints._read_module.cache_clear()


@pytest.mark.parametrize(
    ("assignment", "expected"),
    [
        ("vocab.numbers=words", set()),
        ("a.epochs=77", A),
        ("model.blank_answers=0.1", B),
        ("vocab.min_count=2", {"vocab", "summary"} | A | B),
        ("evaluate.seed=1", {"evaluate a", "evaluate b", "report"} | BASELINES),
        ("candidates.seed=1", {"candidates", "evaluate a", "evaluate b", "report"} | BASELINES),
        ("b.image_size=112", {"features vgg16 112px"} | B),
    ],
)
def test_a_setting_reruns_just_what_depends_on_it(project, assignment, expected):
    assert project.to_run(assignment) == expected


def test_dialogue_files_count_by_their_content(project):
    file = project.data / "visdial_1.0_train.json"
    file.touch()
    assert project.to_run() == set()
    before = file.stat()
    project.edit(file, "a picture", "a pixture")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert project.to_run() == TEXT | A | B | BASELINES


def test_new_val_annotations_retrain_nothing(project):
    (project.data / "visdial_1.0_val_dense_annotations.json").write_text("[]")
    assert (
        project.to_run() == {"tokenize val", "summary", "candidates", "evaluate a", "evaluate b", "report"} | BASELINES
    )


def test_a_changed_image_leaves_the_text_stages_alone(project):
    next(project.data.glob("train/*.png")).touch()
    assert project.to_run() == FEATURES | A | B


@pytest.mark.parametrize(
    ("file", "old", "new", "expected"),
    [
        ("models/answer.py", "entries=1", "entries=2", A),
        ("models/answer.py", "class AnswerModel(Cvae):", "class AnswerModel(Cvae):  # why", set()),
        ("models/answer.py", "Model A:", "The model A:", set()),
        ("models/gaussian.py", "20.0", "21.0", A | B),
        ("evaluation/report.html.j2", "Training", "Learning", {"report"}),
    ],
)
def test_editing_code_reruns_just_the_stages_that_run_it(project, file, old, new, expected):
    project.edit(project.library / file, old, new)
    assert project.to_run() == expected


def test_force_reruns_a_stage_and_what_follows(project):
    assert project.to_run(force=("word2vec",)) == {"word2vec"} | A | B | BASELINES
    assert project.to_run(only="train", force=("train",)) == {"train a", "train b"}


def test_only_names_the_stage_that_is_missing(project):
    assert project.to_run("a.epochs=77", only="train") == {"train a"}
    with pytest.raises(UserError, match=r"needs the result of vocab .* Run --only vocab first"):
        project.plan("vocab.min_count=2", only="train")


def test_only_takes_results_of_older_code_without_passing_them_off_as_current(project):
    project.edit(project.library / "models/answer.py", "entries=1", "entries=2")
    plan = project.plan(only="evaluate")
    assert [stage.name for stage in plan.by_older_code] == ["train a"]
    assert [stage.name for stage in plan.to_run] == ["evaluate a"]
    with project.workspace.store.writing(plan.folders[plan.to_run[0]]):
        pass
    assert project.to_run() == A


def test_a_truncated_result_is_made_again(project):
    (project.plan().of_kind("vocab")[""] / "result").write_text("who")
    assert project.to_run() == {"vocab"}


def test_a_model_that_is_trained_again_loses_its_old_scores(project):
    (project.plan().of_kind("train")["a"] / "result").write_text("who")
    assert project.to_run() == A


def test_an_interrupted_stage_keeps_its_scratch_folder_and_does_not_count(tmp_path):
    store, folder = Store(tmp_path, tmp_path), tmp_path / "train" / "key"
    with pytest.raises(KeyboardInterrupt), store.writing(folder):
        (folder / "half").touch(), (folder / SCRATCH / "checkpoint").touch()
        raise KeyboardInterrupt
    assert not is_finished(folder)
    with store.writing(folder):
        assert [file.name for file in folder.rglob("*")] == [SCRATCH, "checkpoint"]
    assert is_finished(folder)


def test_clean_frees_only_what_no_runs_folder_uses_and_nobody_is_writing(project, tmp_path):
    workspace, kept, dropped = project.workspace, project.plan(), project.finish("a.epochs=77")
    for name, plan in (("kept", kept), ("dropped", dropped)):
        (tmp_path / name).mkdir()
        workspace.claim(tmp_path / name, plan.folders.values(), only=True)
    (workspace.store.root / "train" / "my notes").mkdir()
    assert workspace.clean(dry_run=False) == {}

    (tmp_path / "dropped").rmdir()
    assert len(workspace.clean(dry_run=True)) == 3
    assert project.to_run("a.epochs=77") == set()
    with locked(dropped.of_kind("report")[""]):
        workspace.clean(dry_run=False)
    assert is_finished(dropped.of_kind("report")[""])
    assert not is_finished(dropped.of_kind("train")["a"]) and not is_finished(dropped.of_kind("evaluate")["a"])
    assert project.to_run() == set()


def test_a_workspace_inside_the_data_folder_is_not_searched_for_images(project):
    shutil.move(project.data / "val", project.workspace.store.root / "val")
    assert set(DataFolder(project.data.parent).images({3, 4})) == {3}
