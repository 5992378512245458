"""`python -m quantkit` is the `quantkit` command."""

from importlib import import_module

# By name, because `cli/` only becomes `quantkit.cli` on installation, where mypy cannot follow.
import_module("quantkit.cli").main()
