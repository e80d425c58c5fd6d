"""One test per private torch name, so that a new torch says which of them it changed."""

import ast
import contextlib
import functools
import inspect
import json
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks
from torch.utils.flop_counter import FlopCounterMode

import pipeviz
from pipeviz.engine import torch_internals as internals
from pipeviz.engine.fidelity.randomness.task_rng import TaskRng
from pipeviz.engine.torch_internals import probing
from tests.engine.helpers import backward_hook


@pytest.fixture
def x():
    return torch.ones(2, 2, requires_grad=True)


def during_backward(function, x, **options):
    found = []
    loss = backward_hook(lambda: found.append(function()))(x).sum()
    loss.backward(**options)
    return found[0], loss


def test_every_function_has_its_test():
    sources = Path(internals.__file__).parent.glob("*.py")
    nodes = [node for path in sources for node in ast.parse(path.read_text("utf-8")).body]
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    public = {name for name in defined if not name.startswith("_")} - {"has", "needs"}

    def is_tested(name):
        """Whether the test of this name uses the function, and checks something."""
        test = globals().get(f"test_{name}")
        source = inspect.getsource(test) if test else ""
        checks = re.search(r"\bassert|pytest\.raises", source)
        return checks and re.search(rf"\binternals\.{name}\b", source)

    # A process can register those operators only once, so that test lets the engine do it.
    assert [name for name in public if not is_tested(name)] == ["intercept_random_operators"]


def test_no_other_engine_module_uses_private_torch_names():
    private = re.compile(
        r"\btorch(\.\w+)*\._[A-Za-z]|(?<!self)\._(version|modules|parameters|buffers)\b"
    )
    sources = Path(pipeviz.__file__).parent.glob("engine/**/*.py")
    users = [str(path) for path in sources if private.search(path.read_text("utf-8"))]
    assert users
    assert [path for path in users if "torch_internals" not in path] == []


ALL_USES = {"backward", "step", "dropout", "record", "checkpoint", "policy"}
# The names that have no fallback, and what cannot be done without them.
NO_FALLBACK = {
    "torch.Tensor._version": ALL_USES,
    "Node._sequence_nr": ALL_USES - {"checkpoint"},
    "torch.Tensor._backward_hooks+torch.Tensor._post_accumulate_grad_hooks": {"step"},
    "torch._C._swap_tensor_impl+torch.Tensor._use_count": {"checkpoint"},
    "torch._C._current_graph_task_id": {"record"},
    "torch.autograd.Variable._execution_engine.queue_callback": {"record"},
    "Node._input_metadata": {"record"},
    "torch._C._parse_dispatch_key+torch._C._SetExcludeDispatchKeyGuard+Operator._schema": {
        "policy"
    },
    "torch.utils._python_dispatch.TorchDispatchMode+torch._C._push_on_torch_dispatch_stack"
    "+torch._C._pop_torch_dispatch_stack": {"policy"},
}


@pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has imported torch")
def test_without_a_private_name_it_works_or_names_the_versions_that_do():
    assert all(probing.PROBED.values())
    # nn.Module itself is built on its tables, so those cannot be taken away.
    names = {name for name in probing.PROBED if not name.startswith("Module.")}
    with_fallback = "+".join(sorted(names - set("+".join(NO_FALLBACK).split("+"))))
    cases = {with_fallback: set()} | NO_FALLBACK
    script = [sys.executable, "-m", "tests.engine.without_private_names", *cases]
    root = Path(__file__).parents[2]
    lines = subprocess.run(
        script, cwd=root, capture_output=True, check=True, timeout=600
    ).stdout.splitlines()
    for (removed, uses), failures in zip(cases.items(), map(json.loads, lines), strict=True):
        assert failures.keys() == uses, (removed, failures)
        for message in failures.values():
            assert re.fullmatch(
                r"torch \S+ has no .* torch from 2\.11 to .* newer pipeviz\.", message
            )


def test_version():
    assert internals.version(torch.ones(1).add_(1)) == 1
    with torch.inference_mode():
        assert internals.version(torch.ones(1)) == 0


def test_set_version(x):
    result = (saved := x * 1).sin()
    saved.detach().add_(0)
    internals.set_version(saved, 0)
    result.sum().backward()
    assert torch.equal(x.grad, x.cos())


def test_swap_contents(x):
    saved, other = x * 3, torch.zeros(5)
    result = saved.sin()
    internals.swap_contents(saved, other)
    assert (saved.shape, other.shape, result.grad_fn._saved_self.shape) == ((5,), (2, 2), (2, 2))


def test_owner_count(x):
    tensor = x * 3
    assert internals.owner_count(tensor) == 1
    result = tensor.sin()
    assert internals.owner_count(tensor) == 2, result


def test_gradient_hooks(x):
    assert internals.gradient_hooks(x) == {}
    x.register_hook(lambda gradient: 2 * gradient)
    internals.gradient_hooks(x).clear()
    x.sum().backward()
    assert x.grad.max() == 1


def test_after_accumulation_hooks(x):
    assert internals.after_accumulation_hooks(x) == {}
    x.register_post_accumulate_grad_hook(print)
    assert list(internals.after_accumulation_hooks(x).values()) == [print]


def test_hook_tables(x):
    x.register_hook(abs)
    x.register_post_accumulate_grad_hook(print)
    assert [list(table.values()) for table in internals.hook_tables(x)] == [[abs], [print]]


def test_module_tables():
    norm = nn.BatchNorm1d(1)
    attributes, parameters, buffers, *_ = internals.module_tables(norm)
    assert (attributes["training"], parameters["bias"]) == (True, norm.bias)
    assert buffers["running_mean"] is norm.running_mean


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore")
def test_script_attributes():
    scripted = torch.jit.script(nn.BatchNorm1d(1))
    assert set(internals.script_attributes(scripted)) == {"training", *scripted.state_dict()}


def test_children():
    layer = nn.ReLU()
    assert internals.children(nn.Sequential(layer, layer)) == {"0": layer, "1": layer}


def test_share_own_tensors():
    source, target = nn.Linear(1, 1), nn.Module()
    source.register_buffer("scratch", torch.ones(1), persistent=False)
    internals.share_own_tensors(source, target)
    assert (list(target.state_dict()), target.scratch) == (["weight", "bias"], source.scratch)


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_has_call_hooks(kind):
    layer = nn.ReLU()
    assert not internals.has_call_hooks(layer)
    getattr(layer, f"register_{kind}_hook")(print)
    assert internals.has_call_hooks(layer)


def test_runs_any_hook():
    layer = nn.Identity()
    assert not internals.runs_any_hook(layer)
    for register in (layer.register_forward_hook, nn.modules.module.register_module_forward_hook):
        with register(print):
            assert internals.runs_any_hook(layer)


def test_is_batch_norm():
    layers = nn.BatchNorm3d(1), nn.SyncBatchNorm(1), nn.InstanceNorm1d(1)
    assert [internals.is_batch_norm(layer) for layer in layers] == [True, True, False]


def test_next_node_number(x):
    assert internals.next_node_number() == internals.node_number(x.sin().grad_fn)


def test_node_number(x):
    assert internals.node_number(x.sin().grad_fn) + 1 == internals.node_number(x.sin().grad_fn)


def test_set_node_number(x):
    order, first, second = [], x.sin(), x.cos()
    for name, tensor in (("first", first), ("second", second)):
        tensor.register_hook(lambda _, name=name: order.append(name))
    internals.set_node_number(first.grad_fn, 1 << 62)
    (first + second).sum().backward()
    assert order == ["first", "second"]


def test_is_python_node(x):
    assert internals.is_python_node(backward_hook(print)(x).grad_fn)
    assert not internals.is_python_node(x.sin().grad_fn)


def test_node_outputs(x):
    outputs = internals.node_outputs(x.unbind()[0].grad_fn)
    assert [(dtype, tuple(shape)) for dtype, shape in outputs] == [(torch.float32, (2,))] * 2


def test_saved_by(x):
    ((name, tensor),) = internals.saved_by(x.sin().grad_fn)
    assert (name, tensor.data_ptr()) == ("self", x.data_ptr())
    with saved_tensors_hooks(lambda _: "packed", lambda _: 1 / 0):
        assert internals.saved_by(x.exp().grad_fn) == [("result", "packed")]


def test_is_in_torchs_checkpoint(x):
    dropped = torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=False)
    found = [internals.is_in_torchs_checkpoint(each.grad_fn) for each in (dropped, x.sin())]
    assert found == [True, False]


def test_backward_pass_id(x):
    first, second = (during_backward(internals.backward_pass_id, x)[0] for _ in range(2))
    assert len({first, second, internals.backward_pass_id()}) == 3
    assert internals.backward_pass_id() is None


@pytest.mark.parametrize("keep", [False, True])
def test_backward_keeps_graph(keep, x):
    assert during_backward(internals.backward_keeps_graph, x, retain_graph=keep)[0] == keep


def test_after_backward(x):
    seen = []
    during_backward(lambda: internals.after_backward(lambda: seen.append(x.grad.sum())), x)
    assert seen == [4]


def test_watching_backward(x):
    seen, before = [], dict(vars(torch.autograd))

    @contextlib.contextmanager
    def around(roots):
        seen.append((roots, x.grad is None))
        yield
        seen.append(x.grad is None)

    loss = x.sum()
    with internals.watching_backward(around):
        torch.autograd.grad(loss, x)
        loss.backward()
    loss.backward()
    assert seen == [([loss.grad_fn], True), True, ([loss.grad_fn], True), False]
    assert vars(torch.autograd) == before


def test_allowing_leaves_on_other_streams():
    with internals.allowing_leaves_on_other_streams():
        assert not torch._C._warn_on_accumulate_grad_stream_mismatch()
    assert torch._C._warn_on_accumulate_grad_stream_mismatch()


def test_gradients(x):
    root, unused = get_gradient_edge(x.exp()), get_gradient_edge(torch.ones(1, requires_grad=True))
    for _ in range(2):
        found, none = internals.gradients(
            [root], [torch.ones(3, 2, 2)], [get_gradient_edge(x), unused]
        )
    torch.testing.assert_close(found, 3 * x.detach().exp())
    assert none is None


def test_accumulate(x):
    internals.accumulate([x, x], [x.detach(), x.detach()])
    assert x.grad.min() == 2


def test_ends_torchs_recompute(x):
    seen = []

    def function(x):
        try:
            return x.sin().cos()
        except Exception as error:
            seen.append(error)
            raise

    torch.utils.checkpoint.checkpoint(function, x, use_reentrant=False).sum().backward()
    assert list(map(internals.ends_torchs_recompute, [*seen, ValueError()])) == [True, False]


def test_call_node(x):
    weight, found = torch.ones(2, 2, requires_grad=True), []
    node, loss = (x @ weight).grad_fn, torch.ones((), requires_grad=True)
    end = backward_hook(lambda: found.extend(internals.call_node(node, [x.detach()])))(loss)
    torch.autograd.grad(end, [loss, GradientEdge(*node.next_functions[1])], allow_unused=True)
    assert [each is not None for each in found] == [False, True]


def test_under_function_transform(x):
    seen = []
    torch.func.grad(lambda x: seen.append(internals.under_function_transform()) or x.sum())(x)
    with torch.autograd.forward_ad.dual_level():
        seen.append(internals.under_function_transform())
    assert [*seen, internals.under_function_transform()] == [True, True, False]


def test_is_profiling():
    with torch.autograd.profiler.profile():
        assert internals.is_profiling()
    assert not internals.is_profiling()


def test_has_saved_tensor_hooks():
    with saved_tensors_hooks(print, print):
        assert internals.has_saved_tensor_hooks()
    assert not internals.has_saved_tensor_hooks()


def test_function_modes():
    with torch.device("meta"):
        assert len(internals.function_modes()) == 1
    assert internals.function_modes() == []


def test_only_function_modes():
    with torch.device("meta"):
        modes = internals.function_modes()
        with internals.only_function_modes([]):
            assert torch.ones(1).is_cpu
    with internals.only_function_modes(modes):
        assert torch.ones(1).is_meta


class Marked(torch.Tensor):
    pass


def test_heeds_subclasses(x):
    seen, y = [], x.as_subclass(Marked)
    y.register_hook(lambda _: seen.append(internals.heeds_subclasses()))
    y.sum().backward()
    assert (internals.heeds_subclasses(), seen) == (True, [False])


def test_heeding_subclasses(x):
    def look(_):
        with internals.heeding_subclasses():
            seen.append(type(y * 1))
        seen.append(type(y * 1))

    seen, y = [], x.as_subclass(Marked)
    y.register_hook(look)
    y.sum().backward()
    assert seen == [Marked, torch.Tensor]


def test_leaf_edge():
    leaf = torch.ones(2).as_subclass(Marked).requires_grad_()
    assert internals.leaf_edge(leaf).node.variable is leaf


def test_outside_vmap(x):
    def draw(gradient):
        with internals.outside_vmap():
            return gradient + torch.rand(1).clamp(max=0)

    y = x * 1
    y.register_hook(draw)
    assert torch.autograd.grad(y, x, torch.ones(3, 2, 2), is_grads_batched=True)[0].sum() == 12


def test_dispatch_modes():
    with FlopCounterMode(display=False):
        assert len(internals.dispatch_modes()) == 1
    assert internals.dispatch_modes() == []


def test_operator_mode(x):
    aliases = []

    class Mode(internals.OperatorMode):
        def on_operator(self, operator, args, kwargs, run, alias):
            aliases.append(alias(output := run()))
            return output

    with Mode():
        tensor = x * 2
        assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()
    tensor.add_(1)
    assert [internals.version(alias) for alias in aliases] == [1]


def test_dispatch_key():
    assert internals.dispatch_key(internals.SPARE_KEY) is not None
    assert internals.dispatch_key("NoSuchKey") is None


def test_schema():
    assert internals.schema(torch.ops.aten.add_.Tensor).arguments[0].is_write


def test_random_operators():
    operators, aten = internals.random_operators(), torch.ops.aten
    assert {aten.bernoulli_.float, aten.rand.default, aten.native_dropout.default} <= set(operators)
    assert not {aten.dropout.default, aten.add.Tensor} & set(operators)


def test_intercept_random_operators():
    # The key can be registered only once, and the engine's own registration is the test.
    draws = TaskRng()
    with draws.active():
        torch.rand(2).sin().add_(torch.randn(2))
    assert draws.count == 2


def test_intercepting(x):
    with TaskRng().active(), internals.intercepting():
        assert x.sum() == 4  # all else falls through


def test_not_intercepting(x):
    draws = TaskRng()
    with draws.active(), internals.not_intercepting():
        torch.rand(2)
    assert draws.count == 0


def test_is_compiling_here(x):
    seen = []
    backend = lambda graph, _: seen.append(internals.is_compiling_here()) or graph  # noqa: E731
    torch.compile(lambda x: x.cos(), backend=backend)(x)
    assert [*seen, internals.is_compiling_here()] == [True, False]


def test_never_compiled(x):
    def inner(x):
        return x.sinh()

    def graphs_of(function):
        graphs = []
        torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph)(x)
        return len(graphs)

    assert graphs_of(internals.never_compiled(lambda x: inner(x))) == 0
    assert graphs_of(lambda x: inner(x) + 1) == 1


def test_compiler_lock(x):
    seen = []
    backend = lambda graph, _: seen.append(internals.compiler_lock()._is_owned()) or graph  # noqa: E731
    torch.compile(lambda x: x.tan(), backend=backend)(x)
    assert seen == [True]


def test_is_same_generator():
    default = torch.default_generator
    assert internals.is_same_generator(default, default)
    assert not internals.is_same_generator(default, default.clone_state())


def test_announce_calls():
    def plain(first, second=2, *, third=3):
        return first, second, third

    calls = []
    module = types.SimpleNamespace(plain=plain, closure=lambda: len(calls), builtin=abs)
    for name in list(vars(module)):
        internals.announce_calls(module, name, lambda name=name: calls.append(name))
    assert (plain(1), module.closure(), module.builtin(-1)) == ((1, 2, 3), 2, 1)
    assert calls == ["plain", "closure", "builtin"]
    assert str(inspect.signature(plain)) == "(first, second=2, *, third=3)"


def test_unseen(x):
    with FlopCounterMode(display=False) as counter, torch.device("meta"), internals.unseen():
        assert (x @ torch.ones(2, 2)).is_cpu
    assert counter.get_total_flops() == 0


def test_is_compiled_node(x):
    assert internals.is_compiled_node(torch.compile(torch.sin, backend="aot_eager")(x).grad_fn)
    assert not internals.is_compiled_node(x.sin().grad_fn)


def test_share_tables():
    source, target = nn.Linear(2, 2), nn.Module()
    internals.share_tables(source, target)
    source.inner = nn.Linear(2, 2)
    source.register_buffer("scratch", torch.ones(1), persistent=False)
    assert list(target.state_dict()) == ["weight", "bias", "inner.weight", "inner.bias"]
    assert target.scratch is source.scratch


def test_own_tensors():
    parameters, buffers = internals.own_tensors(norm := nn.BatchNorm1d(2))
    buffers["running_mean"] = new = torch.ones(2)
    assert parameters["weight"] is norm.weight and norm.running_mean is new


def test_has_backward_hooks():
    (layer := nn.ReLU()).register_forward_hook(print)
    assert not internals.has_backward_hooks(layer)
    layer.register_full_backward_pre_hook(print)
    assert internals.has_backward_hooks(layer)


def test_has_compiler():
    torch.compiler.reset()
    assert internals.has_compiler()


def test_checkpointing_hooks(x):
    saved = []
    keep = functools.partial(
        torch.utils.checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.mm.default]
    )
    with internals.checkpointing_hooks(lambda tensor: saved.append(tensor) or tensor, lambda t: t):
        y = torch.utils.checkpoint.checkpoint(
            torch.mm, x, x.sin(), use_reentrant=False, context_fn=keep
        )
    y.sum().backward()
    assert any(each is x for each in saved)
