"""The work of each stage: take the inputs' paths, call the library, and leave the result in `step.out`."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from flipdial import settings as options
from flipdial.data.dialogues import Dialogues
from flipdial.data.folder import DataFolder, image_ids_in, image_stamp
from flipdial.evaluation.job import EvaluationJob
from flipdial.evaluation.results import EVALUATION, as_markdown, collect_rows
from flipdial.files import read_json, write_json
from flipdial.training.job import TrainingJob
from tasks.cluster import Cluster
from tasks.store import SCRATCH, result_files
from tasks.terminal import Terminal
from tasks.tracking import Tracker

RUN_ID = ".run_id"


@dataclass(frozen=True)
class Step:
    """What a stage's task works with, besides its inputs and settings."""

    name: str
    label: str
    out: Path
    cluster: Cluster
    tracker: Tracker
    terminal: Terminal

    def progress(self, done: int, total: int, note: str = "") -> None:
        self.terminal.progress(self.name, done, total, note)


def scenes(step: Step, settings: options.SceneSettings) -> None:
    from flipdial.data.scenes import write_scenes

    write_scenes(step.out, settings.train, settings.val, settings.seed)


def tokenize_train(step: Step, data: Path, dev: options.DevSettings) -> None:
    from flipdial.data.splits import tokenize_train

    tokenize_train(DataFolder(data).dialogues("train"), dev, step.out)


def tokenize_val(step: Step, data: Path, train: Path | None = None) -> None:
    from flipdial.data.splits import tokenize_val

    tokenize_val(DataFolder(data), train, step.out)


def vocab(step: Step, tokens: Path, settings: options.VocabSettings) -> None:
    from flipdial.data.vocabulary import Vocabulary

    Vocabulary.build(Dialogues.load(tokens, "train"), settings.min_count).save(step.out)


def word2vec(step: Step, tokens: Path, settings: options.Word2VecSettings) -> None:
    from flipdial.data.word2vec import provide_vectors

    provide_vectors(tokens, settings).save(step.out)


def candidates(step: Step, tokens: Path, settings: options.CandidateSettings) -> None:
    from flipdial.data.candidates import provide_candidates

    provide_candidates(tokens, settings.seed, step.out)


def _image_ids(folder: DataFolder, splits: tuple[str, ...]) -> dict[Path, list[int]]:
    return {file: image_ids_in(file.read_bytes()) for file in map(folder.dialogues, splits)}


def precomputed_features(step: Step, data: Path, splits: tuple[str, ...]) -> None:
    from flipdial.data.features import adopt_precomputed

    folder = DataFolder(data)
    adopt_precomputed(folder.precomputed_features(), _image_ids(folder, splits), step.out)


def features(step: Step, data: Path, splits: tuple[str, ...], shards: Path, settings: options.FeatureSettings) -> None:
    from flipdial.data.shards import Shards

    folder, kept = DataFolder(data), Shards(shards)
    images = dict(sorted(folder.images_for(_image_ids(folder, splits)).items()))
    stamps, known = {image_id: image_stamp(path) for image_id, path in images.items()}, kept.stamps()
    if missing := [image_id for image_id in images if stamps[image_id] not in known]:
        done = 0
        step.progress(done, len(missing), "loading the encoder, which is downloaded once")
        for shard in step.cluster.extract([images[image_id].absolute() for image_id in missing], settings):
            kept.add([stamps[image_id] for image_id in missing[done : done + len(shard)]], shard)
            step.progress(done := done + len(shard), len(missing), f"{len(missing)} new of {len(images)} images")
    kept.gather(stamps, step.out)


def train(
    step: Step,
    variant: str,
    recipe: options.Recipe,
    dev: options.DevSettings,
    precomputed_features: bool,
    upstream: dict[str, Any],
    tokens: Path,
    vocabulary: Path,
    vectors: Path,
    features: Path | None = None,
) -> None:
    job = TrainingJob(variant, recipe, dev, tokens, vocabulary, vectors, features, precomputed_features, step.out)
    with step.tracker.run(step.label, resume=_run_id(step.out / SCRATCH)) as run:
        (step.out / SCRATCH / RUN_ID).write_text(run.id)
        run.log_settings({"variant": variant, **asdict(recipe), **upstream})
        announced = False

        def listen(news: dict[str, Any]) -> None:
            nonlocal announced
            if "resumed" in news and not announced:
                announced = True
                step.terminal.status(step.name, f"resumed from step {news['resumed']}")
            if "curves" in news:
                run.log_curves(curves := news["curves"])
                note = f"epoch {curves[-1]['epoch']}: dev loss {curves[-1]['dev/loss']:.2f}" if curves else ""
                step.progress(news["done"], news["total"], note)

        step.cluster.train(job, step.out / SCRATCH / "checkpoints", listen)
        run.log_files(result_files(step.out), under="model")
        (step.out / RUN_ID).write_text(run.id)


def evaluate(
    step: Step,
    settings: options.EvaluateSettings,
    model: Path,
    tokens: Path,
    candidates: Path,
    vectors: Path,
    features: Path | None = None,
) -> None:
    def listen(news: dict[str, Any]) -> None:
        step.progress(news["done"], news["total"])

    step.cluster.evaluate(EvaluationJob(settings, tokens, candidates, vectors, step.out), model, features, listen)
    _track_scores(step, _run_id(model))


def baselines(step: Step, settings: options.EvaluateSettings, tokens: Path, candidates: Path, vectors: Path) -> None:
    from flipdial.evaluation.baselines import evaluate_baselines

    evaluate_baselines(EvaluationJob(settings, tokens, candidates, vectors, step.out))
    _track_scores(step, None)


def report(
    step: Step, title: str, split: str, data: Path, tokens: Path, candidates: Path, vectors: Path, **by_model: Path
) -> None:
    """by_model: the folders of each "model NAME" and "evaluation NAME"."""
    from prefect.artifacts import create_markdown_artifact

    from flipdial.evaluation.report import ReportSources, write_report

    def named(prefix: str) -> dict[str, Path]:
        return {key.removeprefix(prefix): folder for key, folder in by_model.items() if key.startswith(prefix)}

    rows = collect_rows(named("evaluation "))
    write_json(step.out / "results.json", rows)
    sources = ReportSources(title, split, data, tokens, candidates, vectors, named("model "), named("evaluation "))
    write_report(sources, step.out / "report.html")
    with step.tracker.run("report") as run:
        run.log_files(result_files(step.out))
    create_markdown_artifact(as_markdown(rows), key="flipdial-results", description="Results")


def _run_id(folder: Path) -> str | None:
    return (folder / RUN_ID).read_text() if (folder / RUN_ID).exists() else None


def _track_scores(step: Step, training_run: str | None) -> None:
    """Scores go to the run that trained the model, or to a run of their own. Each row is told which."""
    evaluation = read_json(step.out / EVALUATION)
    for name in dict.fromkeys(row.get("model", step.label) for row in evaluation["rows"]):
        with step.tracker.run(name, resume=training_run) as run:
            for row in evaluation["rows"]:
                if row.get("model", step.label) == name:
                    row["run_id"] = run.id
                    run.log_scores(row)
    write_json(step.out / EVALUATION, evaluation)
