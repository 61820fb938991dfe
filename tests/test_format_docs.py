"""docs/formats.md, against the readers and writers that it describes."""

import re

import pytest

from ggplan.hardware.rig_file import load_rig
from tests.conftest import FIXTURES

PAGE = (FIXTURES.parent / "docs" / "formats.md").read_text()


@pytest.mark.parametrize("example", re.findall(r"```toml\n(.*?)```", PAGE, re.DOTALL), ids=["rig", "project"])
def test_each_toml_example_loads(example, cli, tmp_path):
    (tmp_path / "fixtures").symlink_to(FIXTURES)
    (tmp_path / "example.toml").write_text(example)
    if "[deployments" in example:
        result = cli("check", tmp_path / "example.toml")
        assert result.code == 0, result.out + result.err
    else:
        assert len(load_rig(tmp_path / "example.toml").gpus) == 5


def test_every_field_of_a_plan_is_documented(cli, small_model):
    plan = cli("plan", small_model, "--gpu", "3090", "--json").json
    fields = {*plan, *plan["devices"][0], *plan["host"], *plan["model"], *plan["speed"]}
    assert not {field for field in fields if f"`{field}`" not in PAGE}
