import re
from pathlib import Path

import nbclient
import nbformat
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("experiments/**/README.md")]


def test_python_page_runs(run, phantoms, tmp_path, monkeypatch):
    (tmp_path / "my_images").symlink_to(phantoms)
    (tmp_path / "my_run").symlink_to(run)
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)), names)
    assert names["dice"].compute().item() == pytest.approx(names["trainer"].callback_metrics["test/dice"].item())
    assert names["prediction"].mask.ndim == 2


@pytest.mark.parametrize(
    ("name", "parameter_source", "check"),
    [
        ("first_sweep", "CASES, EPOCHS = 20, 1", "assert len(pd.read_csv('report/tables/leaderboard.csv')) == 1"),
        ("own_lightning_code", "CASES, EPOCHS = 40, 8", "assert Dice()(predictions, targets) > 0.3"),
        ("abus", "CASES, EPOCHS, SPACING = 12, 1, [4, 1, 1]", "assert len(pd.read_csv('found/volumes.csv')) > 0"),
    ],
)
def test_notebooks_run(name, parameter_source, check, tmp_path):
    notebook = nbformat.read(ROOT / f"notebooks/{name}.ipynb", 4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    (parameters,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    parameters.source = parameter_source
    notebook.cells.append(nbformat.v4.new_code_cell(check))
    nbclient.execute(notebook, cwd=str(tmp_path))


def test_links_resolve():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https)([^)#]+)", page.read_text())]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
