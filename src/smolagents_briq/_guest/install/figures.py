"""A Matplotlib backend that draws as Agg does, and tells the model why `show` shows nothing."""

from matplotlib.backends.backend_agg import FigureCanvasAgg

FigureCanvas = FigureCanvasAgg


def show(*args: object, **kwargs: object) -> None:
    print("[The figure is not shown: there is no display. Save it with plt.savefig('chart.png').]")
