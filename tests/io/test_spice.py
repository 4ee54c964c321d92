import re
import shutil
import subprocess
import warnings

import numpy as np
import pytest
import skrf

import ridgeline as rl

HZ = np.linspace(1e9, 10e9, 91)


@pytest.fixture
def ngspice(tmp_path):
    """The S-parameters of a fit's netlist, from one driven copy for each port."""
    if not shutil.which("ngspice"):
        pytest.skip("ngspice is not installed")

    def sweep(fit, resistances, hz, **options):
        with warnings.catch_warnings(action="ignore", category=rl.PassivityWarning):
            rl.write_spice(fit, tmp_path / "part.cir", **options)
        lines, ports = ["bench", ".include part.cir"], range(len(resistances))
        for j in ports:
            lines.append(f"X{j} {' '.join(f'n{i}_{j}' for i in ports)} part")
            lines.append(f"V{j} drive{j} 0 DC 0 AC {2 * resistances[j] ** 0.5}")
            lines += [
                f"R{i}_{j} n{i}_{j} {f'drive{j}' if i == j else 0} {resistances[i]}" for i in ports
            ]
        nodes = " ".join(f"v(n{i}_{j})" for i in ports for j in ports)
        lines += [
            ".control",
            "set numdgt=15",
            "set wr_singlescale",
            f"ac lin {len(hz)} {hz[0]} {hz[-1]}",
        ]
        lines += [f"wrdata out.txt {nodes}", "quit", ".endc", ".end"]
        (tmp_path / "bench.cir").write_text("\n".join(lines))
        subprocess.run(
            ["ngspice", "-b", "bench.cir"], cwd=tmp_path, check=True, capture_output=True
        )
        volts = np.loadtxt(tmp_path / "out.txt")[:, 1:].copy().view(complex)
        waves = volts.reshape(len(hz), len(ports), -1) / np.sqrt(resistances)[:, None]
        return waves - np.eye(len(ports))

    return sweep


def awkward_fit(resonant, ports):
    """With real poles, a pure low-pass pair, both terms and delays."""
    s, u = resonant(HZ, entries=(ports, ports))[0][0], 1j * HZ[:, None, None] / 5e9
    s = s + 0.2 / (1 + u) + 0.01 * u + 0.1 / (1 + 0.2 * u + u**2)
    delays = 1e-10 * np.arange(ports)
    turn = np.exp(-2j * np.pi * HZ[:, None, None] * (delays[:, None] + delays))
    return rl.vector_fit(HZ, s * turn, 9, proportional=True, delay=delays)


@pytest.mark.parametrize("ports", [1, 2, 5])
def test_ngspice_reproduces_the_fit(resonant, ngspice, ports):
    fit, resistances = awkward_fit(resonant, ports), 25.0 * np.arange(1, ports + 1)
    assert np.abs(ngspice(fit, resistances, HZ, z0=resistances) - fit.evaluate(HZ)).max() < 1e-9


@pytest.mark.parametrize(
    ("name", "order"),
    [
        ("ring slot.s2p", 7),
        ("Agilent_E5071B.s4p", 57),
        ("cst_example_4ports.s4p", 15),
        ("190ghz_tx_measured.S2P", 21),
    ],
)
def test_ngspice_reproduces_fits_of_real_files(real_data, ngspice, name, order):
    network = rl.read_touchstone(real_data / "touchstone" / name)
    fit, hz = rl.vector_fit(network, order=order), np.linspace(network.f[1], network.f[-1], 50)
    assert np.abs(ngspice(fit, network.z0[0].real, hz) - fit.evaluate(hz)).max() < 1e-6


def test_circuit_elements_reproduce_the_response(resonant):
    fit = awkward_fit(resonant, 2)
    np.testing.assert_allclose(fit.circuit().response(HZ), fit.evaluate(HZ), atol=1e-9)


def test_known_circuit_elements_are_recovered():
    s = 2j * np.pi * HZ
    admittance = 1 / (3 + s * 2e-9 + 1 / (s * 5e-13 + 1 / 800)) + 1 / (20 + s * 1e-9) + 1 / 70
    elements = rl.vector_fit(HZ, admittance).circuit().elements[["R", "L", "C", "R_parallel"]]
    expected = [[70, 0, np.nan, np.nan], [20, 1e-9, np.nan, np.nan], [3, 2e-9, 5e-13, 800]]
    np.testing.assert_allclose(elements, expected, rtol=1e-5)


@pytest.mark.parametrize("excess", [-0.1, 3e-7, 0.5])
def test_non_passive_netlist_reports_its_violation(tmp_path, excess, recwarn):
    fit = rl.vector_fit(HZ, (1 + excess) / (1 + 5j * (HZ / 5e9 - 5e9 / HZ)), 2, constant=False)
    header = rl.write_spice(fit, tmp_path / "a.cir").read_text().partition(".SUBCKT")[0]
    texts = [str(warning.message) for warning in recwarn if warning.category is rl.PassivityWarning]
    assert ("Not passive" in header, len(texts)) == (excess > 0, excess > 0)
    for text in [*texts, header] if texts else []:
        assert float(re.search(r"1 \+ ([-.\de]+)", text)[1]) == pytest.approx(excess, rel=0.02)


@pytest.mark.filterwarnings("ignore::ridgeline.PassivityWarning")
def test_subcircuit_name_is_sanitized(resonant, tmp_path):
    file = rl.write_spice(awkward_fit(resonant, 1), tmp_path / "a.cir", name="1 x\n.control é")
    assert ".SUBCKT fit_1_x_control p1\n" in file.read_text() and ".control" not in file.read_text()


def test_varying_reference_impedance_raises_input_error(resonant, tmp_path):
    network = skrf.Network(f=HZ, f_unit="hz", s=resonant(HZ)[0][0], z0=np.linspace(40, 60, 91))
    with pytest.raises(rl.InputError, match="renormalize"):
        rl.write_spice(rl.vector_fit(network, order=6), tmp_path / "a.cir")
