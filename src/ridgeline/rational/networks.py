"""scikit-rf Networks in and out."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ridgeline.core.errors import InputError

if TYPE_CHECKING:
    import skrf


class Reference(NamedTuple):
    """The ports' reference impedances (B, F, P) at the fitted frequencies, and their waves."""

    impedances: np.ndarray
    definition: str

    def at(self, member: int, fitted: np.ndarray, hz: np.ndarray) -> np.ndarray:
        """(F, P) at other frequencies; beyond the band each keeps its last value."""
        order = fitted.argsort()
        columns = self.impedances[member, order].T
        return np.stack([np.interp(hz, fitted[order], column) for column in columns], 1)


def is_network(given: object) -> bool:
    skrf = sys.modules.get("skrf")  # whoever has a Network has imported it
    if skrf is None:
        return False
    given = getattr(given, "ntwk_set", given)
    first = given[0] if isinstance(given, list | tuple) and len(given) else given
    return isinstance(first, skrf.Network)


def from_networks(
    given: "skrf.Network | skrf.NetworkSet | Sequence[skrf.Network]",
) -> tuple[np.ndarray, np.ndarray, Reference]:
    """The frequencies and S-parameters of one Network, or of several as a batch."""
    networks: list[skrf.Network] = [given] if hasattr(given, "nports") else list(given)
    first = networks[0]
    for k, other in enumerate(networks):
        require_propagating_ports(other)
        is_compatible = other.s.shape == first.s.shape and np.allclose(other.f, first.f, 1e-12, 0)
        if not is_compatible or other.s_def != first.s_def:
            raise InputError(
                f"Network {other.name or k} has other frequencies, ports or waves than the first. "
                "Fit it on its own."
            )
    s = networks[0].s if first is given else np.stack([each.s for each in networks])
    return first.f, s, Reference(np.stack([each.z0 for each in networks]), first.s_def)


def to_network(
    hz: np.ndarray, s: np.ndarray, impedances: np.ndarray, definition: str
) -> "skrf.Network":
    import skrf

    if len(hz) == 0 or (np.diff(hz) <= 0).any():
        raise InputError("A Network needs frequencies that rise.")
    frequency = skrf.Frequency.from_f(hz, unit="hz")
    return skrf.Network(frequency=frequency, s=s, z0=impedances, s_def=definition)


def require_propagating_ports(network: "skrf.Network") -> None:
    """Raise `InputError` if a port is below cutoff, where its waves carry no power."""
    is_evanescent = network.z0.real <= 1e-3 * abs(network.z0)
    if is_evanescent.any():
        port = int(is_evanescent.any(0).argmax())
        hz = network.f[is_evanescent[:, port]]
        raise InputError(
            f"Port {port + 1} of {network.name or 'the Network'} is below cutoff from {hz.min():g} "
            f"to {hz.max():g} Hz: its reference impedance has no real part. Keep only frequencies "
            "above cutoff, or export the data renormalised to a resistance."
        )


def common_reference(
    networks: "skrf.NetworkSet | Sequence[skrf.Network]", z0: ArrayLike | None = None
) -> tuple[list["skrf.Network"], np.ndarray]:
    """The Networks at one fixed resistance for each port: `z0`, or else their usual one."""
    counts = [network.nports for network in networks]
    port_count = max(counts, key=counts.count)
    for k, network in enumerate(networks):
        require_propagating_ports(network)
        if network.nports != port_count:
            raise InputError(
                f"{network.name or k} has {network.nports} ports, and the other runs {port_count}."
            )
    if z0 is None:
        z0 = np.median([np.median(abs(network.z0), 0) for network in networks], 0)
    renormalized = [each if np.allclose(each.z0, z0, 1e-9, 0) else each.copy() for each in networks]
    for network, original in zip(renormalized, networks, strict=True):
        if network is not original:
            network.renormalize(np.broadcast_to(z0, network.z0.shape).copy())
    return renormalized, np.broadcast_to(z0, port_count).copy()
