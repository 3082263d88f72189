"""Imported by the warm process. It does once what flytekit would do in every worker, at its first `@task`."""

from flytekit.core.docstring import Docstring
from flytekit.core.type_engine import TypeEngine

TypeEngine.lazy_import_transformers()
Docstring("")  # Compiles its parsers' patterns.
