"""A matplotlib backend that sends a rank's figures to the notebook, and then closes them."""

import base64
import io

from matplotlib import pyplot as plt
from matplotlib.backend_bases import FigureManagerBase
from matplotlib.backends.backend_agg import FigureCanvasAgg

from ddp_tutorial.launching.rank_io import MAX_MESSAGE_LENGTH, send_to_launcher


class FigureManager(FigureManagerBase):
    def show(self) -> None:
        png = io.BytesIO()
        self.canvas.figure.savefig(png, format="png", dpi="figure", bbox_inches="tight")
        text = base64.b64encode(png.getvalue()).decode()
        for start in range(0, len(text), MAX_MESSAGE_LENGTH):
            send_to_launcher("png", text[start : start + MAX_MESSAGE_LENGTH])
        send_to_launcher("figure")

    @classmethod
    def pyplot_show(cls, *, block: bool | None = None) -> None:
        try:
            for number in plt.get_fignums():
                manager = plt.figure(number).canvas.manager
                if isinstance(manager, cls):  # The user may have switched to another backend.
                    manager.show()
        finally:
            plt.close("all")


class FigureCanvas(FigureCanvasAgg):
    manager_class = FigureManager  # type: ignore[assignment]
