"""Carrying out a plan: starting what it needs, running the flow, and stopping everything again."""

from contextlib import ExitStack

from flows.plan import Plan
from tasks import environment, processes
from tasks.cluster import Cluster
from tasks.prefect_server import temporary_server
from tasks.terminal import Terminal
from tasks.tracking import Tracker
from tasks.workspace import Workspace


def execute(
    name: str, plan: Plan, workspace: Workspace, cluster: Cluster, terminal: Terminal, tags: dict[str, str]
) -> None:
    environment.prepare(workspace.prefect, local_ray=not cluster.address)
    tracker, pipeline = Tracker(workspace, tags), None

    def tidy() -> None:
        terminal.close()
        terminal.say("Interrupted. The same command carries on from the finished stages and the last checkpoints.")
        terminal.mute()
        tracker.mark_interrupted()
        if pipeline:
            pipeline.cancel()

    def handle_signals() -> None:
        processes.exit_on_interrupt(tidy, cluster.remove_files)

    handle_signals()
    with ExitStack() as stack:
        stack.callback(terminal.close)
        stack.callback(cluster.remove_files)
        stack.enter_context(temporary_server())
        if on_ray := [stage for stage in plan.to_run if stage.on_ray]:
            stack.callback(cluster.stop)
            cluster.start(models=len({stage.label for stage in on_ray if stage.kind != "features"}))
            handle_signals()  # Ray and Prefect each put in handlers of their own

        from flows.pipeline import Pipeline
        from tasks.runner import Services

        pipeline = Pipeline(name, plan, Services(cluster, tracker, terminal))
        pipeline.run(on_start=handle_signals)
