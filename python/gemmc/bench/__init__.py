"""Checks and times gemmc beside its peers. Run `python -m gemmc.bench --help`.

Only the command line and its JSON are public. To add a kind of work, write one module that
satisfies `_work.Kind` and name it in `_work.KINDS`.
"""

__all__: list[str] = []
