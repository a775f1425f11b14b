"""Options, and the names that the enums answer to."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import te_runtime as ter
from te_runtime.core.options import current_options


def test_blocks_nest_and_are_undone_by_an_exception():
    outside = current_options()
    with ter.options(arch="sm_100", strict=True):
        with pytest.raises(KeyError), ter.options(strict=False):
            assert (current_options().arch, current_options().strict) == ("sm_100", False)
            raise KeyError
        assert current_options().strict
    assert current_options() == outside


def test_a_running_thread_is_not_affected():
    with ThreadPoolExecutor(1) as pool:
        before = pool.submit(current_options).result()
        with ter.options(arch="sm_100"):
            assert pool.submit(current_options).result() == before


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"arch": "sm_75"}, ValueError, "'sm_75'.*sm_90"),
        ({"strict": "yes"}, TypeError, "strict is 'yes'"),
        ({"sm_count": -1}, ValueError, "sm_count is -1"),
        ({"sm_count": True}, TypeError, "sm_count is True"),
        ({"workspace_bytes": "4MiB"}, TypeError, "workspace_bytes is '4MiB'"),
        ({"jax_route": "fast"}, ValueError, "'fast'.*ffi"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message), ter.options(**options):
        pass


@pytest.mark.parametrize("name", ["delayed", "DELAYED", "delayed_tensor_scaling"])
def test_scaling_modes_answer_to_short_and_long_names(name):
    assert ter.ScalingMode(name) is ter.ScalingMode.DELAYED_TENSOR_SCALING
