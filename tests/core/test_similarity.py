import numpy as np
import pytest
from helpers import ROOT
from PIL import Image
from skimage.metrics import structural_similarity

from doorjamb.core.similarity import compute_correlation, compute_ssim
from doorjamb.utils.image_io import resize_to_array


@pytest.mark.parametrize("size", [(11, 11), (32, 32), (131, 260)])
def test_similarity_matches_reference_implementations(size):
    first = resize_to_array(Image.open(ROOT / "examples/stop.png"), size)
    second = (first + np.random.default_rng(0).normal(0, 9, first.shape)).clip(0, 255).astype(np.uint8)
    options = {"gaussian_weights": True, "sigma": 1.5, "use_sample_covariance": False, "full": True}
    ssim_map = structural_similarity(first, second, channel_axis=0, data_range=255, **options)[1]
    assert compute_ssim(first, second) == pytest.approx(ssim_map.mean(), abs=1e-7)
    expected_correlation = np.corrcoef(first.ravel(), second.ravel())[0, 1]
    assert compute_correlation(first, second) == pytest.approx(expected_correlation, abs=1e-9)
