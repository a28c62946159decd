"""A generated image task, so that the ResNet trains with nothing to download."""

import dataclasses

import numpy as np

from autopar.models.config_checks import check_positive


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stripes:
    """Noisy colour images of stripes, labelled by the stripes' direction."""

    count: int = 4096
    height: int = 32
    width: int = 128
    directions: int = 8

    def __post_init__(self) -> None:
        check_positive(self, "count", "height", "width", "directions")

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        rng = np.random.default_rng(range(self.count)[index])
        label = rng.integers(self.directions)
        angle = np.pi * label / self.directions
        rows, columns = np.ogrid[: self.height, : self.width]
        across = rows * np.cos(angle) + columns * np.sin(angle)
        wave = np.sin(across * rng.uniform(0.4, 1.0) + rng.uniform(0, 2 * np.pi))
        image = wave[..., None] * rng.uniform(0.3, 1.0, 3) + rng.normal(size=(*wave.shape, 3))
        return {"images": image.astype(np.float32), "labels": np.asarray(label, np.int32)}
