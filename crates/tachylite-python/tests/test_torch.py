"""`torch.compile` with the package's entry point, against eager PyTorch."""

import gc
import tomllib
import weakref
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch
from torch import nn

import tachylite
from tachylite._torch import graph

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
BACKEND = EntryPoint("", PROJECT["entry-points"]["torch_dynamo_backends"]["tachylite"], "").load()


@pytest.fixture(autouse=True)
def sessions(monkeypatch):
    """A weak reference to each session that the backend opens."""
    opened = []

    class Recorded(tachylite.InferenceSession):
        def __init__(self, *arguments, **keywords):
            super().__init__(*arguments, **keywords)
            opened.append(weakref.ref(self))

    monkeypatch.setattr(graph, "InferenceSession", Recorded)
    torch._dynamo.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield opened


def compiled(model, dynamic=None, **options):
    return torch.compile(model, backend=BACKEND, dynamic=dynamic, options=options)


def check(fast, model, *inputs):
    torch.testing.assert_close(fast(*inputs), model(*inputs), check_stride=True)


class Block(nn.Module):
    """A convolutional stem and one layer of a transformer."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.GELU())
        self.norm, self.heads = nn.LayerNorm(8), nn.Linear(8, 24)

    def forward(self, pixels):
        tokens = self.stem(pixels).flatten(2).transpose(1, 2)
        heads = self.heads(self.norm(tokens)).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        return mixed, tokens.mean(1) / tokens.shape[1], tokens.shape[1]


def test_one_session_and_one_plan_serve_every_size(sessions):
    model = Block().eval()
    fast = compiled(model, dynamic=True)
    for batch, height, width in [(2, 10, 14), (5, 18, 12), (4, 20, 22)]:
        check(fast, model, torch.randn(batch, 3, height, width))
    (session,) = sessions
    assert len(session().plans()) == 1
    assert len(session().get_inputs()) == 1


CHANGES = [
    lambda layer: layer.load_state_dict(nn.Linear(4, 4).state_dict()),
    lambda layer: layer.load_state_dict(nn.Linear(4, 4).state_dict(), assign=True),
    lambda layer: layer.weight.data[1, 2].add_(1),
    lambda layer: setattr(layer.weight, "data", layer.weight.data.flip(0)),
]


def test_weights_are_handed_over_once_and_again_after_any_change(sessions):
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)
    fast = compiled(layer)
    for number, change in enumerate(CHANGES, 1):
        change(layer)
        for _ in range(2):
            check(fast, layer, x)
        assert len(sessions) == number
    array = layer.weight.detach().numpy()
    check(fast, layer, x)
    array[1, 2] = 5
    check(fast, layer, x)


def test_modules_that_share_a_graph_have_a_session_each_for_as_long_as_they_live(sessions):
    layers, x = [nn.Linear(4, 4) for _ in range(2)], torch.randn(2, 4)
    fast = compiled(lambda layer, x: layer(x))
    for number in (0, 1, 0, 1):
        torch.testing.assert_close(fast(layers[number], x), layers[number](x))
    del layers[1]
    gc.collect()
    assert [session() is None for session in sessions] == [False, True]


def test_a_weight_that_changes_at_every_call_becomes_an_input(sessions):
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)
    fast = compiled(layer)
    for _ in range(6):
        layer.bias += 1
        check(fast, layer, x)
    assert len(sessions) == 3


def test_frozen_weights_are_not_checked_and_options_reach_the_session(sessions):
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)
    fast = compiled(layer, freeze_weights=True, targets="ref")
    before = fast(x)
    layer.bias += 1
    assert torch.equal(fast(x), before)
    assert [session().targets for session in sessions] == [["ref"]]


def test_graph_breaks_mutations_and_views_behave_as_in_eager_mode(sessions):
    def function(x, total):
        total += x.sum(0)
        row, turned = x[0], (x + torch.tensor([1.0, 2.0, 3.0])).t()
        if total.sum() > 0:
            row.mul_(2)
        return turned.t().view(-1).bfloat16() * 2, x > 1

    inputs = [[torch.arange(6.0).view(2, 3), torch.zeros(3)] for _ in range(2)]
    torch.testing.assert_close(compiled(function)(*inputs[0]), function(*inputs[1]))
    torch.testing.assert_close(*inputs)
    assert len(sessions) == 2


def test_under_autograd_the_forward_pass_runs_and_the_backward_pass_raises():
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)
    with torch.enable_grad():
        y = compiled(layer)(x)
        torch.testing.assert_close(y, layer(x))
        with pytest.raises(tachylite.Unsupported, match="no gradients"):
            y.relu_().sum().backward()


def test_operators_that_pytorch_translates_wrongly_or_not_at_all(sessions):
    encoders = [
        nn.TransformerEncoderLayer(
            8, 2, 8, 0, activation, batch_first=True, norm_first=first
        ).eval()
        for activation, first in [("relu", False), ("gelu", True)]
    ]

    def function(x, norm, index):
        earlier = torch.ones(3, 3).tril(-1) > 0
        cleared = x + 1
        cleared[:, ::2].zero_()
        return (
            encoders[0](x),
            encoders[1](x, src_key_padding_mask=earlier[:2]),
            nn.functional.scaled_dot_product_attention(
                x.repeat(2, 1, 1)[None], x[None], x[None], earlier, enable_gqa=True
            ),
            (x * 2).mT.as_strided((2, 2), (1, 2)) + 1,
            x[0].scatter_add(1, index, x[1]),
            cleared,
            norm(x),
        )

    x, index, norms = (
        torch.randn(2, 3, 8),
        torch.tensor([[0, 2, 2]]),
        [nn.BatchNorm1d(3) for _ in "12"],
    )
    torch.testing.assert_close(compiled(function)(x, norms[0], index), function(x, norms[1], index))
    torch.testing.assert_close(*(norm.state_dict() for norm in norms))
    assert len(sessions) == 1


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: torch.linalg.eigh(x)[0] + 1, "linalg_eigh"),
        (lambda x: nn.functional.avg_pool2d(x[None], 2, divisor_override=3), "divisor_override"),
        (lambda x: x.scatter_reduce(0, x.long(), x, "mean"), "mean"),
        (lambda x: (x + 1)[:, ::2].as_strided((2,), (1,)) + 1, "as_strided"),
    ],
)
def test_what_cannot_be_exported_is_an_error_that_names_it(function, cause):
    with pytest.raises(RuntimeError, match=f"Unsupported: .*{cause}"):
        compiled(function)(torch.eye(3))


def test_angles_and_small_logarithms_are_those_of_eager_mode():
    def function(y, x):
        return y.atan2(x), torch.complex(x, y).angle(), y.log1p(), y.expm1(), (x > 0) + (y > 0)

    values = torch.tensor([0.0, -0.0, 1e-9, -1e-7, 0.5, -1, 90, torch.inf, -torch.inf, torch.nan])
    y, x = torch.cartesian_prod(values, values).T.contiguous()
    expected = function(y, x)
    torch.testing.assert_close(
        compiled(function)(y, x), expected, rtol=1e-5, atol=0, equal_nan=True
    )
