"""`ter.options`' limits pass through the operators' text."""

import pytest

import te_runtime as ter


def test_limits_reach_pytorchs_layers(caplog):
    torch = pytest.importorskip("torch")
    from te_runtime.torch import linear

    with caplog.at_level("INFO", "te_runtime"), ter.options(sm_count=7, workspace_bytes=99):
        linear(torch.ones(8, 8), torch.ones(8, 8))
    assert "SMs=7 workspace<=99" in caplog.text
