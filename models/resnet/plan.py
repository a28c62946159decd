"""An expert's spatial plan for the ResNet."""

from typing import Any

import autopar as ap


def resnet_plan(*, dim: int = -1) -> dict[str, Any]:
    """A `parallelize_plan` for `mp_config` that splits images on width, or with `dim=0` on height.

    One pin is enough: every layer up to the final average keeps the split that it is given.
    """
    return {"stem.conv": ap.ConvParallel(dim=dim)}
