"""Balanced truncation within the band: from common poles to the fewest states.

A pole that P ports share is P states. A resonator is one, so its residue has rank one.
"""

import torch
from torch import Tensor

from ridgeline.core.arrays import get_tensor_options
from ridgeline.rational.model import Rational


class Balanced:
    """`strengths` (B, n·P) are the states' Hankel singular values, over the frequencies `omega`."""

    def __init__(self, modes: Rational, omega: Tensor) -> None:
        self._modes, self._omega = modes, omega
        fractions, ports = modes.fractions(omega), modes.constant.shape[1]
        # What is constant over the band is left to the direct terms.
        root = (
            torch.linalg.qr(fractions - fractions.mean(1, keepdim=True), mode="r").R
            / len(omega) ** 0.5
        )
        self._seen, self._driven = (
            torch.einsum("bfk,bkij->bfikj", root, ends).flatten(3).flatten(1, 2)
            for ends in (
                modes.residues,
                torch.eye(ports, **get_tensor_options(root)).expand_as(modes.residues),
            )
        )
        self._left, self.strengths, self._right = torch.linalg.svd(self._seen @ self._driven.mT)

    def truncated(self, order: int) -> Rational:
        modes, omega, ports = self._modes, self._omega, self._modes.constant.shape[1]
        scale = self.strengths[:, None, :order].clamp_min(1e-100).rsqrt()
        into = (self._left[..., :order] * scale).mH @ self._seen
        out_of = self._driven.mT @ (self._right.mH[..., :order] * scale)
        a = (into * modes.poles.repeat_interleave(ports, 1)[:, None]) @ out_of
        poles, vectors = (part.to(a.device) for part in torch.linalg.eig(a.cpu()))
        inputs = torch.linalg.solve_ex(vectors, into.unflatten(2, (-1, ports)).sum(2)).result
        outputs = modes.residues.transpose(1, 2).flatten(2) @ out_of @ vectors
        poles = torch.complex(-poles.real.abs().clamp_min(1e-9), poles.imag)
        fewer = modes._replace(poles=poles, residues=outputs.mT[..., None] * inputs[:, :, None])
        lost = (modes.undelayed(omega) - fewer.undelayed(omega)).flatten(2)
        line = torch.linalg.pinv(torch.stack([1 + 0j * omega, 1j * omega], 1)) @ lost
        constant, slope = line.unflatten(2, (ports, ports)).unbind(1)
        return fewer._replace(
            constant=modes.constant + constant, proportional=modes.proportional + slope
        )
