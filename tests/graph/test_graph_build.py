"""The builder: the acceptance cases C1 to C30, then what they leave open."""

import copy
import subprocess
import sys

import numpy as np
import pytest
from graph_notation import direct, ops, registry_with, use_input, use_output

from jgradcheck.graph import DeviceOption, GradientRegistry, GradientSlice, create_operator

GPU = DeviceOption("gpu", 1)
SINK = {"sink": "sink_grad"}
CHAIN = "Direct(in) -> hidden; Direct(hidden) -> out"
FORK = "Direct(in) -> hidden1; Direct(in) -> hidden2; Direct(hidden1, hidden2) -> out"
FORK_IN_PLACE = """DirectGradient(out_grad) -> hidden1_grad, hidden2_grad;
    DirectGradient(hidden2_grad) -> in_grad; DirectGradient(hidden1_grad) -> _in_grad_autosplit_0;
    Sum(in_grad, _in_grad_autosplit_0) -> in_grad;"""
FORK_SPLIT = """DirectGradient(out_grad) -> hidden1_grad, hidden2_grad;
    DirectGradient(hidden2_grad) -> _in_grad_autosplit_0;
    DirectGradient(hidden1_grad) -> _in_grad_autosplit_1;
    Sum(_in_grad_autosplit_0, _in_grad_autosplit_1) -> in_grad;"""
TWO_FORKS = """Direct(in) -> in; Direct(in) -> hidden1; Direct(in) -> hidden2;
    Direct(hidden1, hidden2) -> in; Direct(in) -> hidden3; Direct(in) -> hidden4;
    Direct(in) -> hidden5; Direct(hidden3, hidden4, hidden5) -> out"""
SKIP = "UseOutput(x1) -> x2; UseOutput(x2) -> x3; Add(x2, x3) -> out"
GATHERS = "Gather(x2, x1) -> x4; Gather(x2, x3) -> x5; Direct(x4, x5) -> out"
GATHERS_BACK = """DirectGradient(out_grad) -> x4_grad, x5_grad;
    Concat(x3, x1, axis=0) -> x2_grad_indices_concat, x2_grad_indices_concat_split;
    Concat(x5_grad, x4_grad, axis=0) -> x2_grad_values_concat, x2_grad_values_concat_split;"""


def sparse(op, g_output):
    gradient = GradientSlice(f"{op.inputs[0]}_grad_indices", f"{op.inputs[0]}_grad_values")
    made = create_operator("SparseGradient", g_output, gradient, device_option=op.device_option)
    return made, [gradient]


def backward(forward, ys=None, *, device=None, accumulate="in-place", **makers):
    registry = registry_with(
        Direct=direct,
        UseOutput=use_output,
        UseInput=use_input,
        Nogradient=lambda op, g_output: (None, [None] * len(op.inputs)),
        Sparse=sparse,
        **makers,
    )
    ys = {"out": "out_grad"} if ys is None else ys
    return registry.backward_pass(ops(forward, device), ys, accumulate=accumulate)


def case(name, forward, expected, **options):
    return pytest.param(forward, expected, options, id=name)


CHAIN_BACK = "DirectGradient(out_grad) -> hidden_grad; DirectGradient(hidden_grad) -> in_grad"
IN_PLACE_BACK = "DirectGradient(in_grad) -> in_grad"
CASES = [
    case("C1", CHAIN, CHAIN_BACK),
    case("C1-gpu", CHAIN, CHAIN_BACK, device=GPU),
    case("C1-empty", CHAIN, "", ys={}),
    case(
        "C2",
        CHAIN,
        """ConstantFill(out, value=1.0) -> out_autogen_grad;
        DirectGradient(out_autogen_grad) -> hidden_grad; DirectGradient(hidden_grad) -> in_grad""",
        ys=["out"],
    ),
    case("C3", CHAIN, "DirectGradient(hidden_grad) -> in_grad", ys={"hidden": "hidden_grad"}),
    case(
        "C4",
        "Direct(in) -> in; Direct(in) -> out",
        "DirectGradient(out_grad) -> in_grad; DirectGradient(in_grad) -> in_grad",
    ),
    case(
        "C5",
        "UseOutput(in) -> hidden; UseOutput(hidden) -> out; Direct(out) -> sink",
        """DirectGradient(sink_grad) -> out_grad; UseOutputGradient(out, out_grad) -> hidden_grad;
        UseOutputGradient(hidden, hidden_grad) -> in_grad""",
        ys=SINK,
    ),
    case(
        "C6",
        "UseOutput(in) -> in; UseOutput(in) -> out; Direct(out) -> sink",
        """DirectGradient(sink_grad) -> out_grad; UseOutputGradient(out, out_grad) -> in_grad;
        UseOutputGradient(in, in_grad) -> in_grad""",
        ys=SINK,
    ),
    case(
        "C7",
        "Direct(in) -> hidden; UseInput(hidden) -> out; Direct(out) -> sink",
        """DirectGradient(sink_grad) -> out_grad; UseInputGradient(hidden, out_grad) -> hidden_grad;
        DirectGradient(hidden_grad) -> in_grad""",
        ys=SINK,
    ),
    case(
        "C8",
        "Direct(in) -> hidden1; Nogradient(in) -> hidden2; Direct(hidden1, hidden2) -> out",
        """DirectGradient(out_grad) -> hidden1_grad, hidden2_grad;
        DirectGradient(hidden1_grad) -> in_grad""",
    ),
    case("C9", FORK, FORK_SPLIT, accumulate="split-all"),
    case("C9-gpu", FORK, FORK_SPLIT, accumulate="split-all", device=GPU),
    case(
        "C9-leading",
        f"Direct(in) -> in; {FORK}",
        FORK_SPLIT + IN_PLACE_BACK,
        accumulate="split-all",
    ),
    case("C10", FORK, FORK_IN_PLACE),
    case("C10-gpu", FORK, FORK_IN_PLACE, device=GPU),
    case("C10-leading", f"Direct(in) -> in; {FORK}", FORK_IN_PLACE + IN_PLACE_BACK),
    case(
        "C11",
        TWO_FORKS,
        """DirectGradient(out_grad) -> hidden3_grad, hidden4_grad, hidden5_grad;
        DirectGradient(hidden5_grad) -> in_grad;
        DirectGradient(hidden4_grad) -> _in_grad_autosplit_0;
        DirectGradient(hidden3_grad) -> _in_grad_autosplit_1;
        Sum(in_grad, _in_grad_autosplit_0, _in_grad_autosplit_1) -> in_grad;"""
        + FORK_IN_PLACE.replace("out_grad", "in_grad")
        + IN_PLACE_BACK,
    ),
    case(
        "C12",
        TWO_FORKS,
        """DirectGradient(out_grad) -> hidden3_grad, hidden4_grad, hidden5_grad;
        DirectGradient(hidden5_grad) -> _in_grad_autosplit_0;
        DirectGradient(hidden4_grad) -> _in_grad_autosplit_1;
        DirectGradient(hidden3_grad) -> _in_grad_autosplit_2;
        Sum(_in_grad_autosplit_0, _in_grad_autosplit_1, _in_grad_autosplit_2) -> in_grad;"""
        + FORK_SPLIT.replace("out_grad", "in_grad")
        + IN_PLACE_BACK,
        accumulate="split-all",
    ),
    case(
        "C13",
        "Direct(in) -> hidden; StopGradient(hidden) -> hidden2; Direct(hidden2) -> out",
        "DirectGradient(out_grad) -> hidden2_grad",
    ),
    case(
        "C14",
        "Direct(in) -> hidden; StopGradient(hidden) -> hidden; Direct(hidden) -> out",
        "DirectGradient(out_grad) -> hidden_grad",
        grad_map={"out": "out_grad"},
    ),
    case(
        "C15",
        """Direct(in) -> hidden; Direct(hidden) -> hidden2; StopGradient(hidden) -> hidden3;
        Direct(hidden2, hidden3) -> out""",
        """DirectGradient(out_grad) -> hidden2_grad, hidden3_grad;
        DirectGradient(hidden2_grad) -> hidden_grad; DirectGradient(hidden_grad) -> in_grad""",
        grad_map={blob: f"{blob}_grad" for blob in ["out", "hidden2", "hidden3", "hidden", "in"]},
    ),
    case("C20", "Direct(in) -> hidden; Print(hidden) -> ; Direct(hidden) -> out", CHAIN_BACK),
    case(
        "C21",
        "Direct(in) -> out, cell; ZeroGradient(cell) -> ",
        """ConstantFill(cell, value=0.0) -> cell_grad;
        DirectGradient(out_grad, cell_grad) -> in_grad""",
    ),
    case(
        "C22",
        SKIP,
        """UseOutputGradient(x3, out_grad) -> x2_grad; Sum(x2_grad, out_grad) -> x2_grad;
        UseOutputGradient(x2, x2_grad) -> x1_grad""",
    ),
    case(
        "C23",
        SKIP,
        """UseOutputGradient(x3, out_grad) -> _x2_grad_autosplit_0;
        Sum(out_grad, _x2_grad_autosplit_0) -> x2_grad;
        UseOutputGradient(x2, x2_grad) -> x1_grad""",
        accumulate="split-all",
    ),
    case(
        "C24",
        "Add(x1, x2) -> x4; Add(x2, x3) -> x5; Add(x4, x5) -> out",
        "Sum(out_grad, out_grad) -> x2_grad",
        grad_map=dict.fromkeys(["out", "x1", "x3", "x4", "x5"], "out_grad") | {"x2": "x2_grad"},
    ),
    case(
        "C25",
        "Sub(x1, x2) -> x4; Sub(x2, x3) -> x5; Sub(x4, x5) -> out",
        """Negative(out_grad) -> x5_grad; Negative(x5_grad) -> x3_grad;
        Negative(out_grad) -> x2_grad; Sum(x2_grad, x5_grad) -> x2_grad""",
        grad_map={blob: f"{blob}_grad" for blob in ["out", "x2", "x3", "x5"]}
        | {"x1": "out_grad", "x4": "out_grad"},
    ),
    case(
        "C26",
        "Mul(x, two) -> m1; Mul(m1, three) -> m2",
        """ConstantFill(m2, value=1.0) -> m2_autogen_grad;
        ConstantFill(m1, value=1.0) -> m1_autogen_grad;
        Mul(m2_autogen_grad, three) -> _m1_grad_autosplit_0; Mul(m2_autogen_grad, m1) -> three_grad;
        Sum(m1_autogen_grad, _m1_grad_autosplit_0) -> m1_autogen_grad;
        Mul(m1_autogen_grad, two) -> x_grad; Mul(m1_autogen_grad, x) -> two_grad""",
        ys=["m2", "m1"],
    ),
    case(
        "C28",
        GATHERS,
        GATHERS_BACK,
        grad_map={blob: f"{blob}_grad" for blob in ["out", "x4", "x5"]}
        | {"x2": GradientSlice("x2_grad_indices_concat", "x2_grad_values_concat")},
    ),
    case(
        "C28-dense",
        f"EnsureDense(x2) -> x2; {GATHERS}",
        GATHERS_BACK
        + "SparseToDense(x2_grad_indices_concat, x2_grad_values_concat, x2) -> x2_grad",
    ),
    case(
        "C29",
        "Sparse(w) -> a; Sparse(w) -> b; Direct(a, b) -> out",
        """DirectGradient(out_grad) -> a_grad, b_grad;
        SparseGradient(b_grad) -> _w_grad_indices_autosplit_0, _w_grad_values_autosplit_0;
        SparseGradient(a_grad) -> _w_grad_indices_autosplit_1, _w_grad_values_autosplit_1;
        Concat(_w_grad_indices_autosplit_0, _w_grad_indices_autosplit_1, axis=0)
            -> w_grad_indices_concat, w_grad_indices_concat_split;
        Concat(_w_grad_values_autosplit_0, _w_grad_values_autosplit_1, axis=0)
            -> w_grad_values_concat, w_grad_values_concat_split""",
        device=GPU,
    ),
    case(
        "explicit gradient is added",
        CHAIN,
        """DirectGradient(out_grad) -> hidden_grad; Sum(hidden_grad, extra) -> hidden_grad;
        DirectGradient(hidden_grad) -> in_grad""",
        ys={"out": "out_grad", "hidden": "extra"},
    ),
    *(
        case(
            f"explicit gradient has the base name, {accumulate}",
            CHAIN,
            """DirectGradient(out_grad) -> _hidden_grad_autosplit_0;
            Sum(hidden_grad, _hidden_grad_autosplit_0) -> hidden_grad;
            DirectGradient(hidden_grad) -> in_grad""",
            ys={"out": "out_grad", "hidden": "hidden_grad"},
            accumulate=accumulate,
        )
        for accumulate in ["in-place", "split-all"]
    ),
    case(
        "the fill of ones shares its blob's device",
        CHAIN,
        """ConstantFill(hidden, value=1.0) -> hidden_autogen_grad;
        DirectGradient(out_grad) -> _hidden_grad_autosplit_0;
        Sum(hidden_autogen_grad, _hidden_grad_autosplit_0) -> hidden_autogen_grad;
        DirectGradient(hidden_autogen_grad) -> in_grad""",
        ys={"out": "out_grad", "hidden": None},
        device=GPU,
    ),
    case(
        "one operator reads a blob twice",
        "Direct(x, x) -> out",
        """DirectGradient(out_grad) -> x_grad, _x_grad_autosplit_0;
        Sum(x_grad, _x_grad_autosplit_0) -> x_grad""",
    ),
    case(
        "the sum follows a reader that is skipped",
        "Print(x) -> ; Direct(y) -> z; Add(x, x, z) -> out",
        "DirectGradient(out_grad) -> y_grad; Sum(out_grad, out_grad) -> x_grad",
    ),
    case(
        "a gradient that is still needed is not overwritten",
        "Direct(x) -> x; Add(x, b) -> x; Direct(x) -> out",
        "DirectGradient(out_grad) -> x_grad; DirectGradient(x_grad) -> _x_grad_renamed_0",
        grad_map={"out": "out_grad", "b": "x_grad", "x": "_x_grad_renamed_0"},
    ),
    case(
        "a forward blob that is still needed is not overwritten",
        "UseInput(x_grad) -> x; Direct(x) -> out",
        """DirectGradient(out_grad) -> _x_grad_renamed_0;
        UseInputGradient(x_grad, _x_grad_renamed_0) -> x_grad_grad""",
    ),
    case(
        "passing a gradient on differs from writing its name",
        "Sub(a, b) -> b",
        "Negative(b_grad) -> _b_grad_renamed_0",
        ys={"b": "b_grad"},
        grad_map={"a": "b_grad", "b": "_b_grad_renamed_0"},
    ),
]


@pytest.mark.parametrize("forward, expected, options", CASES)
def test_backward_pass(forward, expected, options):
    options = dict(options)
    expected_map = options.pop("grad_map", None)
    operators, grad_map = backward(forward, **options)
    assert operators == ops(expected, options.get("device"))
    assert expected_map is None or grad_map == expected_map


STALE = 'version 1 of "x", but currently we have version 2'
REFUSED = {
    "C17": ("Direct(x) -> x; Direct(y) -> x; Direct(x) -> y", {"y": "y_grad"}, STALE),
    "C18": (
        """UseOutput(in) -> hidden; Direct(hidden) -> hidden; UseOutput(hidden) -> out;
        Direct(out) -> sink""",
        SINK,
        'needs output "hidden" at version 0, but currently we have version 1',
    ),
    "C19": (
        "UseInput(in) -> out; Direct(in) -> in",
        None,
        'needs input "in" at version 0, but currently we have version 1',
    ),
    "C21": ("Direct(in) -> out, cell", None, "cell has no gradient"),
    "C30": (
        "Gather(w, i) -> a; Direct(w) -> b; Direct(a, b) -> out",
        None,
        "mix of sparse and dense gradients",
    ),
    "stale pass-through": ("Add(x, z) -> x; Direct(y) -> x; Direct(x) -> out", None, STALE),
    "overwritten indices": ("Gather(w, i) -> out; Direct(i) -> i", None, 'needs input "i" at'),
    "in-place Gather": ("Gather(w, out) -> out", None, 'needs input "out", which'),
    "in-place Mul": ("Mul(out, w) -> out", None, 'needs input "out", which'),
    "sparse into Mul": ("Mul(a, b) -> w; Gather(w, i) -> out", None, "EnsureDense after"),
    "passed-through base": ("Direct(x) -> h; Add(x, h) -> x", {"x": "x_grad"}, "passed that name"),
    "no maker": ("Mystery(in) -> out", None, "no maker is registered for Mystery"),
}


@pytest.mark.parametrize("forward, ys, message", REFUSED.values(), ids=REFUSED)
def test_graph_is_refused(forward, ys, message):
    with pytest.raises(RuntimeError, match=message):
        backward(forward, ys)


@pytest.mark.parametrize("ys", [None, ["unused"]])
def test_c16_orphan_stop_is_refused(ys):
    with pytest.raises(ValueError, match="'unused' is orphan"):
        backward("Direct(in) -> hidden; StopGradient(hidden) -> unused; Direct(hidden) -> out", ys)


def test_producers_on_different_devices_are_refused():
    forward = ops("Direct(x) -> a", GPU) + ops("Direct(x) -> b; Add(a, b) -> out")
    with pytest.raises(RuntimeError, match="same device option"):
        registry_with(Direct=direct).backward_pass(forward, ["out"])


def test_scratch_blob_must_be_written_before_it_is_read():
    sound = ops("A(out_grad) -> scratch; B(scratch) -> x_grad")
    assert backward("F(x) -> out", F=lambda op, g: (sound, ["x_grad"]))[0] == sound
    with pytest.raises(RuntimeError, match='"scratch", which B reads, is not in the scope'):
        backward("F(x) -> out", F=lambda op, g: (sound[::-1], ["x_grad"]))


def test_renaming_follows_a_gradient_into_its_readers():
    made = ops("A(out_grad) -> x_grad; B(x_grad) -> x_grad; C(x_grad) -> y_grad")
    operators, _ = backward(
        "F(x, y) -> h; Direct(x) -> k; Add(h, k) -> out",
        F=lambda op, g: (made, ["x_grad", "y_grad"]),
    )
    assert operators == ops(
        """DirectGradient(out_grad) -> x_grad; A(out_grad) -> _x_grad_renamed_0;
        B(_x_grad_renamed_0) -> _x_grad_autosplit_0; C(_x_grad_autosplit_0) -> y_grad;
        Sum(x_grad, _x_grad_autosplit_0) -> x_grad"""
    )
    assert made == ops("A(out_grad) -> x_grad; B(x_grad) -> x_grad; C(x_grad) -> y_grad")


def test_arguments_are_left_alone():
    forward, ys = ops(FORK), {"out": None}
    before = copy.deepcopy((forward, ys))
    registry_with(Direct=direct).backward_pass(forward, ys)
    assert (forward, ys) == before


def test_registering_replaces_a_maker_in_that_registry_only():
    forward, ys = ops("Add(a, b) -> out"), {"out": "g"}
    assert registry_with(Add=direct).backward_pass(forward, ys)[0][0].type == "AddGradient"
    assert GradientRegistry().backward_pass(forward, ys)[0] == []


def test_operators_compare_by_value():
    op = create_operator("F", "x", ["y"], axes=[0, 1], scale=2)
    same = create_operator("F", ("x",), "y", axes=np.array([0, 1]), scale=2)
    assert (op.type, op.inputs, op.outputs) == ("F", ("x",), ("y",))
    assert op == same and hash(op) == hash(same)
    assert str(op) == "F(x, axes=(0, 1), scale=2) -> y"
    for change in [{"name": "f"}, {"device_option": DeviceOption("cpu")}, {"scale": 3}]:
        assert op != create_operator("F", "x", "y", **({"axes": [0, 1], "scale": 2} | change))


def returning(result):
    return lambda: backward("F(x) -> out", F=lambda op, g: result)


MISUSE = [
    (TypeError, "inputs must", lambda: create_operator("F", 3, "y")),
    (TypeError, "outputs must", lambda: create_operator("F", "x", ["y", None])),
    (TypeError, "type must", lambda: create_operator(None, "x", "y")),
    (TypeError, "device_option must", lambda: create_operator("F", "x", "y", device_option="gpu")),
    (TypeError, "device_id must", lambda: DeviceOption("gpu", "1")),
    (TypeError, "operator_type must", lambda: GradientRegistry().register(direct)),
    (TypeError, "must be a function", lambda: GradientRegistry().register("F")("G")),
    (TypeError, "ys must be", lambda: backward(CHAIN, "out")),
    (TypeError, "ys must be", lambda: backward(CHAIN, ("out",))),
    (TypeError, "ys must map", lambda: backward(CHAIN, {"out": 1.0})),
    (ValueError, 'ys names "typo"', lambda: backward(CHAIN, ["typo"])),
    (ValueError, "accumulate must", lambda: backward(CHAIN, accumulate="split")),
    (TypeError, r"operators\[0\]", lambda: GradientRegistry().backward_pass([CHAIN], [])),
    (ValueError, "must have 2 input", lambda: backward("Mul(x) -> out")),
    (TypeError, r"must return \(gradient_ops", returning(None)),
    (TypeError, "as gradient_ops", returning((["G"], [None]))),
    (TypeError, "as g_input", returning((None, "g"))),
    (ValueError, "one entry for each input", returning((None, []))),
]


@pytest.mark.parametrize("error, message, call", MISUSE)
def test_misuse_is_explained(error, message, call):
    with pytest.raises(error, match=message):
        call()


def test_building_does_not_import_jax():
    code = "import sys; from jgradcheck.graph import GradientRegistry; print('jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
