"""Measures each way of loading a tile, for the planner. Run `python -m gemmc.calibrate --help`.

Only the command line and the target description that it writes are public.
"""

__all__: list[str] = []
