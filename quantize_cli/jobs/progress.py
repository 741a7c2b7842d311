"""How a job tells its caller how far it is."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called on the caller's thread with the stage's name, the bytes done and the bytes in all.

The stages that run the model on text count tokens instead.
"""
