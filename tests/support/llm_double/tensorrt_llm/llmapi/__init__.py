from ..sampling_params import GuidedDecodingParams

__all__ = ["GuidedDecodingParams"]
