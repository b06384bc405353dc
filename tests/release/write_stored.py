"""Write stored.tar.xz with a release's own code. Unpack the release with `git archive`, and run:

    PYTHONPATH=RELEASE/.typing:RELEASE python tests/release/write_stored.py ARCHIVE

It holds a fleet of toy robots, their directories, a backup, an exported release, and expected.json,
which is what the release itself read from them. The keys in it guard nothing.
"""

import json
import os
import sys
import tarfile
import tempfile
from contextlib import chdir, suppress
from pathlib import Path
from unittest.mock import patch

from stored_support import FIRST_POLICY, covey, describe_robot, digests, work

from covey.core.consent import Purpose
from covey.core.values import sha256
from covey.lab import unwired
from covey.server import backup, candidates, clips, erasures, releases, rollout, runs
from covey.server.tables.clips import clips as clips_table
from covey.server.training import execution
from covey.server.training.run_file import RunFile
from tests import support

FINISHED = {
    "rounds": 2,
    "episodes": 20,
    "held_out": 40,
    "score_cap": 0.05,
    "strategy": {"name": "fedsgd", "learning_rate": 0.2},
    "privacy": {"epsilon": 8},
}
STOPPED = FINISHED | {"rounds": 4, "episodes": 3, "held_out": 1}
QUESTIONS = (
    "fleet list",
    "consent show owner-1",
    "consent show owner-10",
    "clips list",
    "train list",
    "train show 1",
    "train show 2",
    "dossier list",
    "release list",
    "rollout status",
    "erasure list",
    "ledger verify",
    "alerts",
)


def train_and_release(world):
    work(world, 60)
    world.next_day()
    run = execution.submit(world.fleet, RunFile.model_validate(FINISHED))
    unwired.train(world.fleet, world.robots, run)
    candidates.validate(world.fleet, run.id)
    covey("release create 1 --shadow-only")
    rollout.start(world.fleet, 2)
    world.sync()
    work(world, 20)
    world.next_day()
    rollout.advance(world.fleet)
    covey("validate 1")
    covey("release create 1")
    rollout.start(world.fleet, 3)
    world.sync()


def erase_the_last_owner(world):
    request = erasures.request(world.fleet, support.owner(world.robots[-1]))
    erasures.run(world.fleet)
    world.sync()
    erasures.run(world.fleet)
    return request.id


def let_old_episodes_expire(world):
    """To keep the archive small. The first robot keeps two on which it has spent its budget."""
    for robot in world.robots:
        for log in robot.episodes.logs()[2 if robot is world.robots[0] else 0 :]:
            os.utime(log.path, (0, 0))
        robot.episodes.expire(30)


def stop_a_run_part_way(world):
    def asking(keeper, training, ask=execution.Keeper.asking):
        if training.steps == 2:
            raise KeyboardInterrupt
        ask(keeper, training)

    work(world, 4)
    run = execution.submit(world.fleet, RunFile.model_validate(STOPPED))
    with patch.object(execution.Keeper, "asking", asking), suppress(KeyboardInterrupt):
        unwired.train(world.fleet, world.robots, run)
    runs.stop(world.fleet, run.id)


def write(world):
    fleet, robots = world.fleet, world.add_robots(11)
    for robot in robots[1], robots[-1]:
        world.work(robot, 1, fall_at=30)
    world.next_day()
    world.withdraw(robots[1], Purpose.TRANSCRIPTS)
    train_and_release(world)
    request = erase_the_last_owner(world)
    let_old_episodes_expire(world)
    stop_a_run_part_way(world)
    world.work(robots[0], 1, fall_at=30)
    world.clock.sleep(86_400)
    robots[0].review()  # offline, so its clip and its report wait in the outbox
    releases.export(fleet, 3, Path("3.release"), with_key=True)
    covey("dossier export 1 --out dossier")
    backup.backup(fleet, Path("fleet.backup"))
    with fleet.reading() as connection:
        held = connection.execute(clips_table.select()).all()
    questions = (
        *QUESTIONS,
        f"erasure show {request}",
        "release verify 3.release",
        "robot sent --dir robot-0",
    )
    return {
        "time": world.clock.now().isoformat(),
        "request": request,
        "answers": {question: covey(question) for question in questions},
        "clips": [
            [clip.robot, clip.sha256, digests(clips.read(fleet, clip.robot, clip.sha256).channels)]
            for clip in held
        ],
        "policies": [sha256(releases.policy(fleet, version)) for version in (1, 2, 3)],
        "robots": {robot.name: describe_robot(robot) for robot in robots},
    }


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main(archive):
    os.environ["COVEY_FLEET"] = "fleet"
    first_policy = support.toy_policy(FIRST_POLICY)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        with patch.object(support, "toy_policy", lambda: first_policy):
            world = support.World(Path("fleet"))
        with patch("covey.server.fleet.SystemClock", lambda: world.clock):
            Path("expected.json").write_text(json.dumps(write(world)))
        world.fleet.database.close()
        with tarfile.open(archive, "w:xz") as tar:
            for path in sorted(Path().iterdir()):
                tar.add(path, filter=anonymous)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
