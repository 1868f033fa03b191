"""The sample of Fashion-MNIST that ships with the package."""

from pathlib import Path

from ddp_tutorial.data.images.idx import idx_images
from ddp_tutorial.data.images.memory import Images
from ddp_tutorial.errors import UsageError

SAMPLE_FOLDER = Path(__file__).parents[1] / "sample"
# The zip of this package that is embedded in a Kubernetes job has no room for the sample.
DEFAULT_SOURCE = "sample" if SAMPLE_FOLDER.is_dir() else "synthetic"
FASHION_CLASSES = [
    *("T-shirt", "trousers", "pullover", "dress", "coat"),
    *("sandal", "shirt", "trainer", "bag", "ankle boot"),
]


def sample_images(split: str) -> Images:
    if not SAMPLE_FOLDER.is_dir():
        raise UsageError(
            "This copy of ddp_tutorial does not include the sample images. "
            "Use --data synthetic, --data fashion-mnist or --data FOLDER."
        )
    images = idx_images(SAMPLE_FOLDER, split)
    return Images(images.pixels, images.labels, FASHION_CLASSES)
