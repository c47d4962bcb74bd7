"""Users' files as tokens: sources > readers > columns > rendering > preparation > store, driven by `pipeline`."""

from minirl.data.pipeline import Splits, load
from minirl.data.rendering import Renderer
from minirl.data.store import Rows

__all__ = ["Renderer", "Rows", "Splits", "load"]
