"""The style that splits a convolution's image."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from autopar.errors import AutoparError
from autopar.program.evaluation import evaluate
from autopar.program.ir import Program
from autopar.program.tracing import trace_program
from autopar.sharding.layout import Layout
from autopar.sharding.marker import pin
from autopar.sharding.mesh import ProcessMesh
from autopar.sharding.placements import Replicate, Shard
from autopar.styles.activations import pin_side
from autopar.styles.base import ModelPins, Module, Style
from autopar.styles.contents import is_stock_conv, over_arrays


@dataclass(frozen=True)
class ConvParallel(Style):
    """Split a conv's input and output on a spatial dim. Devices exchange only halos.

    `dim` counts the spatial dims alone: -1 is an image's width, and 0 its height. The layers that
    follow keep the split.
    """

    dim: int = -1

    def pin_module(self, pins: ModelPins, module: Module, axis: int) -> None:
        ranks = [len(pins.outline.shapes[path]) for path in module.params.values()]
        if not module.spatial_dims and max(ranks, default=0) < 3:
            convs = [path for path, found in pins.outline.modules.items() if found.spatial_dims]
            near = [path for path in convs if path.startswith(module.path)] or convs
            raise pins.refusal(
                f"Module {module.path!r} ({module.type_name}) is no convolution. Name a conv "
                f"layer{f', such as one of {near[:3]}' if near else ''}."
            )
        count = module.spatial_dims or max(ranks) - 2
        if not isinstance(self.dim, int) or not -count <= self.dim < count:
            raise pins.refusal(_no_such_dim(module.path, count, self.dim))
        for path in module.params.values():
            pins.pin_param(path, axis, Replicate())
        if is_stock_conv(module):
            for side in ("input", "output"):
                pin_side(pins, module, side, Shard(self.dim % count - count - 1), axis)
        else:
            pins.claim(f"input 0 of module {module.path!r}", axis, f"split on space {self.dim}")
            pins.add_hook(module.path, _SplitImage(module.path, pins.mesh, axis, self.dim))


@dataclass(frozen=True)
class _SplitImage:
    """A hook for a conv layer of the user's own, whose ops tell in what order its dims are."""

    path: str
    mesh: ProcessMesh
    axis: int
    dim: int

    def __call__(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        images, call_with = over_arrays(call, args, kwargs, lambda x: x.ndim >= 2)
        # Linen lets a module be called only once, so what was traced is also what runs.
        program, result = trace_program(call_with, images[:1], self.mesh, differentiable=True)
        dim = self._input_dim(program)
        layout = Layout.replicated(images[0].ndim).with_state(self.axis, dim)
        outputs = evaluate(program, pin(images[0], self.mesh, layout, [self.axis]))
        return jax.tree.unflatten(jax.tree.structure(result), outputs)

    def _input_dim(self, program: Program) -> int:
        """Follow the conv's dim back through any transposes, pads and casts before it."""
        convs = [op for op in program.body if op.name == "conv_general_dilated"]
        if convs:
            value, space = convs[0].inputs[0], convs[0].params["dimension_numbers"].lhs_spec[2:]
            if not -len(space) <= self.dim < len(space):
                raise AutoparError(_no_such_dim(self.path, len(space), self.dim))
            dims = {value: space[self.dim]}
            for op in reversed(program.body):
                if op.outputs and op.outputs[0] in dims:
                    dim = dims[op.outputs[0]]
                    for index, operand in enumerate(op.inputs):
                        if op.rule is not None and (factors := op.rule.outputs[0][dim]):
                            if factors in op.rule.inputs[index]:
                                dims[operand] = op.rule.inputs[index].index(factors)
                        elif operand.ndim == op.outputs[0].ndim:
                            dims[operand] = dim
            if program.inputs and program.inputs[0] in dims:
                return dims[program.inputs[0]]
        raise AutoparError(
            f"ConvParallel cannot apply to module {self.path!r}: it runs no convolution over its "
            "input. Name a conv layer, or split a dim with PrepareLayerInput(Shard(dim))."
        )


def _no_such_dim(path: str, count: int, dim: Any) -> str:
    return (
        f"Module {path!r} has {count} spatial dims, so ConvParallel's dim must be from {-count} to "
        f"{count - 1}, not {dim!r}. It counts neither the batch nor the channels."
    )
