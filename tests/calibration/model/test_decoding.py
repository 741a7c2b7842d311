import pytest
import transformers

from quantize_cli.calibration.model.decoding import cache_keyword


@pytest.mark.parametrize("model_type", ["xlstm", "rwkv", "xlm"])
def test_a_state_of_a_models_own_is_not_taken_for_a_cache(model_type):
    assert (
        cache_keyword(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[model_type]])
        is None
    )
