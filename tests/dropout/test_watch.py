"""The scheduler speaks up when training does not drop, and only then."""

import copy
import gc
import pickle
from functools import partial

import pytest
import timm
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from early_late import DropoutScheduler

pytestmark = pytest.mark.filterwarnings("ignore:These still", "ignore:.*uncompiled")


@pytest.fixture(autouse=True)
def no_earlier_schedulers():
    """One that a failed test still refers to would leave its global hooks."""
    if nn.modules.module._global_forward_pre_hooks:
        gc.collect()


class Net(nn.Module):
    def __init__(self, every=1):
        super().__init__()
        self.linear, self.drop, self.every, self.calls = nn.Linear(4, 4), nn.Dropout(), every, 0

    def forward(self, x):
        self.calls += 1
        x = self.linear(x)
        return self.drop(x) if self.calls % self.every == 0 else x


class Forgetful(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.drop = nn.Linear(4, 4), nn.Dropout()

    def forward(self, x):
        return self.linear(x + torch.randn_like(x))  # random, but no dropout


def plain():
    return nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 4))


def record_only():
    model = nn.Sequential(nn.Linear(4, 4), nn.Identity())
    model.dropout_rate = 0.0
    return model


def train(forward, scheduler, steps=12, shape=(3, 4)):
    for _ in range(steps):
        forward(torch.randn(shape)).sum().backward()
        scheduler.step()


def hooks_on(model):
    on_modules = [len(nn.modules.module._global_forward_pre_hooks)]
    on_modules += [len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules()]
    return sum(on_modules) + sum(
        len(p._post_accumulate_grad_hooks or ()) for p in model.parameters()
    )


@pytest.mark.parametrize(
    "build",
    [
        lambda: plain().eval(),
        lambda: nn.Sequential(plain().eval(), nn.Dropout()),
        lambda: nn.Sequential(plain().eval().requires_grad_(False), nn.Linear(4, 4)),
    ],
)
def test_eval_mode_is_refused_after_one_update(build):
    model = build()
    with pytest.raises(ValueError, match=r"eval mode.*model\.train\(\)"):
        train(model, DropoutScheduler(model, "standard"), steps=1)


def test_eval_mode_that_a_validation_pass_left_is_refused_once_it_matters():
    model = plain()
    scheduler = DropoutScheduler(model, "late", 0.1, 5)
    train(model, scheduler, steps=2)
    train(model.eval(), scheduler, steps=3)
    with pytest.raises(ValueError, match="eval mode"):
        train(model, scheduler, steps=1)


@pytest.mark.parametrize("build", [record_only, lambda: Net(every=1000)])
def test_a_rate_that_is_never_used_is_refused_by_the_cutoff(build):
    model = build()
    with pytest.raises(ValueError, match="dropped nothing"):
        train(model, DropoutScheduler(model, "early", 0.1, 5))


def test_other_noise_does_not_pass_for_dropout():
    model = Forgetful()
    with pytest.raises(ValueError, match="never used drop"):
        train(model, DropoutScheduler(model, "standard", total_steps=5), steps=5)


def test_without_a_cutoff_it_is_refused_after_100_updates():
    model = Net(every=1000)
    scheduler = DropoutScheduler(model, "standard")
    train(model, scheduler, steps=99)
    with pytest.raises(ValueError, match="dropped nothing up to update 100"):
        train(model, scheduler, steps=1)


def validating(model):
    def forward(x):
        output = model.train()(x)
        with torch.no_grad():
            model.eval()(x)
        model.train()
        return output

    return forward


def compiled_forward(model):
    model.forward = torch.compile(model.forward, backend="eager")
    return model


def compiled_with_checkpointing(model):
    return torch.compile(
        lambda x: checkpoint(model, x, use_reentrant=False), backend="aot_eager", fullgraph=True
    )


@pytest.mark.parametrize("kind", ["dropout", "drop_connect", "input"])
@pytest.mark.parametrize("schedule", ["early", "late"])
@pytest.mark.parametrize("use", [validating, lambda m: torch.compile(m, backend="eager")])
def test_no_false_alarm_for_any_kind(use, schedule, kind):
    torch.compiler.reset()
    model = plain()
    scheduler = DropoutScheduler(model, schedule, 0.5, 3, shape="constant", kind=kind)
    train(use(model), scheduler, steps=5)
    assert hooks_on(model) == {"dropout": 0, "drop_connect": 2, "input": 1}[kind]


class BreaksTheGraph(nn.Linear):
    def forward(self, x):
        torch._dynamo.graph_break()
        return super().forward(x)


@pytest.mark.parametrize("layer", [nn.Linear, BreaksTheGraph])
def test_compiled_drop_connect_drops_and_leaves_the_parameter_in_place(layer):
    torch.compiler.reset()
    torch.manual_seed(0)
    model = nn.Sequential(layer(50, 50), nn.Linear(50, 2))
    weight = model[0].weight
    scheduler = DropoutScheduler(model, "standard", 0.25, kind="drop_connect")
    compiled = torch.compile(model, backend="aot_eager", fullgraph=layer is nn.Linear)
    for _ in range(3):
        model.zero_grad()
        train(compiled, scheduler, steps=1, shape=(8, 50))
        assert (weight.grad == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)
        assert model[0].weight is weight
        assert next(model.parameters()) is weight


@pytest.mark.parametrize(
    ("build", "use"),
    [
        (lambda: Net(every=7), lambda model: model),
        (lambda: nn.Sequential(plain().eval().requires_grad_(False), plain()), lambda model: model),
        (plain, lambda model: model.forward),
        (lambda: nn.TransformerEncoderLayer(4, 1, 4), compiled_forward),
        (plain, compiled_forward),
        (plain, compiled_with_checkpointing),
    ],
)
def test_no_false_alarm_and_no_hooks_left(build, use):
    torch.compiler.reset()
    model = build()
    scheduler = DropoutScheduler(model, "standard")
    train(use(model), scheduler)
    assert hooks_on(model) == 0


def test_a_layer_that_fused_attention_only_reads_counts_as_used():
    model = timm.layers.Attention(4, num_heads=1)
    train(model, DropoutScheduler(model, "early", 0.1, 5, include="attn_drop"), shape=(2, 3, 4))
    assert hooks_on(model) == 0


def test_steps_without_training_are_not_judged():
    scheduler = DropoutScheduler(plain().eval(), "early", 0.1, 150)
    for _ in range(200):
        scheduler.step()
    assert scheduler.rate == 0


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_has_no_hooks(duplicate):
    model = plain()
    scheduler = DropoutScheduler(model, "standard")
    train(*duplicate((model, scheduler)))
    train(model, scheduler)
    assert hooks_on(model) == 0
    assert b"early_late" not in pickle.dumps(model)


class Drops(nn.Module):
    def __init__(self, extra):
        super().__init__()
        self.net, self.extra, self.keep = plain(), extra, 0.5

    def forward(self, x):
        return self.extra(self, self.net(x))


UNREACHABLE = {
    "dropout": lambda self, x: functional.dropout(x, 0.5),
    "dropout1d": lambda self, x: functional.dropout1d(x, self.keep),
    "attention": lambda self, x: functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
    "bernoulli": lambda self, x: x * torch.bernoulli(torch.full_like(x, 0.5)),
    "bernoulli_": lambda self, x: x * torch.empty_like(x).bernoulli_(),
}


@pytest.mark.parametrize("use", [lambda m: m, lambda m: torch.compile(m, backend="eager")])
@pytest.mark.parametrize(("schedule", "steps"), [("none", 1), ("late", 1), ("early", 3)])
@pytest.mark.parametrize("function", UNREACHABLE)
def test_dropout_that_outlasts_the_schedule_is_refused(function, schedule, steps, use):
    model = nn.Sequential(Drops(UNREACHABLE[function]))
    scheduler = DropoutScheduler(model, schedule, 0.1, 3)
    train(use(model), scheduler, steps - 1)
    with pytest.raises(ValueError, match=rf"(?s)Drops still calls \w*{function}.*\['0.forward'\]"):
        train(use(model), scheduler, 1)


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"exclude": "forward"}, "forward"),
        ({"include": "net.1"}, "forward"),
        ({"exclude": ["forward", "other"]}, "other, forward"),
        ({"kind": "input"}, "net.1, other, forward"),
    ],
)
def test_what_the_user_left_out_stays_on_and_is_named(options, names):
    model = Drops(lambda self, x: self.other(functional.dropout(x, 0.5)))
    model.other = nn.Dropout(0 if "include" in options else 0.5)
    with pytest.warns(UserWarning, match=f"schedule says zero: {names}\\.$"):
        train(model, DropoutScheduler(model, "late", 0.1, 3, **options))


@pytest.mark.parametrize(
    "noise",
    [
        lambda self, x: x + torch.randn_like(x),
        lambda self, x: x * torch.empty_like(x).bernoulli_(1 - self.net[1].p),
        lambda self, x: x * (torch.rand_like(x) >= self.net[1].p),
    ],
)
def test_noise_and_masks_that_keep_everything_are_no_fault(noise):
    model = Drops(noise)
    scheduler = DropoutScheduler(model, "early", 0.1, 3)
    train(model, scheduler)
    assert (scheduler.watch.saw_on, scheduler.watch.saw_off) == (True, True)


SPEECH = {"hidden_size": 16, "num_hidden_layers": 6, "num_attention_heads": 2, "vocab_size": 8}
SPEECH |= {"conv_dim": (8,), "conv_stride": (4,), "conv_kernel": (4,), "intermediate_size": 8}
SPEECH |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "mask_time_prob": 0}


def test_layerdrop_is_stochastic_depth_also_in_a_config():
    model = transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**SPEECH, layerdrop=0.9))
    with pytest.warns(UserWarning, match="says zero: config.layerdrop"):
        train(lambda x: model(x)[0], DropoutScheduler(model, "none"), 1, (2, 40))
    DropoutScheduler(model, "none", kind="stochastic_depth")
    inputs = torch.randn(2, 40)
    assert all(torch.equal(model(inputs)[0], model(inputs)[0]) for _ in range(5))


def test_a_rate_that_falcon_reads_from_its_config_is_refused():
    sizes = {"vocab_size": 8, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.FalconModel(transformers.FalconConfig(**sizes, hidden_dropout=0.1))
    with pytest.raises(ValueError, match="FalconDecoderLayer still calls dropout"):
        train(lambda x: model((x > 0).long())[0], DropoutScheduler(model, "none"))


def test_a_layer_that_is_made_during_training_is_refused():
    def replace_layer(self, x):
        self.net[1] = nn.Dropout(0.5)
        return x

    model = Drops(replace_layer)
    with pytest.raises(ValueError, match=r"made net\.1 as it ran"):
        train(model, DropoutScheduler(model, "early", 0.1, 3))


def test_code_is_compiled_again_once_the_checks_have_passed():
    graphs = []
    model = plain()
    torch.compiler.reset()
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    schedulers = [DropoutScheduler(model, "standard", kind=kind) for kind in ("dropout", "input")]
    for compilations in (0, 1):
        compiled(torch.ones(3, 4)).sum().backward()
        assert len(graphs) == compilations
        for scheduler in schedulers:
            scheduler.step()


def test_a_number_is_zero_after_the_last_step_for_a_model_that_ignores_eval_mode():
    model = Drops(lambda self, x: functional.dropout(x, self.dropout))
    model.dropout = 0.5
    train(model, DropoutScheduler(model, "standard", total_steps=4), steps=4)
    assert torch.equal(*(model.eval()(torch.ones(3, 4)) for _ in range(2)))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (Forgetful, "never used drop"),
        (lambda: plain().eval(), "eval mode"),
        (lambda: Drops(UNREACHABLE["dropout"]), "still calls dropout"),
    ],
)
def test_a_function_as_the_schedule_is_checked_too(build, message):
    model = build()
    with pytest.raises(ValueError, match=message):
        train(model, DropoutScheduler(model, lambda step: 0.5 if step < 2 else 0), steps=3)


def compiled_in_place(model, **options):
    model.compile(**options)
    return model


def compiled_function(model, **options):
    return torch.compile(lambda x: model(x), **options)


def with_attention():
    def attend(self, x):
        return functional.scaled_dot_product_attention(x, x, x, dropout_p=self.dropout)

    model = Drops(attend)
    model.dropout = 0.0
    return model


@pytest.mark.parametrize(
    ("build", "compiler", "compiles_first", "fullgraph"),
    [
        (plain, torch.compile, True, True),
        (plain, torch.compile, False, False),
        (with_attention, torch.compile, False, True),
        (with_attention, compiled_in_place, True, True),
        (with_attention, compiled_in_place, False, True),
        (with_attention, compiled_function, False, True),
    ],
)
def test_a_compiled_model_follows_a_ramp_and_is_compiled_after_it(
    build, compiler, compiles_first, fullgraph
):
    def outputs(forward, scheduler):
        for step in range(15):
            torch.manual_seed(step)
            yield forward(torch.ones(30, 4)).tolist()
            scheduler.step()

    torch.compiler.reset()
    graphs, model = [], build()
    twin = copy.deepcopy(model)
    expected = list(outputs(twin, DropoutScheduler(twin, "early", 0.5, 12)))
    options = {"backend": lambda graph, _: graphs.append(graph) or graph, "fullgraph": fullgraph}
    if compiles_first:
        compiled = compiler(model, **options)
        scheduler = DropoutScheduler(compiled, "early", 0.5, 12)
    else:
        scheduler = DropoutScheduler(model, "early", 0.5, 12)
        compiled = compiler(model, **options)
    with pytest.warns(UserWarning, match="shape='constant'") as warned:
        assert list(outputs(compiled, scheduler)) == expected
    assert sum("uncompiled" in str(warning.message) for warning in warned) == 1
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("options", "compiles_model", "compilations"),
    [({"shape": "constant"}, True, 2), ({"kind": "input"}, True, 1), ({}, False, 1)],
)
def test_compiling_stays_on_where_no_new_rate_recompiles(options, compiles_model, compilations):
    torch.compiler.reset()
    graphs, model = [], plain()
    compiler = partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
    forward = compiler(model) if compiles_model else nn.Sequential(model, compiler(nn.Tanh()))
    scheduler = DropoutScheduler(model, "early", 0.5, 5, **options)
    train(forward, scheduler, steps=2)
    assert len(graphs) == 1
    train(forward, scheduler, steps=6)
    assert len(graphs) == compilations


def test_closing_in_the_middle_of_a_ramp_turns_compiling_on_again():
    model = plain()
    scheduler = DropoutScheduler(model, "early", 0.5, 9)
    train(torch.compile(model, backend="eager"), scheduler, steps=2)
    is_compiled = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")
    assert not is_compiled(torch.zeros(()))
    scheduler.close()
    assert is_compiled(torch.zeros(()))
