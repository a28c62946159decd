"""Where models are cut, and what the plan says. Nothing here compiles."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import autopar as ap
from support.pipelines import LinenStacks, Stacked, mesh_of, piped
from support.tiny import WIDTH, Tiny, batches, linear, loss_fn, token_losses

END, BEGINNING = ap.SplitPoint.END, ap.SplitPoint.BEGINNING
BATCH = batches(1)[0]


def plan_of(model, config, stages=2, loss=loss_fn, batch=BATCH, **sizes):
    mesh = mesh_of(pp=stages, **sizes)
    return ap.dry_run(model, optax.sgd(0.1), loss, batch, mesh=mesh, config=config).plan


def stages_of(model, config, stages=2, **options):
    """Of each module that has a kernel or a table, in the order of their names."""
    found = plan_of(model, config, stages, **options).pipeline.stages
    ends = ("up.kernel", "mix.kernel", "head.kernel", "embedding")
    return {
        path.rsplit(".", 1 + path.endswith(ends[:2]))[0]: "".join(map(str, held))
        for path, held in found.items()
        if path.endswith(ends)
    }


def tiny_stages(blocks, embed="0", head=None):
    numbered = {f"blocks.{index}": stage for index, stage in enumerate(blocks)}
    return numbered | {"embed": embed, "head": head or blocks[-1]}


@pytest.mark.parametrize(
    ("config", "stages", "expected"),
    [
        (piped("blocks"), 3, tiny_stages("00112")),
        (piped(["blocks", "head"]), 3, tiny_stages("00112", head="2")),
        (piped("blocks", "VPP", 2), 2, tiny_stages("00101")),
        (piped({"embed": END, "blocks.4": BEGINNING}), 3, tiny_stages("11112")),
        (piped({r"blocks\.[04]": "END"}), 3, tiny_stages("01111", head="2")),
        (piped({"blocks.1.up": BEGINNING}), 2, tiny_stages("01111")),
    ],
)
def test_a_split_spec_deals_out_the_layers(config, stages, expected):
    assert stages_of(Tiny(5), config, stages) == expected


def test_auto_counts_the_head():
    assert stages_of(Tiny(4), piped("auto")) == tiny_stages("0011")
    assert stages_of(Tiny(4, vocab=1000), piped("auto")) == tiny_stages("0000", head="1")


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (piped("blocks"), "00011"),
        (piped("blocks", "VPP", 2), "00101"),
        (piped({"blocks.0": END}), "01111"),
        (piped({"blocks": END}), "0"),
    ],
)
def test_a_scanned_stack_is_cut_along_its_layers(config, expected):
    assert stages_of(Stacked(5), config) == {"embed": "0", "blocks": expected, "head": "1"}


def test_layers_are_found_under_remat_and_in_linen_scans():
    expected = {"embed": "0", "h_0": "0", "h_1": "0", "stack": "112", "head": "2"}
    assert stages_of(LinenStacks(), piped(["h", "stack"]), 3) == expected
    assert stages_of(LinenStacks(), piped("h"))["h_1"] == "1"


def guarded(*ids):
    def loss(model, batch):
        x = model.embed(batch["ids"])
        for chunk, block in zip(ids, model.blocks):
            with ap.chunk_id_guard(chunk):
                x = block(x)
        return ap.mean(model.head(x) ** 2)

    return loss


def test_guards_mark_chunks():
    assert stages_of(Tiny(3), piped(None), loss=guarded(5, 9, 9)) == tiny_stages("011")
    with pytest.raises(
        ap.AutoparError, match=r"marks 3 chunks \[0, 1, 2\], but the pipeline has 2"
    ):
        plan_of(Tiny(3), piped(None), loss=guarded(0, 1, 2))
    with pytest.raises(ap.AutoparError, match=r"blocks\.1\.norm, reads a result of a later chunk"):
        plan_of(Tiny(3), piped(None), loss=guarded(1, 0, 1))


def test_a_model_that_is_called_twice_crosses_the_stages_twice():
    def loss(model, batch):
        other = batch | {"ids": batch["labels"]}
        return ap.mean(jnp.tanh(token_losses(model, batch) - token_losses(model, other)))

    plan = plan_of(Tiny(2), piped(), loss=loss)
    sent = [c for c in plan.collectives if c.kind == "permute" and c.shape]
    assert [(c.shape, c.count) for c in sent] == [((4, 6, WIDTH), 4)] * 2


@pytest.mark.parametrize(
    ("config", "stages", "message"),
    [
        (piped("blocks"), 4, "'blocks' names 2 layers, too few for 4 chunks"),
        (piped("blocks", "VPP", 2), 2, "too few for 4 chunks"),
        (piped("auto"), 4, "The model has 3 layers, too few for 4 chunks"),
        (piped("block"), 2, "matches no layers.*Did you mean 'blocks'"),
        (piped({"blocks.7": END}), 2, "'blocks.7' matches no module"),
        (piped({"blocks.0": "middle"}), 2, "Use ap.SplitPoint.END"),
        (piped({r"blocks\.\d": END}), 2, "makes 2 cuts.*need 1"),
        (piped({"blocks.0.dropout": END}), 2, "computes nothing in that module"),
        (piped({"embed": BEGINNING}), 2, "leaves a stage empty"),
        (piped({"blocks.0": END, "blocks.1": BEGINNING}), 3, "leaves a stage empty"),
        (piped(3), 2, "Give the name of a list of layers"),
        (piped("blocks", "VPP", 2, 3), 2, "cannot use accumulate_steps=3. Use 2 or 4"),
        (piped("blocks", "1F1B", 2), 2, "vpp_degree=2 needs schedule_mode 'VPP'"),
        (piped("blocks", "GPipe"), 2, "schedule_mode is 'GPipe'"),
        (piped(dp_config={"mesh_dim": "pp"}), 2, "cannot split the batch or a parameter too"),
    ],
)
def test_bad_cuts_are_refused_before_anything_compiles(config, stages, message):
    model, compiled = Tiny(2), []

    def note(event, seconds, **details):
        compiled.append(event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        with pytest.raises(ap.AutoparError, match=message):
            mesh = mesh_of(pp=stages)
            ap.parallelize(model, optax.sgd(0.1), loss_fn, BATCH, mesh=mesh, config=config)
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    assert not any(compiled)


def test_other_refusals():
    with pytest.raises(ap.AutoparError, match="has no dim 'pp'"):
        ap.parallelize(Tiny(), optax.sgd(0.1), loss_fn, BATCH, mesh={"dp": 8}, config=piped())
    with pytest.raises(ap.AutoparError, match="Pass loss_fn and example_batch"):
        ap.parallelize(Tiny(), optax.sgd(0.1), mesh=mesh_of(pp=2), config=piped())
    with pytest.raises(ap.AutoparError, match="inside a loop"):
        plan_of(Stacked(), piped({"blocks.mix": END}))


class Feedback(nnx.Module):
    def __init__(self):
        self.blocks = nnx.List([linear(WIDTH, WIDTH), linear(WIDTH, WIDTH)])
        self.last = nnx.Variable(jnp.zeros(WIDTH))

    def __call__(self, x):
        x = self.blocks[1](self.blocks[0](x + self.last[...]))
        self.last[...] = x.mean(0)
        return x


def test_state_that_flows_back_to_an_earlier_stage_is_refused():
    batch = jax.ShapeDtypeStruct((8, WIDTH), jnp.float32)
    with pytest.raises(ap.AutoparError, match="changed in a later chunk"):
        plan_of(Feedback(), piped(), loss=lambda model, x: model(x).sum(), batch=batch)


def test_the_report_draws_the_timeline():
    plan = plan_of(Tiny(4), piped())
    assert plan.pipeline.idle_share == pytest.approx(1 / 5)
    assert "idle 20.0%" in str(plan)
    assert "stage 0 |F0 F1 ......B0--- F2 B1--- F3 B2--- ...B3--- |" in str(plan)
    assert "stage 1 |...F0 B0--- F1 B1--- F2 B2--- F3 B3--- ......|" in str(plan)
    assert "holds blocks.2-3, head" in str(plan)


def test_planned_activations_grow_with_the_microbatches_only_under_f_then_b():
    def saved(mode, count):
        batch = batches(1, rows=2 * count)[0]
        plan = plan_of(Tiny(2), piped("blocks", mode, 1, count), batch=batch)
        return plan.memory["saved activations"]

    assert saved("1F1B", 32) == saved("1F1B", 8)
    assert saved("FThenB", 32) > 3.5 * saved("FThenB", 8)
