"""Collectives beside their torch references. Every rank draws all ranks' inputs, so a reference needs no exchange."""

import torch

from braid.comm.group import Partial
from braid.ops import dense, paged, streams
from braid.ops.tensors import BLOCK, Activation, AttentionState, Norm


class Case:
    def __init__(self, group, device):
        self.group, self.device, self.random = group, device, torch.Generator(device).manual_seed(0)
        self.wrong, self.checksum = torch.zeros(2, dtype=torch.int64, device=device)

    def normal(self, *shape):
        return torch.randn(shape, generator=self.random, dtype=torch.bfloat16, device=self.device)

    def add_to_checksum(self, *results):
        for result in results:
            bits = result.flatten().view(torch.int32)
            self.checksum += (bits * (torch.arange(len(bits), device=self.device) % 8191)).sum()


class Sum(Case):
    """`exact` holds the stream to the bit: a route of ours adds in FP32, in order, and rounds twice."""

    def __init__(self, group, device, ops, rows, parts, width, residual=True, fp8=False, exact=True):
        super().__init__(group, device)
        self.ops, self.fp8, self.exact = ops, fp8, exact
        self.terms, self.norm = self.normal(group.size, rows, parts, width), Norm(self.normal(width), 1e-5)
        self.residual = self.normal(rows, width) if residual else None

    def refill(self):
        for x in (self.terms, self.residual):
            if x is not None:
                x.normal_(generator=self.random)
        self.terms[:, 0, :, :8] = -0.0  # What other libraries take for missing data.

    def run(self):
        update = Partial(self.terms[self.group.rank])
        self.out, self.stream = self.group.add_norm(self.ops, update, self.residual, self.norm, self.fp8)

    def check(self):
        total = sum(sum(terms.float().unbind(1)).bfloat16().float() for terms in self.terms)
        _, want = dense.add_norm(total[:, None], self.residual, self.norm, False)
        slack = 0 if self.exact else 2**-6 * want.abs().max()  # Others round each partial sum.
        self.wrong += (~((self.stream.float() - want).abs() <= slack)).sum()
        normed = dense.add_norm(self.stream[:, None], None, self.norm, False)[0].values.float()
        self.wrong += (~torch.isclose(self.out.values.float(), normed, rtol=2**-7, atol=1e-6)).sum()
        if self.fp8:
            blocks = self.out.values.float().unflatten(1, (-1, BLOCK))
            scales = self.out.scales.T[..., None]
            codes = self.out.codes.float().view(blocks.shape)
            self.wrong += (~torch.isclose(scales, blocks.abs().amax(-1, keepdim=True) / 448, rtol=1e-5)).sum()
            self.wrong += (~torch.isclose(codes, blocks / scales, rtol=2**-4, atol=2**-10)).sum()
        self.add_to_checksum(self.stream, *self.out[: 3 if self.fp8 else 1])


class Poisoned(Sum):
    """The first row of the terms and the residual is all ones, which is what our kernels take for missing data."""

    def refill(self):
        super().refill()
        self.terms.view(torch.int16)[:, 0] = self.residual.view(torch.int16)[0] = -1

    def check(self):
        self.wrong += (~self.stream[0].isnan()).sum()
        whole = self.terms, self.residual
        self.terms, self.residual = self.terms[:, 1:], self.residual[1:]
        self.out, self.stream = Activation(self.out.values[1:]), self.stream[1:]
        super().check()
        self.terms, self.residual = whole


class Streams(Case):
    """A sum that closes into four streams. `exact` is as for `Sum`, and leaves only the result's own rounding."""

    def __init__(self, group, device, ops, rows, parts, width, exact=True):
        super().__init__(group, device)
        self.ops, self.exact = ops, exact
        self.terms, self.streams = self.normal(group.size, rows, parts, width), self.normal(rows, 4, width)
        self.mix = streams.Mix(self.normal(rows, 4).float(), self.normal(rows, 4, 4).float())

    def refill(self):
        for x in (self.terms, self.streams, *self.mix):
            x.normal_(generator=self.random)

    def run(self):
        self.out = self.group.update_streams(self.ops, self.streams, Partial(self.terms[self.group.rank]), self.mix)

    def check(self):
        total = sum(sum(terms.float().unbind(1)).bfloat16().float() for terms in self.terms).bfloat16()
        want = streams.update_streams(self.streams.float(), total[:, None], self.mix)
        slack = 1e-5 if self.exact else 2**-6 * float(want.abs().max())
        self.wrong += (~torch.isclose(self.out.float(), want, rtol=2**-8, atol=slack)).sum()
        self.add_to_checksum(self.out)


class Swap(Case):
    """An exchange of two parts, or a gather of them. They hold every kind of bits, and the second is a ragged view."""

    def __init__(self, group, device, rows, width, gather):
        super().__init__(group, device)
        self.gather = gather
        self.words = torch.zeros(group.size, rows, group.size, width + 4, dtype=torch.int32, device=device)
        self.parts = self.words[..., :width], self.words[..., width + 1 :]

    def refill(self):
        self.words.random_(-(2**31), 2**31, generator=self.random)
        self.words[..., 1] = -1

    def run(self):
        own = [part[self.group.rank] for part in self.parts]
        if self.gather:
            self.received = self.group.all_gather_many(*(x[:, 0] for x in own))
        else:
            self.received = self.group.all_to_all_many(*(x.transpose(0, 1) for x in own))

    def check(self):
        for got, part in zip(self.received, self.parts, strict=True):
            want = part[:, :, 0 if self.gather else self.group.rank]
            assert got.shape == want.shape and got.is_contiguous()
            self.wrong += (got != want).sum()


class Heads(Case):
    """DCP's two exchanges. Some splits have no keys and hold NaN, and the first row has no keys on any rank."""

    def __init__(self, group, device, ops, rows, parts, splits, heads, dim, fp8=False):
        super().__init__(group, device)
        self.ops, self.fp8, size = ops, fp8, group.size
        self.terms = self.normal(size, rows, parts, heads * dim + 8)[..., 8:]
        self.out = self.normal(size, rows, splits, size * heads, dim)
        self.lse = torch.zeros(self.out.shape[:-1], device=device)

    def refill(self):
        for x in (self.terms, self.out, self.lse):
            x.normal_(generator=self.random)
        self.lse.mul_(3).masked_fill_(self.lse < -2, -torch.inf)[:, 0] = -torch.inf
        self.out.view(torch.int16).masked_fill_(self.lse.isinf()[..., None], -1)

    def run(self):
        group, rank = self.group, self.group.rank
        self.gathered = group.gather_heads(self.ops, self.terms[rank], torch.bfloat16)
        attended = AttentionState(self.out[rank], self.lse[rank])
        self.merged, self.merged_lse = group.reduce_heads(self.ops, attended, torch.bfloat16, self.fp8)

    def check(self):
        sums = [sum(terms.float().unbind(1)).bfloat16() for terms in self.terms]
        self.wrong += (self.gathered != torch.cat(sums, 1)).sum()
        own = (x.transpose(0, 1).flatten(1, 2).chunk(self.group.size, 2)[self.group.rank] for x in (self.out, self.lse))
        want = paged.merge(AttentionState(*own))
        values = self.merged.values.float()
        self.wrong += (~torch.isclose(values, want.out.flatten(1), rtol=2**-7, atol=2**-6)).sum()  # Rounded twice.
        self.wrong += (self.merged_lse.isfinite() != want.lse[:, 0].isfinite()).sum()
        if self.fp8:
            decoded = self.merged.codes.float() * self.merged.scales.T.repeat_interleave(BLOCK, 1)
            self.wrong += (~torch.isclose(decoded, values, rtol=2**-4, atol=2**-12)).sum()


def verdicts(world, cases):
    """For each case, its wrong values on all ranks, and how many different results the ranks hold."""
    ranks = world.poll([(int(case.wrong), int(case.checksum)) for case in cases])
    return [(sum(wrong for wrong, _ in each), len({bits for _, bits in each})) for each in zip(*ranks, strict=True)]
