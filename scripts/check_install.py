"""Install mlxbridge in a new environment outside the checkout, and run the README's examples there."""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
README = (ROOT / "README.md").read_text(encoding="utf-8")
FOLDERS = {"mlxbridge": "mlxbridge", "custom_kernels": "mlxbridge/custom_kernels"}
OUR_OWN_LINE = re.compile(r"\[ *\d+\.\d s\] |mlxbridge: note: ")


def pip(home: Path, *arguments: str | Path) -> None:
    subprocess.run([home / "env/bin/python", "-m", "pip", "--quiet", *arguments], check=True)


def built_wheel(home: Path) -> str:
    """From a copy, since setuptools would add whatever an earlier build left in the checkout."""
    leftovers = shutil.ignore_patterns(".*", "build", "*.egg-info", "*.mlpackage", "*.mlxbridge")
    pip(home, "wheel", "--no-deps", "-w", home, shutil.copytree(ROOT, home / "source", ignore=leftovers))
    return next(home.glob("*.whl")).as_uri()


def check_files(home: Path) -> None:
    (installed,) = home.glob("env/lib/python*/site-packages")
    for folder, place in FOLDERS.items():
        for file in (ROOT / folder).rglob("*.*"):
            name = Path(place, file.relative_to(ROOT / folder))
            if file.suffix in (".h", ".metal", ".py", ".typed") and not (installed / name).exists():
                sys.exit(f"{name} was not installed")


def run(home: Path, program: str, *arguments: str) -> subprocess.CompletedProcess[str]:
    """With empty caches, so that kernels are compiled from the installed sources."""
    print("$", shlex.join([program, *arguments]), flush=True)
    command, variables = [home / "env/bin" / program, *arguments], {"XDG_CACHE_HOME": str(home / "cache")}
    done = subprocess.run(command, cwd=home, env=os.environ | variables, capture_output=True, text=True)
    print(done.stderr + done.stdout, flush=True)
    return done


def check_no_back_end(home: Path) -> None:
    done = run(home, "mlxbridge", "doctor")
    if not done.returncode or not re.fullmatch(r"mlxbridge: error: .*pip install.*\n", done.stderr):
        sys.exit("Without a back end, the command must fail with one line that says what to install")


def check_example(home: Path, *command: str) -> None:
    done = run(home, *command)
    if done.returncode or not done.stdout.strip():
        sys.exit("The example failed")
    if not all(map(OUR_OWN_LINE.match, done.stderr.splitlines())):
        sys.exit("A warning or a progress bar leaked into the output")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--git", action="store_true", help="install the last commit by URL, not a wheel")
    parser.add_argument("--quick", action="store_true", help="leave out the language model")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="mlxbridge é ") as folder:
        home = Path(folder)
        venv.create(home / "env", with_pip=True)
        # Older pip refuses a git URL that has no host.
        url = ROOT.as_uri().replace("file://", "git+file://localhost") if options.git else built_wheel(home)
        pip(home, "install", f"mlxbridge @ {url}")
        check_files(home)
        if sys.platform == "linux":
            check_no_back_end(home)
        pip(home, "install", f"mlxbridge[{'cpu' if options.quick else 'cpu,lm'}] @ {url}")
        snippets = re.findall(r"^```python\n(.*?)^```", README, re.MULTILINE | re.DOTALL)
        (home / "example.py").write_text("\n".join(snippets), encoding="utf-8")
        check_example(home, "python", "example.py")
        commands = [] if options.quick else re.findall(r"^mlxbridge .*", README, re.MULTILINE)
        for command in ["mlxbridge doctor", *commands]:
            check_example(home, *shlex.split(command, comments=True))
    print("The installation works.")


if __name__ == "__main__":
    main()
