# The public names. `__init__.py` reads this file, and imports each on first use.
from .analysis.adapters import wrap_model as wrap_model
from .analysis.design import design as design
from .analysis.inputs import Inputs as Inputs
from .analysis.optimization import Optimum as Optimum
from .analysis.optimization import optimize as optimize
from .analysis.propagated import Propagation as Propagation
from .analysis.propagation import propagate as propagate
from .analysis.sensitivity import Sensitivity as Sensitivity
from .analysis.sensitivity import sensitivity as sensitivity
from .analysis.specification import Specification as Specification
from .analysis.specification import Yield as Yield
from .analysis.specification import estimate_yield as estimate_yield
from .analysis.splits import Validation as Validation
from .analysis.suggestion import suggest as suggest
from .analysis.validation import validate as validate
from .calibration.calibrate import calibrate as calibrate
from .calibration.pyro_models import CalibrationProblem as CalibrationProblem
from .calibration.result import Calibration as Calibration
from .core.errors import FitError as FitError
from .core.errors import InputError as InputError
from .core.errors import ModelFileError as ModelFileError
from .core.errors import OutlierWarning as OutlierWarning
from .core.errors import PassivityWarning as PassivityWarning
from .core.errors import SimulationError as SimulationError
from .core.prediction import Prediction as Prediction
from .core.protocol import Model as Model
from .core.protocol import Surrogate as Surrogate
from .estimators.active_subspace import ActiveSubspace as ActiveSubspace
from .estimators.baselines import ARDGP as ARDGP
from .estimators.baselines import LinearModel as LinearModel
from .estimators.bayesian import BayesianSubspaceGP as BayesianSubspaceGP
from .estimators.deep_kernel import DeepKernelGP as DeepKernelGP
from .estimators.functional.base import FunctionalSurrogate as FunctionalSurrogate
from .estimators.functional.classical import (
    FunctionalLinearModel as FunctionalLinearModel,
)
from .estimators.functional.classical import (
    QuasiPhysicalSurrogate as QuasiPhysicalSurrogate,
)
from .estimators.functional.classical import SpatialTemporalGP as SpatialTemporalGP
from .estimators.functional.defaults import CurveSurrogate as CurveSurrogate
from .estimators.functional.defaults import ResonanceSurrogate as ResonanceSurrogate
from .estimators.functional.defaults import TwoStageSurrogate as TwoStageSurrogate
from .estimators.maximum_likelihood import MaximumLikelihoodGP as MaximumLikelihoodGP
from .estimators.subspace import SubspaceGP as SubspaceGP
from .inference.marginal_likelihood import (
    log_marginal_likelihood as log_marginal_likelihood,
)
from .io.spice import write_spice as write_spice
from .io.sweeps import Sweep as Sweep
from .io.sweeps import read_sweep as read_sweep
from .io.touchstone import read_touchstone as read_touchstone
from .kernels.projected import ProjectedKernel as ProjectedKernel
from .rational.circuit import Circuit as Circuit
from .rational.fit import Enforcement as Enforcement
from .rational.fit import RationalFit as RationalFit
from .rational.layer import VectorFit as VectorFit
from .rational.layer import vector_fit as vector_fit
from .rational.passivity import Passivity as Passivity
from .representations.bands import SpectrumPrediction as SpectrumPrediction
from .serialization.loading import load as load
from .simulators.curved import Curved as Curved
from .simulators.elliptic import EllipticPDE as EllipticPDE
from .simulators.granular import GranularChain as GranularChain
from .simulators.metamaterial import MetamaterialCell as MetamaterialCell
from .simulators.metamaterial import effective_permittivity as effective_permittivity
from .simulators.quadratic import Quadratic as Quadratic
from .simulators.running import simulate as simulate

__version__: str
from .core.progress import Progress as Progress
