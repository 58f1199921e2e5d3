"""Runs nnet3c, or its tests, from this checkout. It needs only Python, and sets up .venv itself.

python3 run.py demo          (or any other nnet3c command)
python3 run.py test          (further arguments go to pytest)
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = Path(os.environ.get("NNET3C_VENV", ROOT / ".venv"))
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
MIN_VERSION = (3, 14)


def has_usable_environment():
    """Whether `VENV` has pip and a supported Python, which need not be the running one."""
    version_check = f"import pip, sys; sys.exit(sys.version_info < {MIN_VERSION})"
    return PYTHON.exists() and not subprocess.call(
        [PYTHON, "-c", version_check], stderr=subprocess.DEVNULL
    )


def install_package(extras):
    """Installs the checkout with `extras` into `VENV`, unless the installation is up to date."""
    stamp_path = VENV / f"installed{extras}"
    expected_stamp = str(ROOT) + (ROOT / "pyproject.toml").read_text()
    if PYTHON.exists() and stamp_path.exists() and stamp_path.read_text() == expected_stamp:
        return
    print(f"Installing nnet3c{extras} into {VENV} ...", file=sys.stderr)
    if not has_usable_environment():
        # Only an environment that this script has installed into is deleted.
        clear = (VENV / "pyvenv.cfg").exists() and any(VENV.glob("installed*"))
        venv.create(VENV, clear=clear, with_pip=True, symlinks=os.name != "nt")
    pip_command = [PYTHON, "-m", "pip", "install", "--quiet", "--editable", f".{extras}"]
    if subprocess.call(pip_command, cwd=ROOT, stdout=sys.stderr):
        sys.exit("The installation failed. pip's message is above.")
    stamp_path.write_text(expected_stamp)


def main(arguments):
    if sys.version_info < MIN_VERSION:
        sys.exit(f"nnet3c needs Python 3.14 or later, but this is {sys.version.split()[0]}.")
    if arguments[:1] == ["test"]:
        install_package("[test]")
        xdist_options = ["-n", "auto", "--maxprocesses", "4", "--dist", "worksteal"]
        return subprocess.call(
            [PYTHON, "-m", "pytest", "-q", *xdist_options, *arguments[1:]], cwd=ROOT
        )
    install_package("")
    return subprocess.call([PYTHON, "-m", "nnet3c", *arguments])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
