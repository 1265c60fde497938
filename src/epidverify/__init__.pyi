from epidverify.api.verify import VerifyOptions as VerifyOptions
from epidverify.core.criteria import GammaCriteria as GammaCriteria
from epidverify.core.criteria import Verdict as Verdict
from epidverify.core.errors import ComparisonError as ComparisonError
from epidverify.core.errors import EpidVerifyError as EpidVerifyError
from epidverify.core.errors import InputError as InputError
from epidverify.core.errors import MachineError as MachineError
from epidverify.core.grid import Grid as Grid
from epidverify.core.planes import Dose as Dose
from epidverify.core.quality import BeamQuality as BeamQuality
from epidverify.formats.doses.geometry import Cut as Cut
from epidverify.formats.options import ReadOptions as ReadOptions
from epidverify.library.doses import convert_image as convert_image
from epidverify.library.doses import measure_fluence as measure_fluence
from epidverify.library.doses import predict_dose as predict_dose
from epidverify.library.gamma import GammaIndex as GammaIndex
from epidverify.library.gamma import gamma_index as gamma_index
from epidverify.library.plotting import plot as plot
from epidverify.library.reading import load_machine as load_machine
from epidverify.library.reading import read_dose as read_dose
from epidverify.library.reading import read_image as read_image
from epidverify.library.reading import read_plan as read_plan
from epidverify.library.verification import Verification as Verification
from epidverify.library.verification import verify_plan as verify_plan
from epidverify.verify.reference import ReferenceOptions as ReferenceOptions

__version__: str
