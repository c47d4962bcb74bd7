"""Seeded random inputs for the attention kernel, with the result that the plainest formula gives."""

import random
from typing import NamedTuple

import torch

from minirl.engine.paged_attention import SpanAttention
from minirl.engine.paged_cache import CachedRow, LayerKind, PagedCache, Segment, next_places
from minirl.models.attention import AttentionOptions


class Case(NamedTuple):
    heads: int
    key_heads: int
    k_dim: int
    v_dim: int
    dtype: torch.dtype
    options: AttentionOptions
    groups: list[tuple[int, list[int]]]  # a shared prompt's length, which may be 0, and its rows' own lengths
    padding: int = 0

    @classmethod
    def random(cls, seed):
        draw = random.Random(seed)
        key_heads, k_dim = draw.choice([1, 2]), draw.choice([8, 24, 64])
        heads = key_heads * draw.choice([1, 3, 4, 20])
        dtype = [torch.float32, torch.bfloat16, torch.float16][seed % 3]
        sinks = torch.linspace(-2, 6, heads).to("cuda", dtype) if draw.random() < 0.4 else None
        window, softcap = draw.choice([None, None, 1, 7, 40, 150]), draw.choice([None, 1.5])
        options = AttentionOptions(draw.choice([None, 0.3]), window, softcap, sinks)
        groups = [(0, [draw.randint(1, 300)])]
        groups += [(draw.randint(1, 200), draw.choices([0, 1, 15, 16, 70], k=draw.randint(1, 4))) for _ in range(2)]
        return cls(heads, key_heads, k_dim, draw.choice([k_dim, 16]), dtype, options, groups, draw.randint(0, 2))


class Step:
    """A cache of one layer, in which all that no row holds is NaN, and the rows of a case in a random order."""

    def __init__(self, case, seed=0):
        self.case, self.random = case, torch.Generator().manual_seed(seed)
        self.cache = cache = PagedCache(torch.device("cuda"))
        self.rows = []
        for prompt, lengths in case.groups:
            shared = Segment(cache.shared, length=prompt, users=len(lengths)) if prompt else None
            self.rows += [CachedRow(Segment(cache.own, prompt, length), shared) for length in lengths]
        random.Random(seed).shuffle(self.rows)
        segments = list(dict.fromkeys(segment for row in self.rows for segment in row if segment))
        cache.reserve(segments, [2] * len(segments))
        kind = LayerKind(case.heads, case.key_heads, max(case.k_dim, case.v_dim), case.options.window, case.dtype)
        cache.add_layer(kind, *(x.cuda() for x in self.keys_and_values(1)))
        for pool in cache.own, cache.shared:
            for x in pool.layers[0]:
                x.fill_(torch.nan)
        held = {segment: self.keys_and_values(segment.length) for segment in segments}
        for segment, both in held.items():
            blocks, offsets = torch.tensor(segment.places(0, segment.length)).cuda()
            for place, x in zip(segment.pool.layers[0], both, strict=True):
                place[blocks, :, offsets] = x[0].transpose(0, 1).cuda()
        self.pasts = [[held[segment] for segment in row[::-1] if segment] for row in self.rows]
        self.layout = SpanAttention(cache, len(self.rows) + case.padding)
        self.layout.load(cache, self.rows, 2)
        self.places = iter(torch.tensor(next_places(self.rows, 2)))

    def normal(self, heads, length, dim):
        return torch.randn(1, heads, length, dim, generator=self.random).to(self.case.dtype)

    def keys_and_values(self, length):
        return [self.normal(self.case.key_heads, length, dim) for dim in (self.case.k_dim, self.case.v_dim)]

    def take(self):
        """Feeds each row a token. Gives the kernel's result and the formula's, [rows, heads, D]."""
        case, rows = self.case, len(self.rows)
        q, (k, v) = self.normal(case.heads, self.layout.size, case.k_dim), self.keys_and_values(self.layout.size)
        self.layout.current[:, :rows] = next(self.places).cuda()
        self.layout.begin()
        ours = self.layout.attend(q.cuda(), k.cuda(), v.cuda(), case.options)[0].cpu()
        assert ours.isfinite().all()
        expected = []
        for row, past in enumerate(self.pasts):
            past.append([x[:, :, row, None] for x in (k, v)])
            keys, values = (torch.cat(pieces, 2)[0].double() for pieces in zip(*past, strict=True))
            expected.append(attention(q[0, :, row].double(), keys, values, case.options))
        return ours[:rows].double(), torch.stack(expected)


def attention(queries, keys, values, options):
    """One row's, a head at a time."""
    outputs = []
    for head, query in enumerate(queries):
        own = head * len(keys) // len(queries), slice(-(options.window or keys.shape[1]), None)
        scores = keys[own] @ query * (options.scale or len(query) ** -0.5)
        if options.softcap:
            scores = options.softcap * torch.tanh(scores / options.softcap)
        sink = 0 if options.sinks is None else options.sinks.cpu().double()[head].exp()
        outputs.append(scores.exp() @ values[own] / (scores.exp().sum() + sink))
    return torch.stack(outputs)
