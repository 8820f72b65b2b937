"""SmolVLM's real weights and a real photograph, against transformers."""

import pytest
from matplotlib.cbook import get_sample_data
from PIL import Image

from plimsoll_shard.models.reading import read_spec
from plimsoll_shard.spec.model import ModelOptions
from tests.support.image_prompts import ImagePrompts
from tests.support.local_shard import LocalShard
from tests.support.vision import VisionOracle


@pytest.mark.soak
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.1)])
def test_smolvlm_describes_a_photograph_as_transformers_does(real_vision_model, dtype, tolerance):
    folder = real_vision_model
    spec = read_spec(folder, ModelOptions(max_image_tokens=320))  # five tiles, for speed
    oracle = VisionOracle(folder, **spec.vision.processor_overrides)
    shard = LocalShard(folder, spec=spec, dtype=dtype, step_tokens=256)
    prompts, encode = ImagePrompts(shard.scheduler, oracle), oracle.tokenizer.encode
    photograph = Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False))
    question = "What is this person wearing?<end_of_utterance>\nAssistant:"
    prompt = prompts.request(
        encode("<|im_start|>User:"), photograph, encode(question), new_tokens=12
    )
    assert len(prompt.tiles) == 5
    (sequence,) = shard.run([prompt])
    prompts.check(sequence, tolerance=tolerance)
    assert "The person is wearing a suit and a cap." in oracle.tokenizer.decode(sequence.output)
