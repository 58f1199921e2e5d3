"""Feature extraction without a model directory."""

from nnet3c.features.frame_stream import FrameStream
from nnet3c.features.mfcc import MelTransform
from nnet3c.features.options import FeatureOptions
from nnet3c.formats.model_directory import FeatureFiles


def read_options(feature_type, config, add_pitch=False, dither=None):
    return FeatureOptions(FeatureFiles(feature_type, config, add_pitch, None, None, None), dither)


def create_options(directory, feature_type, config_text):
    (config := directory / f"{feature_type}.conf").write_text("\n".join(config_text.split()))
    return read_options(feature_type, config)


def extract_frames(options, samples, rate=None, extension=None):
    transform = MelTransform.from_options(options)
    stream = FrameStream(options, transform, rate or options.sample_rate, extension)
    return stream.extract_frames([samples])
