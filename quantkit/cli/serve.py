"""The `serve` command. Its process becomes the engine's, so signals and the status are its own."""

import os
import sys
from importlib.util import find_spec
from typing import Annotated

from typer import Argument, Option

import quantkit
from quantkit.cli.arguments import Checkpoint, Revision
from quantkit.errors import QuantkitError

# What each engine imports, and what installs that. The first that is there is the default.
_ENGINES = {
    "vllm": (["vllm"], "pip install vllm"),
    "transformers": (["fastapi", "uvicorn", "pydantic", "openai"], "pip install 'quantkit[serve]'"),
}


def serve(
    checkpoint: Checkpoint,
    engine_options: Annotated[
        list[str] | None, Argument(help="Passed on, such as --tensor-parallel-size 2.")
    ] = None,
    engine: Annotated[
        str | None, Option(help="vllm or transformers. [default: vllm, if it is installed]")
    ] = None,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(help="The port to listen on.")] = 8000,
    revision: Revision = None,
) -> None:
    """Check a checkpoint, and serve it at an OpenAI-compatible endpoint."""
    if checkpoint.startswith("-"):
        raise QuantkitError(
            f"name the checkpoint before the engine's options, such as {checkpoint}"
        )
    engine = _choose_engine(engine)
    report = quantkit.verify(checkpoint, revision=revision, device="cpu", progress=True)
    if not report.ok:
        raise QuantkitError(
            f"{checkpoint} is damaged: {report.faults[0]}; `quantkit verify` lists every fault"
        )
    if engine == "vllm":
        command = ["vllm.entrypoints.cli.main", "serve", report.path]
        command += ["--served-model-name", checkpoint]
    else:
        command = [
            "quantkit.cli.serve_transformers",
            "@".join(filter(None, (checkpoint, revision))),
        ]
    command += ["--host", host, "--port", str(port), *(engine_options or ())]
    print(f"Starting {engine}.", file=sys.stderr, flush=True)
    # -P keeps modules in the current folder, which may be the checkpoint's, from being imported.
    os.execv(sys.executable, [sys.executable, "-P", "-m", *command])


def _choose_engine(asked: str | None) -> str:
    if asked is not None and asked not in _ENGINES:
        raise QuantkitError(f"the engines are {' and '.join(_ENGINES)}, not {asked!r}")
    wanted = [asked] if asked else list(_ENGINES)
    for engine in wanted:
        if all(map(find_spec, _ENGINES[engine][0])):
            return engine
    remedies = " or ".join(f"`{_ENGINES[engine][1]}` for {engine}" for engine in wanted)
    raise QuantkitError(f"serving needs an engine; run {remedies}")
