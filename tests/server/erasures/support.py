from dataclasses import replace
from datetime import timedelta

from sqlalchemy import select

from covey.compliance.requests import holds, subject_requests
from covey.core.data.clip import Clip, TranscriptLine
from covey.core.protocol.gateway import Period
from covey.server import erasures
from covey.server.clips.encrypted_objects import ClipId
from covey.server.storage.schema import schema
from tests.support import CONTRACT, MORNING, fall_clip, whole_chunk


def hours(since, until):
    return Period(since=MORNING + timedelta(hours=since), until=MORNING + timedelta(hours=until))


def fall_at(world, robot, *at_hours):
    """One episode of five seconds, and its clip, at each of those hours after the morning."""
    for hour in at_hours:
        world.clock.sleep((MORNING + timedelta(hours=hour) - world.clock.now()).total_seconds())
        world.work(robot, 1, fall_at=30)
        world.sync([robot])


def rows(world, table, **where):
    with world.fleet.reading() as connection:
        return connection.execute(select(schema().tables[table]).filter_by(**where)).all()


def clips_of(world, robot, **where):
    return {
        ClipId(row.robot, row.sha256) for row in rows(world, "clips", robot=robot.name, **where)
    }


def logged_hours(logs):
    return [round((log.read().header.started - MORNING) / timedelta(hours=1)) for log in logs]


def now_of(world, request):
    with world.fleet.reading() as connection:
        return subject_requests.find(connection, request.id)


def swept(world, request):
    erasures.run(world.fleet)
    return now_of(world, request)


def carried_out(world, request):
    world.sync()
    return swept(world, request)


def hold(world, **scope):
    review = world.clock.now().date() + timedelta(days=60)
    return holds.place(world.fleet, ground="claim 17", owner="Legal", review=review, **scope)


def send_spoken(world, robot, seed=0):
    clip = Clip.checked(fall_clip(seed, world.clock.now()), CONTRACT)
    lines = tuple(
        TranscriptLine(time_s=1, source=source, text=f"said by {source}")
        for source in ("speech", "teleoperation", "marker")
    )
    data = replace(clip, header=clip.header.model_copy(update={"lines": lines})).to_bytes()
    world.gateway(robot).upload_clip(chunk := whole_chunk(data))
    return ClipId(robot.name, chunk.sha256)
