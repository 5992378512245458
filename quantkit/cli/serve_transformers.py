"""`transformers serve`, with our checkpoints known to `from_pretrained`."""

import typer

import quantkit
from quantkit.models.compat import serve_command

# The engine's further processes import this module too, under another name.
quantkit.register_with_transformers()

if __name__ == "__main__":
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.command()(serve_command())
    app(prog_name="transformers serve")
