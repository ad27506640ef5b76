"""The work of each stage: take the inputs' paths, call the library, and leave the result in `step.out`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any
from uuid import uuid4

from flipdial import settings as options
from flipdial.data.dialogues import Dialogues
from flipdial.data.folder import DataFolder
from flipdial.evaluation.job import EvaluationJob
from flipdial.evaluation.results import EVALUATION, SUMMARY, collect_rows, markdown_table, summary_tables
from flipdial.files import read_json, read_own_json, write_json
from flipdial.storage import Location, copy_folder
from flipdial.training.job import TrainingJob
from tasks.step import Step
from tasks.store import result_files

# Names a training's MLflow run, which a resumed training and the model's evaluations carry on.
RUN_KEY = ".run_key.json"


def scenes(step: Step, settings: options.SceneSettings) -> None:
    from flipdial.data.scenes import write_scenes

    write_scenes(step.out, settings.train, settings.val, settings.seed)


def tokenize_train(step: Step, data: Location, settings: options.SplitSettings) -> None:
    from flipdial.data.splits import tokenize_train

    tokenize_train(DataFolder(data), settings, step.out)


def tokenize_held_out(
    step: Step, data: Location, settings: options.SplitSettings, split: str, train: Path | None = None
) -> None:
    from flipdial.data.splits import tokenize_held_out

    tokenize_held_out(DataFolder(data), settings, split, train, step.out)


def vocab(step: Step, tokens: Path, settings: options.VocabSettings) -> None:
    from flipdial.data.vocabulary import Vocabulary

    Vocabulary.build(Dialogues.load(tokens, "train"), settings.min_count, settings.numbers == "words").save(step.out)


def word2vec(step: Step, tokens: Path, settings: options.Word2VecSettings) -> None:
    from flipdial.data.word2vec import provide_vectors

    provide_vectors(tokens, settings).save(step.out)


def candidates(step: Step, tokens: Path, split: str, settings: options.CandidateSettings) -> None:
    from flipdial.data.candidates import provide_candidates

    provide_candidates(tokens, split, settings.seed, step.out)


def summary(
    step: Step, tokens: Path, trained: dict[str, options.ModelSettings], vocabulary: Path | None = None, **saved: Path
) -> None:
    """saved: the folder of each "model NAME" that is fine-tuned or evaluated."""
    from flipdial.data.summary import summarise_data

    write_json(step.out / SUMMARY, lines := summarise_data(tokens, vocabulary, trained, _named("model ", saved)))
    step.services.terminal.list(lines)


def precomputed_features(step: Step, data: Location, splits: tuple[str, ...]) -> None:
    from flipdial.data.precomputed import adopt_precomputed

    adopt_precomputed(folder := DataFolder(data), folder.image_ids(*splits), step.out)


def features(
    step: Step, data: Location, splits: tuple[str, ...], shards: Location, settings: options.FeatureSettings
) -> None:
    from flipdial.data.shards import Shards, cut_into_shards

    # Drawn scenes come as this machine's copy, but workers read the store's.
    folder, kept = DataFolder(step.services.store.original(data) or data), Shards(shards)
    images = dict(sorted(folder.images_for(folder.image_ids(*splits)).items()))
    stamps, known = {image_id: folder.stamp(path) for image_id, path in images.items()}, kept.stamps()
    missing = {stamps[image_id]: path.absolute() for image_id, path in images.items() if stamps[image_id] not in known}
    if missing:
        step.say(f"encoding {len(missing)} new of {len(images)} images", "dim")
        step.cluster.extract(step, cut_into_shards(missing, len(images)), shards, settings)
    kept.gather(stamps, step.out)


def train(
    step: Step,
    variant: str,
    recipe: options.Recipe,
    split: options.SplitSettings,
    precomputed_features: bool,
    upstream: dict[str, Any],
    tokens: Path,
    vocabulary: Path,
    vectors: Path,
    features: Path | None = None,
    init: Path | None = None,
) -> None:
    inputs = {"tokens": tokens, "vocabulary": vocabulary, "vectors": vectors, "features": features, "init": init}
    checkpoints = step.scratch / "checkpoints"
    job = TrainingJob(
        variant, recipe, split, tokens, vocabulary, vectors, features, precomputed_features, step.out, checkpoints
    )
    key = read_own_json(step.scratch / RUN_KEY) or uuid4().hex
    write_json(step.scratch / RUN_KEY, key)
    with step.services.tracker.run(step.label, key) as run:
        run.log_settings({"variant": variant, **asdict(recipe), **upstream})
        announced = 0

        def listen(news: dict[str, Any]) -> None:
            nonlocal announced
            if news.get("resumed", 0) > announced:
                step.say(f"resumed from step {(announced := news['resumed'])}")
            if "curves" in news:
                run.log_curves(curves := news["curves"])
                note = f"epoch {curves[-1]['epoch']}: dev loss {curves[-1]['dev/loss']:.2f}" if curves else ""
                step.progress(news["step"], news["steps"], note)

        copy_folder(step.cluster.train(step, job, step.for_workers(**inputs), listen), step.out)
        run.log_model(result_files(step.out))
    write_json(step.out / RUN_KEY, key)


def evaluate(
    step: Step,
    settings: options.EvaluateSettings,
    model: Path,
    tokens: Path,
    candidates: Path,
    vectors: Path,
    features: Path | None = None,
) -> None:
    from flipdial.evaluation.parts import combine, cut_into_parts

    job = EvaluationJob(settings, tokens, candidates, vectors, step.out)
    inputs = step.for_workers(model=model, tokens=tokens, candidates=candidates, vectors=vectors, features=features)
    combine(job, step.cluster.evaluate(step, job, inputs, cut_into_parts(len(Dialogues.load(tokens, settings.split)))))
    _track_scores(step, read_own_json(model / RUN_KEY))


def baselines(step: Step, settings: options.EvaluateSettings, tokens: Path, candidates: Path, vectors: Path) -> None:
    from flipdial.evaluation.baselines import evaluate_baselines

    evaluate_baselines(EvaluationJob(settings, tokens, candidates, vectors, step.out))
    _track_scores(step, None)


def report(
    step: Step,
    title: str,
    split: str,
    data: Location,
    tokens: Path,
    candidates: Path,
    vectors: Path,
    summary: Path,
    **by_model: Path,
) -> None:
    """by_model: the folders of each "model NAME" and "evaluation NAME"."""
    from flipdial.evaluation.report import ReportSources, write_report

    models, evaluations = _named("model ", by_model), _named("evaluation ", by_model)
    write_json(step.out / "results.json", rows := collect_rows(evaluations))
    found = read_json(summary / SUMMARY)
    sources = ReportSources(title, split, data, tokens, candidates, vectors, models, evaluations, found)
    write_report(sources, step.out / "report.html")
    step.announce("\n\n".join(map(markdown_table, summary_tables(rows))), "flipdial-results")


def _named(prefix: str, folders: dict[str, Path]) -> dict[str, Path]:
    return {key.removeprefix(prefix): folder for key, folder in folders.items() if key.startswith(prefix)}


def _track_scores(step: Step, training_run: str | None) -> None:
    """Scores go to the run that trained the model, or to a run of their own. Each row is told which."""
    evaluation = read_json(step.out / EVALUATION)
    for name in dict.fromkeys(row.get("model", step.label) for row in evaluation["rows"]):
        rows = [row for row in evaluation["rows"] if row.get("model", step.label) == name]
        with step.services.tracker.run(name, training_run) as run:
            for row in rows:
                run.log_scores(row)
        for row in rows:
            row["run_id"] = run.id
    write_json(step.out / EVALUATION, evaluation)
