"""Install phi from a wheel and from git, and run the demo from each, outside the checkout. Then check a plugin.

Dependencies come from the current environment, so torch is not downloaded again. The git install takes HEAD.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
DEMO = ROOT / "examples" / "demo.py"
SMALL_SCRIPT = ROOT / "examples" / "train_transformer.py"
TINY = "--vocabulary=64", "--layers=1", "--batch=1", "--context=4", "--steps=3", "--device=cpu"
PLUGIN = ROOT / "examples" / "plugin"


class Site:
    """A folder to install into, and to run from."""

    def __init__(self, folder: Path, requirement: str) -> None:
        self.folder, self.packages = folder, folder / "site"
        self.install(requirement)

    def install(self, requirement: str) -> None:
        options = "--quiet", "--no-deps", "--target", str(self.packages)
        subprocess.run([sys.executable, "-m", "pip", "install", *options, requirement], check=True)

    def python(self, *arguments: str, **variables: str) -> str:
        environment = {**os.environ, "PYTHONPATH": str(self.packages), **variables}
        command = [sys.executable, *arguments]
        done = subprocess.run(command, cwd=self.folder, env=environment, text=True, stdout=subprocess.PIPE)
        if done.returncode:
            sys.exit(f"{done.stdout}\n{' '.join(arguments)} failed")
        return done.stdout

    def phi(self, *arguments: str, **variables: str) -> str:
        return self.python(str(self.packages / "bin" / "phi"), *arguments, **variables)


def check_demo(site: Site) -> None:
    for script in (DEMO, SMALL_SCRIPT):
        shutil.copy(script, site.folder)
    package = Path(site.python("-c", "import phi; print(phi.__file__)").strip()).parent
    if package != site.packages / "phi" or not (package / "py.typed").exists():
        sys.exit(f"expected a typed package in {site.packages}, but imported {package}")
    site.python(DEMO.name, *TINY)
    site.phi("trace", "--save", "trace.html", SMALL_SCRIPT.name, "--steps", "3")  # the page needs its style and script
    if sys.platform == "linux":  # the Triton source must have been packaged, too
        site.python(SMALL_SCRIPT.name, "--steps", "1", "--width", "16", "--device", "cpu", FLAGS_emulate_gpu="1")
    print(f"The demo runs {site.folder.name}")


def check_plugin(site: Site) -> None:
    site.install(str(PLUGIN))
    emulated = {"FLAGS_emulate_gpu": "1"} if sys.platform == "linux" else {}
    print(site.phi("doctor"), site.phi("check", "softcap", **emulated), sep="")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        subprocess.run([sys.executable, "-m", "build", "--quiet", "--wheel", "-o", str(folder), str(ROOT)], check=True)
        from_wheel = Site(folder / "from-wheel", str(next(folder.glob("*.whl"))))
        check_demo(from_wheel)
        check_plugin(from_wheel)
        check_demo(Site(folder / "from-git", f"git+{ROOT.as_uri()}"))


if __name__ == "__main__":
    main()
