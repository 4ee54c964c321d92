"""First guesses at the ports' delays and the sign convention, from the impulse response."""

import math

import torch
from torch import Tensor

from ridgeline.rational.problem import Problem, as_real

# For each sample: frequencies to round to, and times.
_FREQUENCY_OVERSAMPLING, _TIME_OVERSAMPLING = (4, 16)
# In periods of the band's width. Ringing starts as its pulse is half up, and an echo 1 later.
_LAGS, _SCAN_HALF_WIDTH, _SCAN_POINTS = (-1.0, 0.0, 0.25, 0.5, 0.75, 1.0), 1.2, 41


def detect_conjugate_convention(problem: Problem) -> Tensor:
    """Whether the responses circle anticlockwise (B,), as none that is causal in exp(+jωt) does."""
    values = problem.data - problem.weights * (
        problem.data.sum(-1, keepdim=True) / problem.weights.sum(-1, keepdim=True).clamp_min(1e-300)
    )
    return (values[..., :-1].conj() * values[..., 1:]).imag.sum((1, 2, 3)) > 0


def _compute_period(problem: Problem) -> Tensor:
    return 2 * math.pi / (problem.omega[-1] - problem.omega[0])


def _estimate_arrivals(problem: Problem) -> tuple[Tensor, Tensor]:
    """When each entry's first strong pulse is half up (B, G·K), and its power.

    Frequencies are rounded to a fine grid, so one FFT serves any sweep.
    """
    omega, count = problem.omega, len(problem.omega)
    position = (omega - omega[0]) / (omega[-1] - omega[0])
    window = torch.sin(math.pi * position) * torch.gradient(position)[0]
    values = (problem.data * window).flatten(1, 2)
    grid = values.new_zeros(*values.shape[:2], _TIME_OVERSAMPLING * count)
    grid.index_add_(-1, (position * _FREQUENCY_OVERSAMPLING * (count - 1)).round().long(), values)
    pulses = torch.view_as_real(
        torch.fft.ifft(grid)[
            ..., : _TIME_OVERSAMPLING // _FREQUENCY_OVERSAMPLING * (count - 1) // 2 + 1
        ]
    )
    power = pulses[..., 0] ** 2 + pulses[..., 1] ** 2
    strongest = power.amax(-1)
    peaks = (power[..., :-1] >= power[..., 1:]) & (power[..., :-1] > 0.1 * strongest[..., None])
    first = power.gather(-1, peaks.int().argmax(-1, keepdim=True))
    step = (
        _compute_period(problem)
        * _FREQUENCY_OVERSAMPLING
        * (count - 1)
        / (_TIME_OVERSAMPLING * count)
    )
    return (power >= first / 4).int().argmax(-1) * step, strongest


def delay_guesses(problem: Problem) -> Tensor:
    """(B, guesses, P): from every entry's arrival, and from the reflections' alone."""
    ports, omega = problem.ports, problem.omega
    times, power = problem.blockwise(_estimate_arrivals, _TIME_OVERSAMPLING * problem.data.shape[2])
    power = power / power.amax(-1, keepdim=True).clamp_min(1e-300)
    kinds = [power, power * ((ports > 0).sum(-1) == 1) + 1e-4 * power][: ports.shape[1]]
    weights = torch.stack(kinds, 1)[:, :, None] * ports.mT
    normal = weights @ ports + 1e-9 * torch.eye(
        ports.shape[1], dtype=ports.dtype, device=ports.device
    )
    delays = torch.linalg.solve_ex(normal, weights @ times[:, None, :, None]).result[..., 0]
    lags = omega.new_tensor(_LAGS)[:, None] * _compute_period(problem) / 2
    return (delays[:, :, None] + lags).clamp_min(0).flatten(1, 2)


def longer_delays(problem: Problem) -> Tensor:
    """Additions (guesses, 1) to each port's delay, up to a period in all."""
    steps = torch.arange(1, 13, dtype=problem.omega.dtype, device=problem.omega.device)
    return steps[:, None] / 13 * _compute_period(problem) / 2


def scanned_delays(problem: Problem, theta: Tensor, ridge: Tensor) -> Tensor:
    """Changes (B, guesses, P) to the delays that these poles fit best: together, and port by port.

    The poles hardly depend on the delay, but the loss has a minimum at each turn of the phase.
    """
    padded, ports = problem.padded(theta.shape[-1]), problem.ports
    grid = torch.linspace(
        -_SCAN_HALF_WIDTH, _SCAN_HALF_WIDTH, _SCAN_POINTS, dtype=ports.dtype, device=ports.device
    )
    grid = grid * _compute_period(problem)
    phase_factors = torch.exp(1j * grid[:, None] * padded.omega)

    def compute_losses(part: Problem, theta: Tensor, ridge: Tensor) -> list[Tensor]:
        values = as_real((part.data[:, :, :, None] * phase_factors).flatten(2, 3))
        left = part.project(part.basis(theta)[0], ridge).split(values)[1]
        return [torch.linalg.vector_norm(left, dim=-1).square().view(len(part), -1, len(grid))]

    (loss,) = padded.blockwise(compute_losses, len(grid) * problem.data.shape[2], theta, ridge)
    common_shift = grid[loss.sum(1).argmin(-1), None].expand(-1, ports.shape[1])
    port_shifts = grid[loss[:, ports.argmax(0)].argmin(-1)]
    return torch.stack([common_shift, port_shifts], 1)[:, : ports.shape[1]] / 2
