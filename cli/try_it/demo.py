"""covey demo."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from covey.cli.shared.options import Json, Seed, unused_folder
from covey.cli.shared.output import Rows, emit, progress_bars, warn
from covey.core.errors import InputError
from covey.core.system.files import claim_folder

if TYPE_CHECKING:
    from covey.lab.demo.outcome import DemoOutcome, DemoRelease


def demo(
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A new folder. [default: covey-demo]")
    ] = None,
    seed: Seed = None,
    robot: Annotated[
        str | None,
        typer.Option("--robot", metavar="ROBOT", help="A robot's folder, or an installed robot."),
    ] = None,
    policy: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Its policy, as exported. [default: the robot's own]"),
    ] = None,
    dataset: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Learn from this LeRobot dataset, with no simulator."),
    ] = None,
    public: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Of its episodes need no privacy. [default: 5]"),
    ] = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="Half the fleet. Its candidate often fails.")
    ] = False,
    footage: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="A video to mask and send. Run `covey models fetch` first."
        ),
    ] = None,
    serve: Annotated[
        bool, typer.Option("--serve", help="Then serve the console on this fleet, until Ctrl-C.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Run the whole loop on a virtual fleet, and write a report."""
    if dataset and (robot or policy or quick or footage or serve):
        raise InputError(
            "--robot, --policy, --quick, --footage and --serve are for simulated robots, "
            "not --dataset"
        )
    if public and not dataset:
        raise InputError("--public goes with --dataset")
    out = out or unused_folder("covey-demo")
    if dataset:
        raise typer.Exit(0 if _imitate(dataset, out, public, seed, as_json) else 1)
    claim_folder(out, create=False)
    with progress_bars() as progress:
        progress("Starting", 0, 1)
        from covey.lab.demo import story
        from covey.lab.demo.starting_point import StartingPoint

        start = StartingPoint.of(robot, policy)
        progress("Starting", 1, 1)
        result, fleet = story.run_demo(
            out, seed, start, quick=quick, footage=footage, progress=progress
        )
    allowed, erasure, traffic = result.allowance, result.erasure, result.bytes
    sent = sum(traffic.sent.values())
    rows = {
        "Success": result.success,
        "Privacy": result.privacy,
        "Allowance": f"{allowed.dropouts} of {allowed.cohort} robots may drop out, "
        f"and {allowed.colluders} collude",
        "Data": f"{traffic.kept / 1e6:.0f} MB kept, {sent / 1e6:.0f} MB sent; "
        f"{traffic.sent_without_consent} bytes of data from the robot without consent",
        "Clips": f"{result.clips} replayed, {result.clips_explained} added to validation",
        **_release_rows(result, drilled=start.is_bundled),
        "Erasure": f"{erasure.subject}: {erasure.status} "
        f"(clips: {erasure.clips}, logs: {erasure.logs})",
        "Ledger": f"{result.ledger.entries} entries, verified",
        "Report": result.report,
    }
    emit(as_json, result, rows)
    if serve:
        from covey.core.system import processes
        from covey.lab.demo import serving

        def ready(link: str) -> None:
            stream = sys.stderr if as_json else sys.stdout
            print(f"\nSign in to the console (Ctrl-C ends it): {link}", file=stream, flush=True)

        serving.serve(fleet, processes.until_signalled(), ready)
    raise typer.Exit(0 if result.release.stage == "production" else 1)


def _release_rows(result: "DemoOutcome", *, drilled: bool) -> dict[str, str]:
    """Only the bundled robot's demo is `drilled`: it forces a bad release after a good one."""
    reasons = {step.version: step.reason for step in result.rollout}

    def progress_of(release: "DemoRelease") -> str:
        if not release.version:
            return release.stage
        return f"{release.version}: {release.stage} ({reasons[release.version]})"

    rows = {"Release": progress_of(result.release) if result.passed else _not_shipped(result)}
    if drilled:
        rows["Bad release"] = progress_of(result.bad_release)
    return rows


def _not_shipped(result: "DemoOutcome") -> str:
    """What the robots run instead of a candidate, and why."""
    kept = "none"
    if result.release.version:
        kept = f"1, your policy, runs on {result.installed} of {result.robots} robots"
    if result.no_candidate:
        return f"{kept}. The run failed, so it was compared with itself: {result.no_candidate}"
    failed = "; ".join(gate.name for gate in result.gates if not gate.passed)
    return f"{kept}. The candidate failed its gates ({failed}), so it was not shipped"


def _imitate(dataset: Path, out: Path, public: int | None, seed: int | None, as_json: bool) -> bool:
    """Says whether a release reached the canaries."""
    with progress_bars() as progress:
        progress("Starting", 0, 1)
        from covey.lab.demo import demonstrations

        progress("Starting", 1, 1)
        public = public or demonstrations.PUBLIC
        result = demonstrations.demo(dataset, out, public=public, seed=seed, progress=progress)
    warn(*result.warnings)
    error, counts, erasure = result.error, result.episodes, result.erasure
    errors = f"{error.before:.3g} -> {error.after:.3g} on {counts.test} test episodes, in open loop"
    if error.hold_position is not None:
        errors += f"; holding position has {error.hold_position:.3g}"
    failed = [gate for gate in result.gates if not gate.passed]
    release = "none, since the candidate failed its gates"
    if result.release.version:
        release = f"{result.release.version}: signed, and installed on {', '.join(result.canaries)}"
    rows: Rows = [
        ("Episodes", f"{counts.public} public, and {counts.private} on {result.robots} robots"),
        ("Error", errors),
        ("Privacy", f"{result.privacy}, for training, evaluation and gates together"),
        ("Gates", f"{len(result.gates) - len(failed)} of {len(result.gates)} passed"),
        *((f"  {gate.name}", gate.detail) for gate in failed),
        ("Release", release),
        ("Erasure", f"{erasure.subject}: {erasure.status} (episodes: {erasure.logs})"),
        ("Ledger", f"{result.ledger.entries} entries, verified"),
        ("Report", result.report),
    ]
    emit(as_json, result, rows)
    return bool(result.canaries)
