import re
import runpy

import pytest

from tests.support import ROOT, finish, import_nnx, start


@pytest.mark.parametrize("name", ["flax_nnx", "equinox_mlp", "sharded"])
def test_the_example_saves_memory_and_learns(name, capsys):
    if name == "flax_nnx":
        import_nnx()
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    output = capsys.readouterr().out
    first, *_, last = map(float, output.partition("losses:")[2].split())
    assert last < first
    assert "left as it was written" not in output


@pytest.mark.docs
def test_the_pipeline_example_learns():
    output = finish(start("import runpy; runpy.run_path('examples/pipeline.py', None, '__main__')"))
    first, *_, last = map(float, re.findall(r"loss (\d+\.\d+)", output))
    assert last < first


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.docs
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_pages_links_lead_somewhere_and_its_code_runs(page, tmp_path, monkeypatch):
    text = page.read_text()
    for link in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        exec(compile(block, str(page), "exec"), namespace)
