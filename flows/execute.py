"""Carrying out a plan: starting what it needs, running the flow, and stopping everything again."""

from contextlib import ExitStack

from flows.plan import Plan
from flows.request import Request
from tasks import environment, processes
from tasks.connection import Connection
from tasks.prefect_server import prefect_server
from tasks.step import Services
from tasks.terminal import Terminal
from tasks.tracking import Tracker


def execute(name: str, plan: Plan, request: Request, tracker: Tracker, terminal: Terminal) -> None:
    connection, cluster, pipeline = Connection(request.address), None, None
    environment.prepare(request.home.prefect, local_ray=connection.on_loopback)

    def tidy() -> None:
        terminal.close()
        terminal.say("Interrupted. The same command carries on from the finished stages and the last checkpoints.")
        terminal.mute()
        tracker.mark_interrupted()
        if pipeline:
            pipeline.cancel()

    def handle_signals() -> None:
        processes.exit_on_interrupt(tidy, connection.remove_files)

    handle_signals()
    with ExitStack() as stack:
        stack.callback(terminal.close)
        stack.callback(connection.remove_files)
        stack.enter_context(prefect_server())
        if any(stage.on_ray for stage in plan.to_run):
            stack.callback(connection.close)
            connection.open()
            handle_signals()  # Ray and Prefect each put in handlers of their own

            from tasks.cluster import Cluster

            cluster = Cluster(plan.side_by_side(), request.workers, request.device, joined=bool(connection.address))
        tracker.require_server()

        from flows.pipeline import Pipeline

        pipeline = Pipeline(name, plan, Services(request.home.store, cluster, tracker, terminal))
        pipeline.run(on_start=handle_signals)
