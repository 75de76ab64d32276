"""Checkpoints that other tools wrote decode to those tools' own values."""

import json

import numpy as np
import pytest

import ndlayout as nl
import tests.support.runtimes  # noqa: F401  # the tools
from ndlayout._convert.folders import weights_in
from tests.runtimes import writers
from tests.support.command import run

pytestmark = pytest.mark.filterwarnings("ignore")

# This tool decodes NVFP4 to bfloat16.
ROUNDED = "compressed-nvfp4", "compressed-mixed-formats"


@pytest.mark.parametrize("name", writers.WRITERS)
def test_a_folder_decodes_to_the_float_model(name, tmp_path):
    folder, cast, decoded = (tmp_path / part for part in ("theirs", "cast", "decoded"))
    expected = writers.write(name, folder)
    nl.weights.convert(folder, cast, dtype="float32")
    for source in folder, cast:
        nl.weights.convert(source, decoded, decode=True)
        tensors = nl.load(weights_in(decoded))
        assert tensors.keys() == expected.keys()
        for key, values in expected.items():
            tolerance = 2**-8 if name in ROUNDED else 2**-20
            np.testing.assert_allclose(
                np.asarray(tensors[key], "f8"), values, tolerance, err_msg=key
            )
        assert not [path for path in decoded.glob("*.json") if "quant" in path.name]
        if (decoded / "config.json").exists():
            assert "quant" not in (decoded / "config.json").read_text()

    rows = json.loads(run(f"compare {folder} {decoded} --ignore-unpaired --json").stdout)
    listed = json.loads(run(f"inspect {folder} --json --no-values").stdout)["quantised"]
    assert listed and all(2 < weight["bits_per_value"] < 9.5 for weight in listed)
    assert {weight["name"] for weight in listed} <= rows["tensors"].keys()
