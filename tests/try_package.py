"""Builds the package, installs it away from the checkout, and uses it as a stranger would.

The wheel is tried with the required dependencies alone. With --all, so are the sdist and the last
commit as a git URL, the whole conformance suite runs with the oldest release of everything that the
wheel asks for, and the extras are resolved for other platforms.
"""

import argparse
import contextlib
import importlib
import os
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
import tomllib
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
#: By uv's names, each with its `sys.platform`.
PLATFORMS = {
    "x86_64-manylinux_2_28": "linux",
    "aarch64-manylinux_2_28": "linux",
    "x86_64-pc-windows-msvc": "win32",
}
PACKAGES = ("src", "backends", "conformance")
MODULES = ("", ".xp", ".xp.linalg", ".xp.fft", ".xp.special", ".nn", ".nn.init", ".optim")
MODULES += (".random", ".tree", ".distributed")
EXAMPLE = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)[0]
#: What the example leaves out, and needs each of the other dependencies.
FURTHER = """
assert xg.check(loss, model, x, y).ok
xg.fit(model, opt, loss, loader)
xg.save("model.safetensors", half := xg.astype(model, xg.xp.bfloat16))
assert (xg.load("model.safetensors", like=half)[0].bias.value == half[0].bias.value).all()
assert abs(xg.grad(xg.xp.special.erf)(0.0) - 2 / np.pi**0.5) < 1e-15
import sys
assert "xpgrad_numpy.device.machine_code" in sys.modules, "jit compiled nothing"
"""
SOME_CASES = ("--devices", "cpu", "--jobs", "1", "-k", "tanh", "-k", "cholesky", "--programs", "2")


def run(*command):
    """If the command fails, so does this script."""
    done = subprocess.run(command, capture_output=True, text=True)
    require(done.returncode == 0, f"{command} failed:\n{done.stdout}{done.stderr}")


def require(condition, problem):
    if not condition:
        sys.exit(problem)


def build():
    """The sdist, and the wheel made from it. A copy is built, to leave the checkout as it was."""
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "shared")
    shutil.copytree(ROOT, "copy", ignore=ignored)
    run(sys.executable, "-m", "build", "--outdir", "dist", "copy")
    return [next(Path("dist").resolve().glob(pattern)) for pattern in ("*.tar.gz", "*.whl")]


def inspect_wheel(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    held = {name for name in names if ".dist-info/" not in name}
    wanted = {
        path.relative_to(Path("copy", folder)).as_posix()
        for folder in PACKAGES
        for path in Path("copy", folder).rglob("*")
        if path.is_file() and not path.parent.name.endswith(".egg-info")
    }
    require(held == wanted, f"The wheel lacks {wanted - held}, and also has {held - wanted}")
    tops = {name.split("/")[0] for name in held}
    require(all(f"{top}/py.typed" in held for top in tops), "A package has no py.typed")
    require(any(name.endswith("/LICENSE") for name in names), "The wheel has no licence")


def install(name, *requirements):
    """The folder of scripts in a new environment."""
    print(f"Trying the {name}", flush=True)
    venv.create(name, symlinks=os.name != "nt")
    scripts = Path(name, "Scripts" if os.name == "nt" else "bin").resolve()
    pip = (sys.executable, "-m", "pip", "--python", shutil.which("python", path=scripts))
    run(*pip, "install", "--no-compile", *requirements)
    return scripts


def use(scripts, conformance=SOME_CASES):
    run(scripts / "python", "-c", EXAMPLE + FURTHER)
    run(scripts / "xpgrad", "conformance", *conformance)


def oldest():
    """Each requirement at its floor, and what the conformance suite uses if it is there."""
    strict = [x for x in EXTRAS["examples"] if x.startswith("array-api-strict")]
    return [x.replace(">=", "==", 1) for x in [*PROJECT["dependencies"], *strict, "mpmath"]]


def resolve_extras():
    """Each extra, and all that `run.py test` may install, has wheels that fit together."""
    for_tests = runpy.run_path(str(ROOT / "run.py"))["extras_for_tests"]
    for platform, system in PLATFORMS.items():
        print(f"Resolving the extras for {platform}", flush=True)
        uv = (sys.executable, "-m", "uv", "pip", "compile", ROOT / "pyproject.toml")
        uv += ("--python-platform", platform, "--only-binary", ":all:")
        together = [for_tests(cuda, system) for cuda in (None, "cuda12", "cuda13")]
        for extras in [*([extra] for extra in EXTRAS), *together]:
            run(*uv, *(f"--extra={extra}" for extra in extras))


def check_types(scripts):
    lines = ["import xpgrad"]
    for module in (f"xpgrad{name}" for name in MODULES):
        lines += [f"id({module}.{name})" for name in importlib.import_module(module).__all__]
    lines.append("id(xpgrad.xp.no_such_name)  # type: ignore[attr-defined]")
    Path("names.py").write_text("\n".join(lines))
    Path("example.py").write_text(EXAMPLE)
    mypy = (sys.executable, "-m", "mypy", "--python-executable", scripts / "python", "--strict")
    # The example's own functions have no annotations.
    run(*mypy, "--allow-untyped-defs", "--allow-untyped-calls", "names.py", "example.py")
    if pyright := shutil.which("pyright"):
        run(pyright, "--pythonpath", scripts / "python", "names.py", "example.py")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true")
    everything = parser.parse_args().all
    for module in MODULES:  # From the checkout, which the commands below must not see.
        importlib.import_module(f"xpgrad{module}")
    os.environ.pop("PYTHONPATH", None)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["XPGRAD_CACHE_DIR"] = os.path.join(folder, "kernels")
        sdist, wheel = build()
        inspect_wheel(wheel)
        use(scripts := install("wheel", wheel))
        check_types(scripts)
        if everything:
            use(install("sdist", sdist))
            use(install("commit", f"git+{ROOT.as_uri()}"))
            use(install("oldest", wheel, *oldest()), conformance=())
            resolve_extras()
    print("The package works")


if __name__ == "__main__":
    main()
