"""Real pytest runs. Those in this process share its JAX, so they are quick."""

import inspect
import json
import shlex
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from report_samples import SOUND, report_of

import jgradcheck
from jgradcheck.testing import GradientTestCase, load_reports, sweep

RULES = """
import jax
import jax.numpy as jnp

import jgradcheck
from jgradcheck.testing import GradientTestCase, sweep

X = jnp.array([0.3, 0.7, 1.1])

@jax.custom_jvp
def broken(x):
    return jnp.sin(x)

broken.defjvps(lambda t, y, x: -t * jnp.cos(x))

def kinked(x):
    return jnp.abs(x - X)
"""


@pytest.fixture(scope="module", autouse=True)
def _imported():
    # pytester forgets what an inner run imports, and much of JAX cannot be imported twice.
    jgradcheck.check(jnp.sin, jnp.ones(3))


@pytest.fixture
def run(pytester):
    def run(tests, *options):
        pytester.makepyfile(test_it=RULES + inspect.cleandoc(tests))
        return pytester.runpytest("-p", "no:hypothesispytest", *options)

    return run


@pytest.fixture
def options_seen(monkeypatch):
    """The options of each call of `check`, which is replaced to save its time."""
    seen = []

    def check(fn, *args, **options):
        seen.append(options)
        return report_of(SOUND)

    monkeypatch.setattr(jgradcheck, "check", check)
    return seen


def test_loading_the_plugin_does_not_import_jax(pytester):
    pytester.makepyfile("import sys\ndef test(gradcheck): assert 'jax' not in sys.modules")
    pytester.runpytest_subprocess("-p", "no:jaxtyping").assert_outcomes(passed=1)


@pytest.mark.parametrize("flag", ["--collect-only", "--setup-plan", "--fixtures"])
def test_a_run_without_tests_leaves_the_report_alone(flag, run, pytester):
    (pytester.path / "r.json").write_text("the last run's")
    assert run("def test(): pass", flag, "--gradcheck-report=r.json").ret == 0
    assert (pytester.path / "r.json").read_text() == "the last run's"


def test_fixture_passes_the_sound_and_fails_the_broken(gradcheck):
    x = jnp.array([0.3, 0.7, 1.1])
    broken = jax.custom_jvp(lambda x: jnp.sin(x))
    broken.defjvps(lambda t, y, x: -t * jnp.cos(x))
    case = GradientTestCase()
    for assertion in (gradcheck, gradcheck.audit, case.assertGradients, case.assertCustomRules):
        assert assertion(jax.nn.softplus, x).ok
        with pytest.raises(jgradcheck.GradientError):
            assertion(broken, x)
    for assertion in (gradcheck.compare, case.assertMatchesReference):
        assert assertion(jnp.sin, jnp.sin, x).ok
        with pytest.raises(jgradcheck.GradientError):
            assertion(jnp.sin, jnp.cos, x)


def test_undecided_fails_unless_allowed(gradcheck):
    with pytest.raises(jgradcheck.InconclusiveError):
        gradcheck(jnp.abs, jnp.zeros(3))
    assert gradcheck(jnp.abs, jnp.zeros(3), allow_inconclusive=True).verdict == "inconclusive"


def test_failure_shows_the_report_once_without_our_frames_and_replays(run, pytester):
    tests = """
        @sweep(shapes=[(3,)])
        def test_broken(gradcheck, shape):
            gradcheck(broken, X)

        def test_other():
            pass
    """
    result = run(tests, "--gradcheck-seed=5", "-rN")
    result.assert_outcomes(passed=1, failed=1)
    output = result.stdout.str()
    assert output.count("Gradient of `broken` is wrong") == 1
    assert "_asserter.py" not in output
    assert "errors.py" not in output
    (line,) = (line for line in result.outlines if line.startswith("Replay: "))
    assert line == "Replay: pytest 'test_it.py::test_broken[3]' --gradcheck-seed=5"
    replayed = pytester.runpytest(*shlex.split(line)[2:])
    replayed.assert_outcomes(failed=1)
    replayed.stdout.fnmatch_lines(["*seed=5*"])


def test_bare_assert_shows_the_whole_report(run):
    result = run("def test_bare(): assert jgradcheck.check(broken, X)", "--show-capture=no")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(
        ["*- gradcheck -*", "Gradient of `broken` is wrong*", "  finite differences*", "Replay: *"]
    )


def test_other_failures_are_left_alone(run):
    tests = """
        def test_expected():
            assert not jgradcheck.check(broken, X)

        def test_unrelated():
            assert jgradcheck.check(jnp.sin, X)
            assert False
    """
    result = run(tests)
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.no_fnmatch_line("*- gradcheck -*")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [((), {}), (("--gradcheck-seed=7", "--gradcheck-exhaustive"), {"seed": 7, "exhaustive": True})],
)
def test_options_reach_the_fixture_the_decorator_and_the_class(run, options_seen, flags, expected):
    tests = """
        from absl.testing import parameterized

        def test_fixture(gradcheck):
            gradcheck(jnp.sin, X)

        @sweep(orders=[2])
        def test_decorator(gradcheck):
            gradcheck(jnp.sin, X)

        class Case(GradientTestCase):
            @parameterized.parameters([0.5])
            def test_class(self, x):
                self.assertGradients(jnp.sin, x)

        def test_own_options_win(gradcheck):
            gradcheck(jnp.sin, X, seed=1, exhaustive=False)
    """
    run(tests, *flags).assert_outcomes(passed=4)
    own = {"seed": 1, "exhaustive": False}
    assert options_seen == [expected, expected | {"order": 2}, expected, own]


def test_sweep_names_its_cases_and_scopes_x64(run, options_seen):
    tests = """
        @sweep(shapes=[(), (2, 4)], dtypes=["float64", jnp.bfloat16], orders=[1, 2])
        def test_one(gradcheck, shape, dtype):
            x = jnp.ones(shape, dtype)
            assert x.dtype == dtype
            assert jax.config.jax_enable_x64 == (dtype == "float64")
            gradcheck(jnp.sin, x)

        @sweep(shapes=[[(2, 3), (3,)]])
        def test_two(gradcheck, shape):
            assert shape == ((2, 3), (3,))
    """
    result = run(tests, "-v")
    result.assert_outcomes(passed=9)
    for name in ("one[scalar-float64-order1]", "one[2x4-bfloat16-order2]", "two[2x3_3]"):
        assert f"test_{name} PASSED" in result.stdout.str()
    assert [options["order"] for options in options_seen] == [1, 2] * 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "at least one of"),
        ({"shapes": (2, 3)}, "`shapes` cannot hold 2"),
        ({"shapes": []}, "`shapes` is empty"),
        ({"dtypes": "float32"}, "`dtypes` cannot be 'float32'"),
        ({"dtypes": ["int32"]}, "`dtypes` cannot hold 'int32'"),
        ({"dtypes": ["flaot32"]}, "`dtypes` cannot hold 'flaot32'"),
        ({"orders": 2}, "`orders` cannot be 2"),
        ({"orders": [0]}, "`orders` cannot hold 0"),
    ],
)
def test_sweep_refuses_bad_input(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sweep(**arguments)


@pytest.mark.parametrize(
    "flag", ["seed=-1", "seed=x", "backend=cuda", "report=out.txt", "report=test_it.py/out.json"]
)
def test_bad_flags_are_usage_errors(run, flag):
    result = run("def test(): pass", f"--gradcheck-{flag}")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([f"*argument --gradcheck-{flag.partition('=')[0]}*"])


MISSING = "gpu" if jax.default_backend() == "tpu" else "tpu"


def test_present_backend_passes(run):
    run("def test(): pass", f"--gradcheck-backend={jax.default_backend()}").assert_outcomes(
        passed=1
    )


@pytest.mark.parametrize(
    ("mark", "workers"), [("skip", 0), ("xfail", 0), ("filterwarnings('default')", 0), ("xfail", 1)]
)
def test_missing_backend_fails_the_run(pytester, mark, workers):
    pytester.makepyfile(f"import pytest\n@pytest.mark.{mark}\ndef test(): pass")
    result = pytester.runpytest(f"--gradcheck-backend={MISSING}", f"-n{workers}")
    assert result.ret in (pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.INTERRUPTED)
    result.stdout.fnmatch_lines([f"*--gradcheck-backend={MISSING}*"])


@pytest.mark.parametrize("workers", [0, 2])
def test_report_file_holds_every_check_once(run, pytester, workers):
    tests = """
        import pytest

        @pytest.fixture
        def checked():
            return jgradcheck.check(jnp.sin, X)

        def test_plain(checked):
            jgradcheck.assert_gradients(jnp.sin, X)
            jgradcheck.compare(jnp.sin, jnp.sin, X)
            jgradcheck.audit(jax.nn.softplus, X)
            jgradcheck.check_grads(jnp.sin, (X,), 1)

        def test_bare():
            assert jgradcheck.check(broken, X)

        def test_no_check():
            pass

        class Case(GradientTestCase):
            def test_class(self):
                with self.subTest("inner"):
                    self.assertGradients(kinked, X, allow_inconclusive=True)
    """
    result = run(tests, "--gradcheck-report=out/run.json", "--gradcheck-seed=3", f"-n{workers}")
    result.assert_outcomes(passed=3, failed=1)
    result.stdout.fnmatch_lines(["*- gradcheck -*", "Gradient of `broken` is wrong*"])
    path = pytester.path / "out" / "run.json"
    assert json.loads(path.read_text())["verdict"] == "fail"
    found = {test: [(r.verdict, r.seed) for r in made] for test, made in load_reports(path).items()}
    assert found == {
        "test_it.py::test_plain": [("pass", 0)] * 5,
        "test_it.py::test_bare": [("fail", 0)],
        "test_it.py::Case::test_class": [("inconclusive", 3)],
    }


@pytest.mark.parametrize("suffix", ["json", "html"])
def test_a_worker_that_dies_costs_only_its_own_test(pytester, suffix):
    pytester.makepyfile(
        test_it=f"""
        import os
        from jgradcheck._report.listeners import publish
        from jgradcheck._report.results import Report

        def test_dies():
            os._exit(1)

        def test_lives():
            publish(Report.from_json({report_of(SOUND).to_json()!r}))
        """
    )
    result = pytester.runpytest(f"--gradcheck-report=run.{suffix}", "-n1")
    sentence = "The checks of test_it.py::test_dies are missing: its worker died."
    result.stdout.fnmatch_lines([sentence])
    text = (pytester.path / f"run.{suffix}").read_text(encoding="utf-8")
    assert "test_it.py::test_lives" in text
    if suffix == "html":
        assert sentence in text
    else:
        run = json.loads(text)
        assert (run["verdict"], run["missing"]) == ("inconclusive", ["test_it.py::test_dies"])


def test_report_page_is_written_where_pytest_started(run, pytester):
    tests = """
        import os

        def test_moves(gradcheck, tmp_path):
            os.chdir(tmp_path)
            gradcheck(jnp.sin, X)
    """
    run(tests, "--gradcheck-report=run.html").assert_outcomes(passed=1)
    page = (pytester.path / "run.html").read_text(encoding="utf-8")
    assert "1 gradient check: 1 pass" in page
    assert "test_it.py::test_moves" in page


def test_class_runs_under_absltest_alone(tmp_path):
    script = tmp_path / "absl_test.py"
    tests = """
        from absl.testing import absltest, parameterized

        class Case(GradientTestCase):
            @parameterized.named_parameters(("_sound", jnp.sin), ("_broken", broken))
            def test(self, fn):
                self.assertGradients(fn, X)

        absltest.main()
    """
    script.write_text(RULES + inspect.cleandoc(tests))
    result = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert "Ran 2 tests" in result.stderr
    assert "FAIL: test_broken" in result.stderr
    assert "FAILED (failures=1)" in result.stderr
    assert "Gradient of `broken` is wrong" in result.stderr
