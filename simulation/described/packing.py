"""The files of a robot's folder that a fleet keeps."""

from covey.core.errors import InputError
from covey.core.system.files import scratch_writes, write_atomically
from covey.core.system.temporary import temporary_folder
from covey.simulation.described.description import FILE
from covey.simulation.described.robot import DescribedRobot
from covey.simulation.robot import RobotKind

MAX_BYTES = 256 * 2**20
SUFFIXES = ".xml", ".urdf", ".stl", ".obj", ".msh", ".png", ".skn"


def files_of(robot: RobotKind) -> dict[str, bytes]:
    """A described robot's files, by their paths in its folder. An installed robot has none."""
    if type(robot) is not DescribedRobot:
        return {}
    folder = robot.folder
    paths = {folder / FILE, folder / robot.description.model, *robot.policies.glob("*.onnx")}
    paths |= {file for file in folder.rglob("*") if file.suffix.lower() in SUFFIXES}
    paths = {path for path in paths if path.is_file()}
    if (size := sum(path.stat().st_size for path in paths)) > MAX_BYTES:
        raise InputError(f"{folder}: its models have {size:,} bytes; the limit is {MAX_BYTES:,}")
    files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in sorted(paths)}
    with temporary_folder() as copy, scratch_writes():
        for name, data in files.items():
            write_atomically(copy / name, data)
        try:
            DescribedRobot(copy)
        except InputError as error:
            cause = str(error).partition(f"{FILE}: ")[2]
            raise InputError(
                f"{folder}: a copy does not load, so move all that it needs into it: {cause}"
            ) from None
    return files
