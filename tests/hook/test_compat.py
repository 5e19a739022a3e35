"""Moving from smdebug is a rename of the import."""

import importlib
import pickle

import pytest

import tevent
from tevent import exceptions
from tevent.config._modes import ModeKeys

CONSTANTS = (
    "CONFIG_FILE_PATH_ENV_STR DEFAULT_CONFIG_FILE_PATH DEFAULT_SAGEMAKER_OUTDIR DEFAULT_WORKER_NAME"
)
ENDING = "has_training_ended training_has_ended check_dir_exists"
PATHS = {
    "": "SaveConfig SaveConfigMode ReductionConfig CollectionKeys modes __version__",
    ".trials": "create_trial Trial LocalTrial S3Trial",
    ".trials.utils": "create_trial",
    ".trials.local_trial": "LocalTrial",
    ".trials.s3_trial": "S3Trial",
    ".rules.action.action": "Actions",
    ".profiler.utils": "str2bool",
    ".analysis.utils": "no_refresh refresh parse_bool parse_list_from_str",
    ".core.modes": "ModeKeys ALLOWED_MODES ALLOWED_MODE_NAMES str_to_mode_keys",
    ".core.json_config": f"{CONSTANTS} create_hook_from_json_config",
    ".core.config_constants": f"{CONSTANTS} CHECKPOINT_CONFIG_FILE_PATH_ENV_VAR",
    ".core.access_layer": ENDING,
    ".core.access_layer.utils": ENDING,
    ".core.collection": "Collection CollectionKeys",
    ".core.tensor": "Tensor StepState",
    ".core.logger": "get_logger",
    ".core.save_config": "SaveConfig SaveConfigMode",
    ".core.reduction_config": "ReductionConfig ALLOWED_REDUCTIONS ALLOWED_NORMS",
    ".core.reductions": "get_numpy_reduction get_reduction_tensor_name",
}


@pytest.mark.parametrize("path", PATHS)
def test_each_of_smdebugs_paths_exists_under_tevent(path):
    module = importlib.import_module(f"tevent{path}")
    assert [name for name in PATHS[path].split() if not hasattr(module, name)] == []


@pytest.mark.slow
def test_install_makes_smdebug_the_very_same_modules(run_python):
    run_python(f"""
        import importlib, tevent.compat
        tevent.compat.install()
        tevent.compat.install()
        for path in {list(PATHS)}:
            old, new = (importlib.import_module(name + path) for name in ("smdebug", "tevent"))
            assert old is new
        from smdebug.exceptions import *
        from smdebug import modes
        assert issubclass(TensorUnavailable, SMDebugError) and modes.TRAIN.value == 1
        assert tevent.trials.__name__ == tevent.trials.__spec__.name == "tevent.trials"
        try:
            import smdebug.tensorflow
        except ModuleNotFoundError as error:
            assert "no counterpart of smdebug.tensorflow" in str(error)
        else:
            raise AssertionError
    """)


def test_importing_tevent_loads_no_framework_and_no_s3_client(run_python):
    script = """
        import sys, tevent
        print(*{"torch", "mxnet", "s3fs", "boto3", "botocore", "pandas"} & sys.modules.keys())
    """
    assert run_python(script).stdout.strip() == ""


@pytest.mark.slow
@pytest.mark.parametrize(("adapter", "package"), [("pytorch", "torch"), ("mxnet", "mxnet")])
def test_a_missing_framework_names_its_extra(run_python, adapter, package):
    script = f"import sys; sys.modules[{package!r}] = None; import tevent.{adapter}"
    assert f'pip install ".[{package}]"' in run_python(script, check=False).stderr


@pytest.mark.parametrize(
    "error",
    [
        exceptions.TensorUnavailableForStep(tname="x", step=3, has_reductions=True),
        exceptions.NoMoreData(step=3, mode=ModeKeys.EVAL, last_step=1),
        exceptions.RuleEvaluationConditionMet("Rule", step=3),
        exceptions.RunNotFound("nothing here"),
        exceptions.StoreUnavailable("no such bucket"),
        exceptions.MissingCollectionFiles(),
    ],
    ids=lambda error: type(error).__name__,
)
def test_d18_errors_survive_pickling(error):
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))


def test_the_end_of_training_can_be_declared_from_outside(tmp_path):
    from tevent.core.access_layer import has_training_ended, training_has_ended

    tevent.Hook(tmp_path / "open").begin_step()
    for run in (tmp_path / "open", tmp_path / "missing"):
        assert not has_training_ended(run)
        training_has_ended(run)
        assert has_training_ended(run)
        assert tevent.create_trial(run).steps() == []


def test_rule_parameters_are_parsed_from_strings():
    from tevent.analysis.utils import parse_bool, parse_list_from_str

    assert [parse_bool(text, True) for text in (None, "False", "true")] == [True, False, True]
    assert [parse_list_from_str(text) for text in (None, "", "a, b")] == [[], [], ["a", " b"]]


def test_a_scripts_flags_are_parsed_as_smdebug_did():
    from tevent.profiler.utils import str2bool

    assert [str2bool(text) for text in ("Y", "0", True, "f")] == [True, False, True, False]


def test_the_logger_follows_smdebugs_variables(run_python):
    script = """
        from tevent.core.logger import get_logger
        get_logger().info("hidden")
        get_logger().warning("shown")
    """
    variables = {"SMDEBUG_LOG_LEVEL": "warning", "SMDEBUG_LOG_CONTEXT": "100%"}
    assert run_python(script, env=variables).stdout.endswith(" 100% WARNING] shown\n")


@pytest.mark.slow
@pytest.mark.parametrize("by_path", [True, False])
def test_spawned_children_get_smdebug_too(run_python, by_path):
    script = f"""
        import multiprocessing

        def child():
            from smdebug.core.modes import ModeKeys
            print(ModeKeys.__module__)

        if __name__ == "__main__":
            if not {by_path}:
                import tevent.compat
                tevent.compat.install()
            process = multiprocessing.get_context("spawn").Process(target=child)
            process.start()
            process.join()
    """
    variables = {"PYTHONPATH": tevent.compat.SHIM_PATH} if by_path else {}
    assert run_python(script, env=variables).stdout == "tevent._modes\n"
