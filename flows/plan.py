"""Where each stage's result lies, and which stages must run, given the store, --only and --force."""

from collections import Counter
from dataclasses import dataclass

from flipdial.errors import UserError
from flipdial.storage import Location
from tasks.stage import Stage
from tasks.store import Store, is_finished


@dataclass(frozen=True)
class Plan:
    """folders: of every stage, in an order that they can run in.
    forced: results to throw away first. by_older_code: inputs that --only takes although the code has changed.
    """

    folders: dict[Stage, Location]
    to_run: list[Stage]
    cached: list[Stage]
    forced: list[Stage]
    by_older_code: list[Stage]

    def inputs(self, stage: Stage) -> dict[str, Location]:
        return {name: self.folders[earlier] for name, earlier in stage.inputs.items()}

    def of_kind(self, kind: str) -> dict[str, Location]:
        return {stage.label: folder for stage, folder in self.folders.items() if stage.kind == kind}

    def side_by_side(self) -> int:
        """The most models that could work at once. Cached ones count, so that a rerun has as many threads each."""
        depths: dict[Stage, int] = {}
        for stage in self.folders:
            depths[stage] = stage.needs_slot + max((depths[earlier] for earlier in stage.inputs.values()), default=0)
        return max(Counter(depths[stage] for stage in self.folders if stage.needs_slot).values(), default=1)

    def shards(self, stages: list[Stage]) -> list[Location]:
        return [stage.context["shards"] for stage in stages if "shards" in stage.context]


def make_plan(stages: list[Stage], store: Store, only: str | None = None, force: tuple[str, ...] = ()) -> Plan:
    for flag, kind in [("--only", only), *(("--force", kind) for kind in force)]:
        if kind and all(stage.kind != kind for stage in stages):
            raise UserError(f"{flag} {kind}: with these settings and this data, the run has no {kind} stage.")
    if only and set(force) - {only}:
        raise UserError(f"--only {only} never runs another stage, so --force can only name {only} too.")

    chosen = [stage for stage in stages if only in (None, stage.kind)]
    taken = _ancestors(chosen) - set(chosen)
    folders: dict[Stage, Location] = {}
    by_older_code: list[Stage] = []
    forced: list[Stage] = []
    whole: set[Stage] = set()
    for stage in stages:
        folders[stage] = store.folder(stage, {name: folders[earlier] for name, earlier in stage.inputs.items()})
        if stage in taken and not is_finished(folders[stage]) and (older := store.newest_by_any_code(stage)):
            folders[stage] = older
            by_older_code.append(stage)
        if is_finished(folders[stage]):
            whole.add(stage)
        # A model that is trained again need not come out the same, so its old scores go.
        stale = stage in whole and any(
            each.kind in ("train", "fit") and each in chosen and each not in whole for each in stage.inputs.values()
        )
        if stale or stage.kind in force or any(earlier in forced for earlier in stage.inputs.values()):
            forced.append(stage)

    finished = whole - set(forced)
    if missing := [stage for stage in stages if stage in taken - finished]:
        raise UserError(
            f"--only {only} needs the result of {missing[0].name} for these settings and this data, and there is none. "
            f"Run --only {missing[0].kind} first, or leave out --only."
        )
    to_run = [stage for stage in chosen if stage not in finished]
    cached = [stage for stage in stages if stage in finished and (stage in taken or stage in chosen)]
    return Plan(folders, to_run, cached, forced, by_older_code)


def _ancestors(stages: list[Stage]) -> set[Stage]:
    earlier = list({earlier for stage in stages for earlier in stage.inputs.values()})
    return set(earlier) | _ancestors(earlier) if earlier else set()
