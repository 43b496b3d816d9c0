"""`nox` runs lint, types and tests. `nox -l` lists the rest."""

import os
import shutil
from pathlib import Path

import nox

nox.needs_version = ">=2025.2.9"
nox.options.sessions = ["lint", "types", "tests"]
nox.options.reuse_existing_virtualenvs = True

# Pinned so that a new torch cannot turn the default sessions red. `cpu` covers the range.
TORCH = os.environ.get("MASKSPEC_TORCH", "torch==2.13.0")
MATRIX = [("3.10", "2.4.1"), ("3.12", "2.6.0"), ("3.11", "2.13.0"), ("3.13", "2.14.1")]
FOLDERS = ["spec", "reference", "strategies", "conformance"]
PROJECT = nox.project.load_toml("pyproject.toml")


def on_each_torch(name):
    """`nox -t cpu-2.4.1` then runs one of them."""
    versions = [nox.param(python, torch, tags=[f"{name}-{torch}"]) for python, torch in MATRIX]
    return nox.parametrize("python,torch", versions)


def group(*names):
    return nox.project.dependency_groups(PROJECT, *names)


def install(session, *groups, extras="test"):
    session.install(TORCH, "-e", f".[{extras}]", *group(*groups))


@nox.session
def lint(session):
    session.install(*group("lint"))
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("lint-imports", "--no-cache", env={"PYTHONPATH": os.pathsep.join(FOLDERS)})


@nox.session
def types(session):
    # mypy reads torch and never runs it, so compiling it would be wasted.
    session.install("--no-compile", TORCH, "-e", ".[test]", *group("types"))
    session.run("mypy")


@nox.session
def tests(session):
    """`-- --seeds 20` runs the catalogues on more seeds."""
    session.install("--no-compile", TORCH, "-e", ".[test,hf,tables]", *group("tests"))
    # pip would compile on one core, with other packages' tests and without this source. Some
    # files are for a newer Python, which gives exit code 1.
    compile_all = "python", "-m", "compileall", "-qq", "-j0", "-x", "site-packages/.*/tests/"
    session.run_install(*compile_all, session.virtualenv.location, *FOLDERS, success_codes=[0, 1])
    # Each core has a worker already, so further threads would only wait for one another.
    one_thread = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    session.run("pytest", "-q", "-n", "auto", "--dist=worksteal", *session.posargs, env=one_thread)


@nox.session(venv_backend="micromamba|venv")
@on_each_torch("cpu")
def cpu(session, torch):
    """The tests on each torch version. conda-forge's CPU builds are far smaller than pip's."""
    if session.venv_backend == "micromamba":
        session.conda_install(f"pytorch-cpu={torch}", channel="conda-forge", auto_offline=False)
    else:
        session.install(f"torch=={torch}")
    session.install(".[test,tables]", *group("frames"))
    session.run("pytest", "-q", "-n", "auto", *session.posargs)


@nox.session(venv_backend="micromamba|venv")
@on_each_torch("cuda")
def cuda(session, torch):
    """The CUDA tests on each torch version. Without a GPU it fails."""
    if not shutil.which("nvidia-smi"):
        session.error("no NVIDIA GPU: nvidia-smi was not found")
    session.install(f"torch=={torch}", ".[test]" if torch == "2.4.1" else ".[test,hf]")
    session.run("pytest", "-q", "-m", "cuda", "--require-cuda", *session.posargs)


@nox.session(python="3.10", venv_backend="micromamba")
def floors(session):
    """The tests on the oldest version of each dependency that pyproject.toml admits."""
    extras = PROJECT["project"]["optional-dependencies"]
    stated = [
        *PROJECT["project"]["dependencies"],
        *extras["hf"],
        *extras["tables"],
        *extras["test"],
    ]
    oldest = dict(each.split(">=") for each in stated if ">=" in each)
    torch = oldest.pop("torch")
    session.conda_install(f"pytorch-cpu={torch}", channel="conda-forge", auto_offline=False)
    # Apart from the others, since the newest huggingface-hub asks for more than our floors.
    session.install(f"transformers=={oldest.pop('transformers')}")
    pinned = (f"{name}=={version}" for name, version in oldest.items())
    session.install(".[test]", *group("frames"), *pinned)
    session.run("pytest", "-q", "-n", "auto", *session.posargs)


@nox.session
def docs(session):
    """Build the API reference from the docstrings, in build/api."""
    install(session, "docs")
    modules = ["maskspec", *(f"maskspec.{name}" for name in ("reference", "oracle", "strategies"))]
    session.run("pdoc", "--docformat=google", "--output-directory=build/api", *modules)


@nox.session
def package(session):
    """Install from a wheel and from a git URL, and run outside the checkout."""
    folder, root = Path(session.create_tmp()).resolve(), Path.cwd()
    session.install(TORCH)
    session.run("pip", "wheel", "-q", "--no-deps", "-w", folder, ".")
    session.chdir(folder)
    square = "torch.nn:Transformer.generate_square_subsequent_mask"
    for source in (next(folder.glob("*.whl")), f"git+{root.as_uri()}"):
        session.install(str(source))
        session.run("maskspec", "check", square, "--as", "causal_mask", "--html", "report.html")
        session.run("pip", "uninstall", "-q", "-y", "maskspec")


def rewrite(page, table):
    """Replace what stands between a page's two markers."""
    marker = "<!-- generated -->"
    before, _, after = Path(page).read_text().split(marker)
    Path(page).write_text(f"{before}{marker}\n{table.strip()}\n{marker}{after}")


@nox.session
def peers(session):
    """Regenerate the table in docs/peers.md."""
    install(session, extras="peers")
    rewrite(
        "docs/peers.md", session.run("maskspec", "peers", "--markdown", silent=True, stderr=None)
    )


@nox.session
def bench(session):
    """Time ours beside each alternative, and regenerate the table in docs/benchmarks.md."""
    install(session, "bench", extras="test,hf")
    rewrite(
        "docs/benchmarks.md", session.run("python", "benchmarks/speed.py", silent=True, stderr=None)
    )


@nox.session
def models(session):
    """Audit real models: some pretrained ones, and every causal-LM type of transformers."""
    install(session, "models", extras="hf")
    session.install("--no-deps", *group("knowledge-tracing"))
    session.run("python", "benchmarks/real_models.py")
    session.run("python", "benchmarks/causal_lms.py", *session.posargs)


@nox.session
def trainers(session):
    """Watch the trainers of transformers, TRL and Lightning."""
    install(session, "trainers", extras="hf")
    session.run("python", "benchmarks/real_trainers.py", *session.posargs)


@nox.session
def batches(session):
    """Try `compare` and the audit of a table on real code, and measure a table's limits."""
    install(session, "batches", extras="hf,tables")
    session.run("python", "benchmarks/real_batches.py", *session.posargs)
    session.run("python", "benchmarks/limits_of_tables.py")


@nox.session
def fuzz(session):
    """Check the trace's rules against experiments, on torch's own operator samples."""
    install(session, "fuzz")
    session.run("python", "benchmarks/fuzz_trace.py", *session.posargs)


@nox.session
def mutation(session):
    """Mutate the reference, and count the mutants that the laws alone kill."""
    install(session, "mutation")
    session.run("python", "benchmarks/mutation.py", *session.posargs)
