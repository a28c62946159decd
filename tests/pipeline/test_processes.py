"""Pipelines across processes."""

import json

import numpy as np
import pytest

from support.one_device import by_path, train_nnx
from support.pipelines import Stacked, clipped_adamw, make, mesh_of
from support.processes import launch, write_script
from support.tiny import batches, config, plain_loss

SCRIPT = """
    import json, sys
    import jax, numpy as np
    import autopar as ap
    from autopar import comm

    comm.init_parallel_env()
    from support.pipelines import Stacked, clipped_adamw, make, mesh_of, piped
    from support.tiny import batches, config

    data, folder, sizes = batches(), sys.argv[1], json.loads(sys.argv[2])
    settings = piped(mode="ZBH1", microbatches=2, **config(1))
    trainer = make(Stacked(3), mesh_of(**sizes), settings, clipped_adamw())
    losses = [float(trainer.step(data[0]).loss)]
    if comm.get_rank() == 0:
        assert trainer.state.step == 1
    trainer.state = trainer.state
    losses += [float(trainer.step(b).loss) for b in ap.shard_dataloader(data[1:], trainer)]
    trainer.save(folder)
    trainer.wait()
    trainer.restore(folder)
    print(json.dumps({
        "losses": losses,
        "verified": trainer.verify(data[0]).ok,
        "evaluated": float(trainer.evaluate(data[:1]).loss),
        "head": np.asarray(trainer.export().head.bias[...]).tolist(),
        "head_blocks": len(trainer.params["head.bias"].addressable_shards),
        "tasks": list(trainer.executables),
    }))
"""


@pytest.mark.parametrize(
    "sizes", [{"pp": 2, "dp": 2}, pytest.param({"dp": 2, "pp": 2}, marks=pytest.mark.slow)], ids=str
)
def test_two_processes_train_as_one_device_does(sizes, tmp_path):
    """With `pp` first a stage lives wholly in one process, and otherwise each spans both."""
    script = write_script(tmp_path, SCRIPT)
    job = launch(script, tmp_path / "saved", json.dumps(sizes), nproc=2, devices=2)
    losses, params = train_nnx(Stacked(3), plain_loss, clipped_adamw(), batches())
    plain = make(Stacked(3), mesh_of(dp=1), config(0), clipped_adamw())
    plain.restore(tmp_path / "saved")
    for path, array in by_path(plain.state.params).items():
        np.testing.assert_allclose(array, params[path], atol=1e-5)
    evaluated = plain.evaluate(batches(1)).loss
    for rank in range(2):
        found = json.loads(job.lines(rank)[-1])
        np.testing.assert_allclose(found["losses"], losses, rtol=1e-5)
        np.testing.assert_allclose(found["evaluated"], evaluated, rtol=1e-5)
        np.testing.assert_allclose(found["head"], params["head.bias"], atol=1e-5)
        assert found["verified"]
        if next(iter(sizes)) == "pp":
            assert found["head_blocks"] == 2 * rank
            assert f"forward_{1 - rank}" not in found["tasks"]
