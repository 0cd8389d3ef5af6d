"""Helpers for tests that compare directory trees."""

import os
import subprocess
import sys
from pathlib import Path


def read_tree(directory, exclude=()):
    """Return the bytes of each file and the target of each link, by relative path."""
    return {
        name: path.readlink() if path.is_symlink() else path.read_bytes()
        for path in directory.rglob("*")
        if (path.is_symlink() or path.is_file())
        and not (name := path.relative_to(directory).as_posix()).startswith(exclude)
    }


def write_file(path, text="The user's own text.\n"):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def run_git(directory, *arguments):
    command = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com", *arguments]
    return subprocess.run(command, cwd=directory, check=True, capture_output=True, text=True).stdout


def run_dvc(directory, *arguments):
    """Run DVC's command line with this environment's `stepsift` on PATH."""
    scripts = Path(sys.executable).parent
    environment = os.environ | {"PATH": f"{scripts}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.run(
        [scripts / "dvc", *arguments], cwd=directory, env=environment, capture_output=True, text=True
    )
