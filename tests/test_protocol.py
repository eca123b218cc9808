import pytest
from msgspec import ValidationError

from braid.protocol import Request, decoder_of, encode, packed

IDS = [0, 255, 154_879, 2**32 - 1]


@pytest.mark.parametrize("form", [packed, list], ids=["packed", "as a list"])
def test_a_prompt_arrives_as_one_buffer(form):
    assert decoder_of(Request).decode(encode(Request("r", form(IDS), 1))) == Request("r", packed(IDS), 1)


@pytest.mark.parametrize("prompt", [[-1], [2**32], [1.5], "abcd", b"abc", None])
def test_a_prompt_that_holds_no_ids_does_not_decode(prompt):
    with pytest.raises(ValidationError, match="prompt"):
        decoder_of(Request).decode(encode(Request("r", prompt, 1)))
