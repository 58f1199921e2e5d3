"""The fields of each component type in a model file, in the order in which Kaldi writes them.

A field is declared as `Name:type_codes`, followed by `=default` if it does not affect inference or
has a standard value. An optional field is in brackets. The type codes are: i integer, r real,
b boolean, v vector, m matrix, l list of integers, p list of pairs, c the nested components of a
Composite, and none for a token that has no value.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

_RATES = "[LearningRateFactor:r] [IsGradient:b] [MaxChange:r] [L2Regularize:r] LearningRate:r=.001"
_AFFINE = "LinearParams:m BiasParams:v"
_ACTIVATION_STATS = """[OderivRms:v] [OderivCount:r] [NumDimsSelfRepaired:r] [NumDimsProcessed:r]
    [SelfRepairLowerThreshold:r] [SelfRepairUpperThreshold:r] [SelfRepairScale:r]"""
_NONLINEAR = f"Dim:i [BlockDim:i] ValueAvg:v= DerivAvg:v= Count:r=0 {_ACTIVATION_STATS}"
_GRU_STATS = """ValueAvg:v= DerivAvg:v= SelfRepairTotal:r=0 Count:r=0 SelfRepairThreshold:r=.2
    SelfRepairScale:r=1e-5 Alpha:r=4"""
_CONSTANT = "Output:v IsUpdatable:b=1 UseNaturalGradient:b=1"
_DIMS = "InputDim:i OutputDim:i"

_LAYOUTS = {
    "Affine": f"{_RATES} {_AFFINE} [OrthonormalConstraint:r]",
    "NaturalGradientAffine": f"""{_RATES} {_AFFINE} RankIn:i=20 RankOut:i=80
        [OrthonormalConstraint:r] UpdatePeriod:i=4 NumSamplesHistory:r=2000 Alpha:r=4
        [MaxChangePerSample:r] [UpdateCount:r] [ActiveScalingCount:r] [MaxChangeScaleStats:r]""",
    "FixedAffine": _AFFINE,
    "Linear": f"""{_RATES} Params:m [OrthonormalConstraint:r] UseNaturalGradient:b=1
        RankInOut:ii=20,80 Alpha:r=4 NumSamplesHistory:r=2000 UpdatePeriod:i=4""",
    "BlockAffine": f"{_RATES} NumBlocks:i {_AFFINE}",
    "RepeatedAffine": f"{_RATES} NumRepeats:i {_AFFINE}",
    "NaturalGradientRepeatedAffine": f"{_RATES} NumRepeats:i {_AFFINE}",
    "Tdnn": f"""{_RATES} TimeOffsets:l {_AFFINE} OrthonormalConstraint:r=0 UseNaturalGradient:b=1
        NumSamplesHistory:r=2000 [AlphaInOut:rr=4,4] [Alpha:r] RankInOut:ii=20,80""",
    **dict.fromkeys(("Sigmoid", "Tanh", "RectifiedLinear", "Softmax", "LogSoftmax"), _NONLINEAR),
    "PerElementScale": f"{_RATES} Params:v",
    "FixedScale": "Scales:v",
    "NaturalGradientPerElementScale": f"""{_RATES} Params:v Rank:i=8 UpdatePeriod:i=10
        NumSamplesHistory:r=2000 Alpha:r=4 [MaxChangePerMinibatch:r]""",
    "PerElementOffset": f"{_RATES} Offsets:v [Dim:i] [UseNaturalGradient:b=1]",
    "FixedBias": "Bias:v",
    "ScaleAndOffset": f"{_RATES} Dim:i Scales:v Offsets:v UseNaturalGradient:b=1 Rank:i=20",
    "BatchNorm": """Dim:i BlockDim:i Epsilon:r=.001 TargetRms:r=1 TestMode:b=0 Count:r=0
        StatsMean:v StatsVar:v""",
    "NoOp": f"Dim:i [BackpropScale:r=1] [ValueAvg:v] [DerivAvg:v] [Count:r] {_ACTIVATION_STATS}",
    "ClipGradient": """Dim:i ClippingThreshold:r=15 NormBasedClipping:b=0
        [SelfRepairClippedProportionThreshold:r=.01] [SelfRepairTarget:r=0] [SelfRepairScale:r=1]
        NumElementsClipped:i=0 NumElementsProcessed:i=0 [NumSelfRepaired:i=0]
        [NumBackpropped:i=0]""",
    "BackpropTruncation": """Dim:i [Scale:r=1] ClippingThreshold:r=30 ZeroingThreshold:r=15
        ZeroingInterval:i=20 RecurrenceInterval:i=1 NumElementsClipped:r=0 NumElementsZeroed:r=0
        NumElementsProcessed:r=0 NumZeroingBoundaries:r=0""",
    "Dropout": "Dim:i DropoutProportion:r [DropoutPerFrame:b=0] [TestMode:b=0]",
    "GeneralDropout": """Dim:i BlockDim:i TimePeriod:i=0 DropoutProportion:r=.5
        [SpecAugmentMaxProportion:r] [SpecAugmentMaxRegions:i] [TestMode:] [Continuous:]""",
    "SpecAugmentTimeMask": "Dim:i ZeroedProportion:r=.25 TimeMaskMaxFrames:i=10 [TestMode:]",
    "Normalize": """[InputDim:i] [Dim:i] [BlockDim:i] [TargetRms:r=1] [AddLogStddev:b=0]
        [ValueAvg:v] [DerivAvg:v] [Count:r]""",
    "Pnorm": _DIMS,
    "SumGroup": "Sizes:l",
    "SumBlock": f"{_DIMS} Scale:r=1",
    "ElementwiseProduct": _DIMS,
    "Permute": "ColumnMap:l",
    "Composite": """[LearningRateFactor:r] [IsGradient:b] LearningRate:r=.001 MaxRowsProcess:i=4096
        NumComponents:c""",
    "Convolution": f"""{_RATES} InputXDim:i InputYDim:i InputZDim:i FiltXDim:i FiltYDim:i
        FiltXStep:i FiltYStep:i InputVectorization:i FilterParams:m BiasParams:v""",
    "Maxpooling": """InputXDim:i InputYDim:i InputZDim:i PoolXSize:i PoolYSize:i PoolZSize:i
        PoolXStep:i PoolYStep:i PoolZStep:i""",
    "LstmNonlinearity": f"""{_RATES} Params:m ValueAvg:m DerivAvg:m SelfRepairConfig:v
        SelfRepairProb:v [UseDropout:b] Count:r=0""",
    "GruNonlinearity": f"""{_RATES} CellDim:i RecurrentDim:i w_h:m {_GRU_STATS} RankInOut:ii=20,80
        UpdatePeriod:i=4""",
    "OutputGruNonlinearity": f"{_RATES} CellDim:i w_h:v {_GRU_STATS} Rank:i=8 UpdatePeriod:i=10",
    "Constant": f"{_RATES} {_CONSTANT}",
    "ConstantFunction": f"{_RATES} InputDim:i {_CONSTANT}",
    "DropoutMask": "OutputDim:i DropoutProportion:r=.5 [TestMode:b=0] [Continuous:]",
    "TimeHeightConvolution": f"""{_RATES} Model:= ConvolutionModel:= NumFiltersIn:i NumFiltersOut:i
        HeightIn:i HeightOut:i HeightSubsampleOut:i=1 Offsets:p RequiredTimeOffsets:l
        /ConvolutionModel:= {_AFFINE} MaxMemoryMb:r=200 UseNaturalGradient:b=1
        NumMinibatchesHistory:r=4 AlphaInOut:rr=4,4 RankInOut:ii=20,80""",
    "RestrictedAttention": """NumHeads:i=1 KeyDim:i ValueDim:i NumLeftInputs:i NumRightInputs:i
        TimeStride:i=1 NumLeftInputsRequired:i NumRightInputsRequired:i OutputContext:b=1 KeyScale:r
        StatsCount:r=0 EntropyStats:v= PosteriorStats:m=""",
    "StatisticsExtraction": "InputDim:i InputPeriod:i=1 OutputPeriod:i=1 IncludeVarinance:b=1",
    "StatisticsPooling": """InputDim:i InputPeriod:i=1 LeftContext:i=0 RightContext:i=0
        NumLogCountFeatures:i=0 OutputStddevs:b=0 VarianceFloor:r=1e-10""",
    "Distribute": _DIMS,
}
COMPONENT_TYPES = tuple(_LAYOUTS)


@dataclass(frozen=True, slots=True)
class Field:
    name: str
    type_codes: str
    is_optional: bool
    default: Any
    """None if the field has no default."""


@cache
def get_fields(component_type: str) -> dict[str, Field]:
    """Returns the fields of `component_type` by name, in file order."""
    fields = {}
    for declaration in _LAYOUTS[component_type].split():
        name, type_and_default = declaration.strip("[]").split(":")
        type_codes, has_default, default_text = type_and_default.partition("=")
        default = _parse_default(type_codes, default_text) if has_default else None
        fields[name] = Field(name, type_codes, declaration.startswith("["), default)
    return fields


def _parse_default(type_codes: str, text: str) -> Any:
    if len(type_codes) == 2:
        return tuple(map(_parse_default, type_codes, text.split(",")))
    match type_codes:
        case "v":
            return np.zeros(0, np.float32)
        case "m":
            return np.zeros((0, 0), np.float32)
        case "i":
            return int(text)
        case "r":
            return float(text)
        case _:
            return text != "0"
