import pytest
import torch

from tests.helpers import SLIDING, YARN, assert_match, byte_tokenizer, stock, tokens
from ttt.documents.absorbing import Absorber
from ttt.documents.prior import prior_of
from ttt.documents.section import Section
from ttt.modeling.layerwise import LayerwisePass


@pytest.mark.parametrize(("family", "settings"), [("llama", {}), ("qwen3", SLIDING), ("qwen3", YARN)])
@torch.no_grad()
def test_a_layerwise_pass_is_the_models_own_pass_over_each_row(family, settings):
    model, opening = stock(family, **settings), tokens(5).tolist()
    rows = [tokens(length, seed=length).tolist() for length in (1, 130, 9)]
    layerwise = LayerwisePass(model, opening, rows)
    for layer in range(3):
        layerwise.advance(layer)
    expected = [model.model(torch.tensor([opening + row]))[0][0, 5:] for row in rows]
    assert_match(model.model.norm(layerwise.hidden[5:]), torch.cat(expected))


def test_a_section_comes_back_from_its_bytes(family):
    model, tokenizer = stock(family), byte_tokenizer()
    section = Absorber(model, tokenizer, prior_of(model, tokenizer)).section("The mill at Orr burned in 1921.")
    assert all(delta.dense().any() for delta in Section.from_bytes(section.to_bytes()).deltas().values())
