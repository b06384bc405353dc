"""Build Isaac Lab's environment, and find it again.

Isaac Lab needs Python 3.12 and an older MuJoCo than Covey's. It is installed without its declared
dependencies, which include CUDA and the proprietary omniverseclient.
"""

import os
import shutil
import subprocess
from pathlib import Path

from platformdirs import user_cache_path

from covey.core.errors import InputError, use
from covey.core.system import processes
from covey.core.system.files import make_folder, write_atomically
from covey.core.system.progress import Progress, silent

VERSION = "3.0.0"
_CONDA = "python=3.12", "pip", "pytorch=2.13.0=cpu_generic*", "numpy=2.4"
_PIP = (
    *("newton[sim]==1.6.1", "warp-lang==1.17.0", "mujoco==3.12.0", "mujoco-warp==3.12.0"),
    *("usd-exchange==3.0.1", "newton-usd-schemas==0.6.0", "scipy==1.18.1", "trimesh==5.2.5"),
    *("gymnasium==1.4.0", "h5py==3.16.0", "lazy-loader==0.6", "pillow==13.0.0"),
    *("prettytable==3.19.0", "psutil==7.2.2", "pyyaml==6.0.5", "requests==2.34.2"),
    *("rich==15.0.0", "tqdm==4.70.2", "packaging"),
)
_RECIPE = "\n".join([f"isaaclab=={VERSION}", *_CONDA, *_PIP, ""]).encode()
_LOCK, _DONE = "setup.lock", "installed.txt"


def default_folder() -> Path:
    return Path(os.environ.get("COVEY_ISAACLAB") or user_cache_path("covey") / "isaaclab")


def python(named: Path | None) -> Path:
    """The one that the user named, or else the one that `setup` made in the default folder."""
    if named is None:
        if not (default_folder() / _DONE).is_file():
            raise InputError(
                f"{default_folder()}: Isaac Lab is not installed there",
                use(
                    "run {}, or name the Python of an install with --python",
                    "sim setup isaaclab",
                    advice="ask an operator to install it",
                ),
            )
        return _python_in(default_folder())
    if not (program := shutil.which(named.expanduser())):
        raise InputError(f"{named}: not a program; name the Python of an Isaac Lab install")
    return Path(program).absolute()  # not resolved: a virtual environment's Python is a link


def kernel_cache(python: Path) -> Path | None:
    """Beside an environment that `setup` made. Any other keeps Warp's own choice."""
    folder = python.parent.parent.parent
    return folder / "kernels" if (folder / _DONE).is_file() else None


def setup(folder: Path, progress: Progress = silent) -> Path:
    """Returns the environment's Python. A finished install is kept, and any other is redone."""
    ours = (folder / _LOCK).exists()
    if not ours and folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder}: already in use; name a new or empty folder")
    interpreter, done = _python_in(folder), folder / _DONE
    if interpreter.exists() and done.is_file() and done.read_bytes() == _RECIPE:
        return interpreter
    if not (conda := next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)):
        raise InputError(
            "Isaac Lab's Python and PyTorch come from conda-forge; install micromamba, "
            "or name the Python of an install that you have with --python"
        )
    make_folder(folder)
    with processes.sole_owner(folder / _LOCK, "covey sim setup"):
        done.unlink(missing_ok=True)
        shutil.rmtree(prefix := interpreter.parent.parent, ignore_errors=True)
        channel = "--override-channels", "--channel", "conda-forge"
        pip = str(interpreter), "-I", "-m", "pip", "install", "--disable-pip-version-check"
        commands = (
            (conda, "create", "--yes", "--prefix", str(prefix), *channel, *_CONDA),
            (*pip, *_PIP),
            (*pip, "--no-deps", f"isaaclab=={VERSION}"),
        )
        with (log := folder / "setup.log").open("wb") as output:
            for number, command in enumerate(commands):
                progress("Installing Isaac Lab", number, len(commands))
                process = subprocess.run(
                    command, stdin=subprocess.DEVNULL, stdout=output, stderr=output
                )
                if process.returncode:
                    raise InputError(f"{log}: the install failed; read it, and run this again")
        write_atomically(done, _RECIPE)
        progress("Installing Isaac Lab", len(commands), len(commands))
    return interpreter


def _python_in(folder: Path) -> Path:
    return folder.absolute() / "env" / "bin" / "python"
