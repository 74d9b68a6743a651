"""Shape-preserving blocks, so that any sequence of them is a valid model.

IMAGE blocks map [batch, WIDTH, 4, 4] to the same shape, and TOKENS blocks [batch, 6, WIDTH]. Both
are sampled for random graphs. The VARIANTS cover further operators, and are tested one by one.
"""

import torch
import torch.nn.functional as F
from torch import nn

from tests.support.functional_module import FunctionalModule

WIDTH = 16


def create_conv(inputs=WIDTH, outputs=WIDTH, kernel=1, **options):
    return nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, **options)


def create_linear(inputs=WIDTH, outputs=WIDTH):
    return nn.Linear(inputs, outputs)


def create_weight(*shape):
    return nn.Parameter(torch.randn(shape) / shape[0] ** 0.5)


def create_residual(*layers):
    return FunctionalModule(lambda m, x: x + m.body(x), body=nn.Sequential(*layers))


def shuffle_channels(m, x):
    bypassed, transformed = x.chunk(2, 1)
    x = torch.cat([bypassed, m.a(transformed)], 1)
    return x.view(x.shape[0], 2, WIDTH // 2, 4, 4).transpose(1, 2).reshape(-1, WIDTH, 4, 4)


def mutate_through_view(m, x):
    x = m.a(x)
    x[:, :4] += 1
    return m.b(x)


def normalize_channels(m, x):
    centered = x - x.mean(1, keepdim=True)
    return centered / (x.var(1, keepdim=True, unbiased=False) + 1e-3).sqrt()


IMAGE = {
    "batch norm": lambda: nn.Sequential(
        create_conv(kernel=3), nn.BatchNorm2d(WIDTH), nn.ReLU(True)
    ),
    "depthwise": lambda: nn.Sequential(
        create_conv(WIDTH, 32, 3, groups=WIDTH), nn.Sigmoid(), create_conv(32)
    ),
    "two groups": lambda: nn.Sequential(create_conv(), create_conv(kernel=3, groups=2)),
    "four groups": lambda: nn.Sequential(
        create_conv(), create_conv(kernel=3, groups=4), create_conv()
    ),
    "transposed": lambda: nn.Sequential(nn.ConvTranspose2d(WIDTH, WIDTH, 2, 2), nn.AvgPool2d(2)),
    "1-D": lambda: FunctionalModule(
        lambda m, x: m.a(x.flatten(2)).unflatten(2, (4, 4)), a=nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
    ),
    "3-D": lambda: FunctionalModule(
        lambda m, x: m.a(x[:, :, None]).squeeze(2), a=nn.Conv3d(WIDTH, WIDTH, 3, padding=1)
    ),
    "residual": lambda: create_residual(
        create_conv(), nn.Hardswish(), create_conv(), nn.BatchNorm2d(WIDTH)
    ),
    "nested residual": lambda: create_residual(
        create_conv(), create_residual(create_conv(), nn.SiLU()), create_conv()
    ),
    "concatenation": lambda: FunctionalModule(
        lambda m, x: m.b(torch.cat([x, m.a(x)], 1)), a=create_conv(), b=create_conv(32)
    ),
    "squeeze-excite": lambda: FunctionalModule(
        lambda m, x: x * m.b(m.a(x.mean((2, 3), keepdim=True)).relu()).sigmoid(),
        a=create_conv(),
        b=create_conv(),
    ),
    "shared": lambda: FunctionalModule(lambda m, x: m.a(m.a(x).tanh()), a=create_conv()),
    "group norm": lambda: nn.Sequential(create_conv(), nn.GroupNorm(2, WIDTH)),
    "many group norms": lambda: nn.Sequential(create_conv(), nn.GroupNorm(8, WIDTH), create_conv()),
    "written-out norm": lambda: nn.Sequential(create_conv(), FunctionalModule(normalize_channels)),
    "channel shuffle": lambda: nn.Sequential(
        create_conv(), FunctionalModule(shuffle_channels, a=create_conv(8, 8)), create_conv()
    ),
    "pixel shuffle": lambda: nn.Sequential(
        create_conv(WIDTH, 64), nn.PixelShuffle(2), nn.MaxPool2d(2)
    ),
    "glu": lambda: nn.Sequential(create_conv(WIDTH, 32), nn.GLU(1)),
    "prelu": lambda: nn.Sequential(
        nn.utils.parametrizations.weight_norm(create_conv()), nn.PReLU(WIDTH)
    ),
    "slice and pad": lambda: FunctionalModule(
        lambda m, x: m.b(x) + F.pad(m.a(x)[:, 2:10], (0, 0, 0, 0, 4, 4)),
        a=create_conv(),
        b=create_conv(),
    ),
    "write through a view": lambda: FunctionalModule(
        mutate_through_view, a=create_conv(), b=create_conv()
    ),
    "no rule": lambda: FunctionalModule(
        lambda m, x: m.b(m.a(x).sort(1)[0]), a=create_conv(), b=create_conv()
    ),
}


def attend_with_fused_qkv(m, x):
    q, k, v = m.qkv(x).reshape(x.shape[0], -1, 3, 4, 4).permute(2, 0, 3, 1, 4).unbind(0)
    weights = (q @ k.transpose(-1, -2) / 2 + m.position).softmax(-1)
    return x + m.out((weights @ v).transpose(1, 2).flatten(2))


def attend_with_grouped_queries(m, x):
    def project_heads(layer):
        y = layer(x).unflatten(-1, (-1, 4)).transpose(1, 2)
        return y * m.angle.cos() + torch.cat([-y[..., 2:], y[..., :2]], -1) * m.angle.sin()

    y = F.scaled_dot_product_attention(
        project_heads(m.q), project_heads(m.k), project_heads(m.v), enable_gqa=True
    )
    return x + m.out(y.transpose(1, 2).flatten(2))


def attend_with_heads_in_batch(m, x):
    q, k = (f(x).view(-1, 6, 4, 4).transpose(1, 2).reshape(-1, 6, 4) for f in (m.q, m.k))
    y = torch.einsum("bid,bjd->bij", q, k)[:, :].softmax(-1).bmm(k)
    return m.out(y.view(-1, 4, 6, 4).transpose(1, 2).reshape(-1, 6, WIDTH))


def apply_addmm_layers(m, x):
    hidden = torch.addmm(m.b1, x.reshape(-1, WIDTH), m.w1).tanh()
    return x + torch.addmm(m.b2, hidden, m.w2).view(x.shape)


def create_recurrent(cell, **options):
    layer = cell(WIDTH, WIDTH // (1 + len(options)), 2, batch_first=True, **options)
    return FunctionalModule(lambda m, x: m.layer(x)[0], layer=layer)


TOKENS = {
    "fused attention": lambda: FunctionalModule(
        attend_with_fused_qkv,
        qkv=create_linear(WIDTH, 48),
        out=create_linear(),
        position=create_weight(4, 6, 6),
    ),
    "grouped rotary attention": lambda: FunctionalModule(
        attend_with_grouped_queries,
        q=create_linear(WIDTH, 32),
        k=create_linear(),
        v=create_linear(),
        out=create_linear(32),
        angle=create_weight(6, 4),
    ),
    "heads in the batch": lambda: FunctionalModule(
        attend_with_heads_in_batch, q=create_linear(), k=create_linear(), out=create_linear()
    ),
    "cross attention": lambda: FunctionalModule(
        lambda m, x: x + m.a(x, x[:, :3], x[:, :3])[0],
        a=nn.MultiheadAttention(WIDTH, 4, batch_first=True),
    ),
    "gated neurons": lambda: FunctionalModule(
        lambda m, x: x + m.down(F.silu(m.gate(m.norm(x))) * m.up(x)) * m.scale,
        norm=nn.RMSNorm(WIDTH, 1e-5),
        gate=create_linear(),
        up=create_linear(),
        down=create_linear(),
        scale=create_weight(WIDTH),
    ),
    "layer norm": lambda: nn.Sequential(
        create_residual(create_linear(), nn.GELU(), create_linear()), nn.LayerNorm(WIDTH)
    ),
    "token mixing": lambda: FunctionalModule(
        lambda m, x: x + m.b(m.a(x.mT).relu()).mT, a=create_linear(6, 12), b=create_linear(12, 6)
    ),
    "addmm": lambda: FunctionalModule(
        apply_addmm_layers,
        w1=create_weight(WIDTH, 24),
        b1=create_weight(24),
        w2=create_weight(24, WIDTH),
        b2=create_weight(WIDTH),
    ),
    "tied": lambda: FunctionalModule(
        lambda m, x: F.linear(x, m.w).tanh() @ m.w, w=create_weight(24, WIDTH)
    ),
    "lstm": lambda: create_recurrent(nn.LSTM, bidirectional=True),
    "gru": lambda: create_recurrent(nn.GRU),
}


def wrap_in_convs(function):
    """Apply `function` between two convolutions, so that only it constrains their shared width."""
    return FunctionalModule(lambda m, x: m.b(function(m.a(x))), a=create_conv(), b=create_conv())


def wrap_in_linears(function, **members):
    """Apply `function(block, x)` between two linear layers."""
    return FunctionalModule(
        lambda m, x: m.b(function(m, m.a(x))), a=create_linear(), b=create_linear(), **members
    )


def create_transposed(outputs, groups):
    layer = nn.ConvTranspose2d(WIDTH, outputs, 3, padding=1, groups=groups)
    return nn.Sequential(create_conv(), layer, nn.Tanh(), create_conv(outputs))


def warp_features(m, x):
    grid = m.flow(x).tanh().permute(0, 2, 3, 1)
    return m.b(F.grid_sample(m.a(x), grid, align_corners=False))


IMAGE_VARIANTS = {
    # First, because on the smoother maps of later blocks, rounding errors can change an argmax.
    "unpool": lambda: wrap_in_convs(
        lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)
    ),
    "transposed, two groups": lambda: create_transposed(24, groups=2),
    "transposed, four groups": lambda: create_transposed(8, groups=4),
    "transposed, depthwise": lambda: create_transposed(32, groups=WIDTH),
    "grid sample": lambda: FunctionalModule(
        warp_features, a=create_conv(), b=create_conv(), flow=create_conv(WIDTH, 2)
    ),
    "adaptive pool 1-D": lambda: wrap_in_convs(
        lambda x: x + F.adaptive_avg_pool1d(x.flatten(2), 4)[..., None]
    ),
    "adaptive pool 2-D": lambda: wrap_in_convs(lambda x: x + F.adaptive_max_pool2d(x, (4, 1))),
    "adaptive pool 3-D": lambda: wrap_in_convs(
        lambda x: x + F.adaptive_avg_pool3d(x[..., None], (1, 4, 1))[..., 0]
    ),
    "fold": lambda: wrap_in_convs(lambda x: F.fold(F.unfold(x, 2), (4, 4), 2)),
    "einsum before batch norm": lambda: FunctionalModule(
        lambda m, x: m.b(m.norm(torch.einsum("bchw,co->bohw", x, m.w))),
        w=create_weight(WIDTH, 12),
        norm=nn.BatchNorm2d(12),
        b=create_conv(12),
    ),
}


def create_unrolled(cell):
    def unroll(m, x):
        state, outputs = None, []
        for step in x.unbind(1):
            state = m.cell(step, state)
            outputs.append(state[0] if cell is nn.LSTMCell else state)
        return torch.stack(outputs, 1)

    return wrap_in_linears(unroll, cell=cell(WIDTH, WIDTH))


def create_product(function, *weight_shapes):
    """Compute `function(x, *weights)` between two linear layers."""
    weights = nn.ParameterList(create_weight(*shape) for shape in weight_shapes)
    return wrap_in_linears(lambda m, x: function(x, *m.weights), weights=weights)


def mix_heads(x, split, merge):
    return torch.einsum("bthe,heo->bto", torch.einsum("btd,dhe->bthe", x, split).tanh(), merge)


def standardize(x):
    variance, mean = torch.var_mean(x, -1, correction=0.5, keepdim=True)
    return (x - mean) / (variance + 1).sqrt()


SQUARE = (WIDTH, WIDTH)
TOKEN_VARIANTS = {
    "gru cell": lambda: create_unrolled(nn.GRUCell),
    "lstm cell": lambda: create_unrolled(nn.LSTMCell),
    "rnn cell": lambda: create_unrolled(nn.RNNCell),
    "cell whose input is its state": lambda: wrap_in_linears(
        lambda m, x: m.cell(state := x[:, 0], state)[:, None] + x, cell=nn.GRUCell(*SQUARE)
    ),
    "lstm projection": lambda: wrap_in_linears(
        lambda m, x: m.lstm(x)[0],
        lstm=nn.LSTM(WIDTH, 24, 2, batch_first=True, bidirectional=True, proj_size=WIDTH // 2),
    ),
    "einsum, implicit output": lambda: create_product(
        lambda x, w: torch.einsum("...i,io", x, w), SQUARE
    ),
    "einsum, two summed labels": lambda: create_product(mix_heads, (WIDTH, 4, 3), (4, 3, WIDTH)),
    "einsum, three operands": lambda: create_product(
        lambda x, u, v: torch.einsum("bti,ir,ro->bto", x, u, v), (WIDTH, 8), (8, WIDTH)
    ),
    "tensordot": lambda: create_product(lambda x, w: torch.tensordot(x, w, ([2], [1])), SQUARE),
    "inner": lambda: create_product(torch.inner, SQUARE),
    "batched weight": lambda: create_product(
        lambda x, w: x.transpose(0, 1).bmm(w).transpose(0, 1), (6, *SQUARE)
    ),
    "expanded weight": lambda: create_product(
        lambda x, w: x.bmm(w.expand(x.shape[0], -1, -1)), SQUARE
    ),
    "vector weight": lambda: create_product(lambda x, w: x * (x @ w)[..., None], (WIDTH,)),
    "bilinear": lambda: wrap_in_linears(
        lambda m, x: m.product(x, m.c(x)), c=create_linear(WIDTH, 8), product=nn.Bilinear(16, 8, 16)
    ),
    "fractional correction": lambda: wrap_in_linears(
        lambda _, x: x / x.std(-1, correction=1.5, keepdim=True)
    ),
    "variance and mean": lambda: wrap_in_linears(lambda _, x: standardize(x)),
    "norm": lambda: wrap_in_linears(lambda _, x: x / torch.linalg.norm(x, dim=-1, keepdim=True)),
}
VARIANTS = [*IMAGE_VARIANTS, *TOKEN_VARIANTS]


def assemble_single_block_model(name):
    """Return a model around the block `name`, an example batch, and the block's module name."""
    if name in IMAGE | IMAGE_VARIANTS:
        return *assemble_model(image=[name]), "1"
    return *assemble_model(tokens=[name]), "2"


def assemble_model(image=(), tokens=()):
    """Return a classifier of 3×4×4 images with the named blocks, and an example batch."""
    to_tokens = FunctionalModule(
        lambda m, x: m.a(x.reshape(-1, 256)).view(-1, 6, WIDTH), a=create_linear(256, 96)
    )
    model = nn.Sequential(
        create_conv(3),
        *((IMAGE | IMAGE_VARIANTS)[name]() for name in image),
        to_tokens,
        *((TOKENS | TOKEN_VARIANTS)[name]() for name in tokens),
        nn.Flatten(),
        create_linear(96, 5),
    )
    return model, torch.randn(2, 3, 4, 4)
