"""Functions of one or two variables that no linear map of the inputs gives."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from ridgeline.core.errors import InputError, format_items, validate_integer
from ridgeline.core.randomness import create_generator, sample_standard_normal
from ridgeline.numerics.manifolds import orthonormalise
from ridgeline.simulators.base import Simulator


def _evaluate_radius(x: Tensor) -> Tensor:
    return (x[:, :8].square().sum(1) / 3).sin()


def _evaluate_terms(x: Tensor) -> Tensor:
    total = x[:, :3].sin().sum(1) + (1.5 * x[:, 3:5]).cos().sum(1) + x[:, 5:8].square().sum(1) / 3
    return total.sin() + 0.2 * total


FORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "radius": _evaluate_radius,
    "terms": _evaluate_terms,
    "product": lambda x: (1 + 0.5 * (1.5 * x[:, :6]).sin()).prod(1),
    "rotated": lambda x: (x[:, :8].square().sum(1) / 5).sin(),
    "two_radii": lambda x: x[:, :4].norm(dim=1) * (x[:, 4:8].square().sum(1) / 4).cos(),
    "valley": lambda x: (x[:, :3].sum(1) - x[:, 3:8].square().sum(1) / 2 + 2).tanh(),
}


@dataclass(frozen=True)
class Curved(Simulator):
    """A function of standard normal inputs `(n, input_dim)` with non-linear active variables.

    Args:
        form: "radius", "terms", "product", "rotated", "two_radii" or "valley".
        input_dim: The number of inputs, at least 8.
        seed: The seed of the axes of the "rotated" form.
    """

    form: str = "radius"
    input_dim: int = 20
    seed: int = 0

    def __post_init__(self) -> None:
        validate_integer(self.input_dim, "input_dim", minimum=8)
        if self.form not in FORMS:
            raise InputError(f"form is {self.form!r}; it must be one of {format_items(FORMS)}.")

    @property
    def input_names(self) -> list[str]:
        """The names `x0`, `x1`, … of the inputs."""
        return [f"x{k}" for k in range(self.input_dim)]

    def _outputs(self, x: Tensor) -> Tensor:
        if self.form == "rotated":
            x = (
                x
                @ orthonormalise(
                    sample_standard_normal(create_generator(self.seed), x, self.input_dim, 8)
                )[0]
            )
        return FORMS[self.form](x)
