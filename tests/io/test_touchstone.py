import pickle

import numpy as np
import pytest
import skrf

import ridgeline as rl
from ridgeline.io.touchstone import write_touchstone

V2 = "[Version] 2.0\n# GHz S RI R 50\n[Number of Ports] 2\n[Two-Port Data Order] 21_12\n"


@pytest.fixture
def read(tmp_path):
    def read(text, name="part.s1p", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return rl.read_touchstone(tmp_path / name)

    return read


@pytest.mark.parametrize(
    "text",
    [
        "# GHz S RI R 50\n1 0.5 0\n2 0 0.5\n",
        "\ufeff! 5 µm\r\n#mhz s ma r 50\r\n\r\n1000\t.5 0 ! one\r\n2E3 0.5 90\r\n",
        "Measured on Monday\n# RI Hz\n1.0D9 5.0d-1 0\n2e9 0 0.5",
        "# GHz S DB R 50,0\n1,0 -6,020599913 0\n2,0 -6,020599913 90\n",
        "# GHz S RI R 50\n1.0, 0.5, 0.0\n2.0, 0.0, 0.5\n",
        "# GHz Z RI R 50\n1 3 0\n2 0.6 0.8\n",
        "# GHz Y RI R 50\n1 0.3333333333 0\n2 0.6 -0.8\n",
    ],
)
def test_spellings_give_the_same_network(read, text):
    network = read(text, "é 1.S1P")
    np.testing.assert_allclose(network.s[:, 0, 0], [0.5, 0.5j], atol=1e-9)
    assert list(network.f) == [1e9, 2e9] and (network.z0 == 50).all()


def test_triangular_two_port_matrix_is_completed(read):
    network = read(V2 + "[Matrix Format] Upper\n[Network Data]\n1 1 0 2 0 3 0\n[End]", "a.ts")
    np.testing.assert_array_equal(network.s[0], [[1, 2], [2, 3]])


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        ("", "a.s1p", "not a Touchstone file"),
        ("! nothing\n# GHz S RI R 50\n", "a.s2p", "no frequency response"),
        ("# GHz S RI R 50\n1 0 0\n2 0", "a.s1p", "cut short"),
        ("# GHz S RI R 50\n1 0 0\n2 0 0", "a.s2p", "another port count"),
        ("# GHz S RI R 50\n1 0 0\n2 0 0\n3 0 0", "a.s2p", "one port, not 2"),
        ("# GHz S RI R 50\n1 0 x", "a.s1p", "'x'"),
        ("# THz S RI R 50\n1 0 0", "a.s1p", "'thz'"),
        ("# GHz S RI R 50\n" + "".join(f"{f}{' 0' * 8}\n" for f in (1, 3, 2)), "a.s2p", "Sort"),
        (V2 + "[Number of Frequencies] 2\n[Network Data]\n1" + " 0" * 8, "a.ts", "1 of its 2"),
    ],
)
def test_malformed_file_error_names_file_and_cause(read, text, name, message):
    with pytest.raises(rl.InputError, match=f"{name}.*{message}"):
        read(text, name)


def test_pickle_is_not_deserialized(tmp_path):
    (tmp_path / "a.s1p").write_bytes(pickle.dumps(skrf.Network(f=[1, 2], f_unit="hz", s=[0, 1])))
    with pytest.raises(rl.InputError):
        rl.read_touchstone(tmp_path / "a.s1p")


@pytest.mark.parametrize("z0", [75, [50, 75, 20], [50 + 5j, 75, 20]])
def test_written_file_round_trips_with_impedances(tmp_path, z0):
    s = np.random.default_rng(0).normal(size=(4, 3, 3, 2)).view(complex)[..., 0]
    network = skrf.Network(f=[1, 2, 3, 4], f_unit="hz", s=s, z0=z0)
    np.testing.assert_allclose(
        rl.read_touchstone(write_touchstone(network, tmp_path / "a.b")).z, network.z
    )


def test_every_public_file_reads_as_scikit_rf_reads_it(real_data):
    for file in (real_data / "touchstone").glob("*.[sSt][0-9s]*"):
        ours, theirs = rl.read_touchstone(file), skrf.io.Touchstone(file)
        assert (ours.s == theirs.s).all() and (ours.z0 == theirs.z0).all(), file


@pytest.mark.parametrize(
    "option_line", ["# s S dB R 50", "# S RI R 50 THz", "# GHz MHz S RI", "# V S MA"]
)
def test_unknown_frequency_unit_raises_input_error(read, option_line):
    with pytest.raises(rl.InputError, match="frequency unit"):
        read(f"{option_line}\n1 0 0\n2 0 0\n")


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("kind", "ZYHG")
@pytest.mark.parametrize("reference", [1, 75])
def test_every_parameter_kind_gives_the_same_impedance_matrix(read, kind, reference, version):
    z = np.array([[60 + 10j, 20], [25, 40 - 30j]])
    h = np.array([[np.linalg.det(z), z[0, 1]], [-z[1, 0], 1]]) / z[1, 1]
    matrix, powers = {
        "Z": (z, 1),
        "Y": (np.linalg.inv(z), -1),
        "H": (h, np.diag([1, -1])),
        "G": (np.linalg.inv(h), np.diag([-1, 1])),
    }[kind]
    values = (matrix / float(reference) ** (powers * (version == 1))).T.copy().view(float).ravel()
    option_line = f"# GHz {kind} RI R {reference}\n"
    head = option_line if version == 1 else V2.replace("# GHz S RI R 50\n", option_line)
    network = read(f"{head}1 {' '.join(map(str, values))}\n", "a.s2p")
    np.testing.assert_allclose(network.z[0], z, rtol=1e-9)
    assert (network.z0 == (50 if reference == 1 else reference)).all()


def test_hybrid_parameters_of_a_series_resistor(read):
    network = read("# GHz H RI R 50\n1 1 0 -1 0 1 0 0 0\n", "a.s2p")
    np.testing.assert_allclose(network.s[0], np.array([[1, 2], [2, 1]]) / 3, atol=1e-12)


def test_milliohm_impedance_gets_a_milliohm_reference(read):
    assert read("# MHz Z RI R 1\n1 0.002 0\n2 0.001 0.001\n").z0[0, 0] == 1e-3


def test_information_block_and_prose_comments_are_ignored(read):
    head = "! Port impedance is 50 ohms\n! Gamma 1 2\n" + V2
    block = "[Begin Information]\n# 1 2\n[Anything] 3\n[End Information]\n"
    network = read(
        f"{head}{block}[Network Data]\n1 1 0 2 0 3 0 4 0\n! Port impedance: ok\n[End]", "a.ts"
    )
    assert network.s[0].tolist() == [[1, 3], [2, 4]] and (network.z0 == 50).all()


def test_networks_are_conjugated_only_on_request(two_resonators):
    hz, x = np.linspace(9e9, 11e9, 41), rl.design([(-1, 1)] * 2, 12)
    networks = [skrf.Network(f=hz, f_unit="hz", s=s.conj()) for s in two_resonators(x, hz)]
    assert not rl.vector_fit(networks[0], order=4).conjugated
    assert rl.vector_fit(networks[0], order=4, conjugate=True).conjugated
    for conjugate in (None, True):
        model = rl.TwoStageSurrogate(order=2).fit(x, networks, conjugate=conjugate)
        expected = networks[0].s.conj() if conjugate else networks[0].s
        np.testing.assert_allclose(model.to_networks(x[:1])[0].s, expected, atol=3e-2)
        assert ("conjugate=True" in repr(model.summary)) == (conjugate is None)
