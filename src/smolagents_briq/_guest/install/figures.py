"""A Matplotlib backend that draws as Agg does, in the kernel and in the code's child processes."""

import sys
from typing import Any

from matplotlib.backend_bases import FigureManagerBase
from matplotlib.backends.backend_agg import FigureCanvasAgg


class FigureManager(FigureManagerBase):  # type: ignore[misc]
    """Serves `figure.show()`."""

    def show(self) -> None:
        if _can_show():
            sys.modules["IPython.display"].display(self.canvas.figure)
        else:
            _explain()


class FigureCanvas(FigureCanvasAgg):  # type: ignore[misc]
    """Agg's canvas, with our manager."""

    manager_class = FigureManager


def show(*args: Any, **kwargs: Any) -> None:
    """Serve `plt.show()`. What is shown is then closed, as on a screen, so the next plot starts a new figure."""
    from matplotlib import pyplot

    if not _can_show():
        _explain()
        return
    for number in pyplot.get_fignums():
        pyplot.figure(number).show()
    pyplot.close("all")


def _can_show() -> bool:
    """Whether this is the kernel, and its host takes pictures."""
    shell = sys.modules["IPython"].get_ipython() if "IPython.display" in sys.modules else None
    return shell is not None and "image/png" in shell.display_formatter.active_types


def _explain() -> None:
    print("[The figure is not shown: there is no display. Save it with plt.savefig('chart.png').]")
