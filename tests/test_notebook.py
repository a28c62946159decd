import copy
import re
import sys
from pathlib import Path

import nbformat
import pytest
from jupyter_client import KernelManager
from nbclient import NotebookClient

from support import processes

NOTEBOOK = Path(__file__).parents[1] / "docs" / "quick-start.ipynb"


@pytest.mark.slow
def test_the_quick_start_runs_with_each_cell_run_twice(tmp_path):
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    notebook.cells = [copy.deepcopy(cell) for cell in code for _ in range(2)]
    manager = KernelManager(ip="127.0.0.1")
    manager.kernel_spec.argv[0] = sys.executable
    client = NotebookClient(notebook, km=manager, timeout=500)
    client.execute(env=processes.environment(), cwd=tmp_path, cleanup_kc=True)

    outputs = [output for cell in notebook.cells for output in cell.outputs]
    shown = [output.data for output in outputs if "data" in output]
    printed = "".join(output.text for output in outputs if output.get("name") == "stdout")
    assert shown[0]["text/plain"].count("CpuDevice") == 8
    plans = [data["text/html"] for data in shown if "head.kernel" in data.get("text/html", "")]
    assert len(plans) == 6
    assert "256 x v5e" in plans[-1]
    assert printed.count("Shard(1)]") == 2
    first, trained, again, longer, *pinned = map(float, re.findall(r"loss (\S+)", printed))
    assert first > trained == again > longer
    assert pinned == pytest.approx([longer] * 2, abs=2e-3)
