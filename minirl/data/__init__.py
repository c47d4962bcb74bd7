"""Users' files as tokens: sources > formats > layouts > render > prepare > store, driven by `load`."""

from minirl.data.loading import Data, load
from minirl.data.render import Renderer
from minirl.data.store import Rows

__all__ = ["Data", "Renderer", "Rows", "load"]
