from tests.fresh_process import run_python


def test_without_jax_the_error_names_the_extra():
    code = """
        import sys
        sys.modules["jax"] = None
        try:
            import te_runtime.jax
        except ImportError as error:
            print(error)
    """
    assert "te-runtime[jax]" in run_python(code).stdout
